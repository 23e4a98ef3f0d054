"""A LoRA adapter as PEFT saves it, checked against the model that it is for."""

import hashlib
import itertools
import logging
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import locate_folder
from surefoot.checkpoint.patterns import Found, first_matches
from surefoot.checkpoint.reading import read_json
from surefoot.checkpoint.safetensors_file import FLOAT_DTYPES, SafetensorsFile
from surefoot.checkpoint.weights import EMBEDDINGS, HEAD, VISION_TOWERS, WeightsMapper, text_model_name
from surefoot.errors import CheckpointError
from surefoot.host.torch_threads import single_threaded

_log = logging.getLogger(__name__)

MAX_CONFIG_BYTES = 16 << 20  # Parsing holds the GIL, and a server reads adapters while it runs.
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The fields that are implemented, or that matter only in training. Any other must be empty: PEFT keeps adding variants.
_KNOWN_FIELDS = {
    *("peft_type", "r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "fan_in_fan_out"),
}
# The other ways to start training change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:lora_(?:embedding_)?(?P<factor>[AB])(?:\.default)?(?:\.weight)?|(?:base_layer\.)?weight)"
)
# PEFT has none for the others.
_DEFAULT_TARGETS = dict.fromkeys(
    ("gemma3_text", "gemma4", "llama", "mistral", "mixtral", "qwen2", "qwen3"), ("q_proj", "v_proj")
)
_SHORTENED_FROM = 20  # PEFT cuts a list of this many whole names down to their ends.
# With target_parameters, PEFT wraps the module of the experts once for each of its stacks.
_WRAPPED_EXPERTS = re.compile(r"(.+\.experts)(?:\.base_layer)?")

# From the rows of one expert's gate_up_proj to those of its gate and of its up projection.
SplitGateUp = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class LoRAAdapter:
    # For each module: [lora_rank, inputs], and [outputs, lora_rank] with the scale multiplied in.
    factors: Mapping[str, tuple[Tensor, Tensor]]
    digest: str  # Of those, whatever the adapter is called.


@single_threaded()
def read_lora(
    name: str,
    base: Checkpoint,
    shapes: Mapping[str, tuple[int, int]],
    max_lora_rank: int,
    mapper: WeightsMapper,
    tied: bool,
    split_gate_up: SplitGateUp | None,
) -> LoRAAdapter:
    """`name` is a folder or a hub name. `shapes` has the outputs and inputs of each module that can be adapted.

    `mapper` takes the names in a checkpoint's files to those. `tied` says that the model's head is its embeddings.
    Only with `split_gate_up` may an adapter target the stacks of experts.
    """
    files = locate_folder(name, None, base.files.access)
    if not files.has(_CONFIG):
        raise files.missing(_CONFIG, "Give the folder that PEFT's save_pretrained wrote.")
    path = files.fetch(_CONFIG)
    config = Config(read_json(path, MAX_CONFIG_BYTES), str(path))
    _refuse_variants(config.without("target_parameters") if split_gate_up else config)
    if not files.has(_WEIGHTS):
        raise files.missing(_WEIGHTS, "Pickled files are never loaded; save it with safe_serialization=True.")
    with closing(SafetensorsFile(files.fetch(_WEIGHTS))) as file:
        reader = _Reader(name, file, base, shapes, max_lora_rank, mapper, split_gate_up)
        saved = reader.sort_tensors()
        modules = _targeted(config, saved, reader.stacks, base.config.text("model_type", ""), tied)
        names = [saved[module] for module in modules]
        lora_ranks = _fields(config, "rank_pattern", "r", names)
        alphas = _fields(config, "alpha_pattern", "lora_alpha", names)
        rslora = config.flag("use_rslora", False)
        factors = {
            matrix: (down, up)
            for module, lora_rank, alpha in zip(modules, lora_ranks, alphas, strict=True)
            for matrix, down, up in reader.factors(module, lora_rank, alpha, rslora)
        }
    if unused := sorted(saved.keys() - modules):
        _log.warning(
            "The adapter %r has tensors for %d modules that its config does not target, such as %s. "
            "As in PEFT, they have no effect.",
            name,
            len(unused),
            unused[0],
        )
    digest = hashlib.sha256()
    for module, (down, up) in factors.items():
        digest.update(f"{module} {len(down)}".encode() + down.numpy().tobytes() + up.numpy().tobytes())
    return LoRAAdapter(factors, digest.hexdigest())


def _refuse_variants(config: Config) -> None:
    for field, supported in (("peft_type", ("LORA",)), ("bias", ("none",)), ("init_lora_weights", _PLAIN_STARTS)):
        if field in config and config.raw(field) not in supported:
            raise config.error(field, "which is not supported. Use a plain LoRA adapter, or merge this one.")
    for field in config:
        if field not in _KNOWN_FIELDS and config.raw(field):
            raise config.error(
                field, "which is not supported. Merge this adapter, or remove the field if it is a note."
            )


_Field = tuple[Config, str]


def _targeted(
    config: Config, saved: Mapping[str, str], stacks: Container[str], model_type: str, tied: bool
) -> list[str]:
    """The modules that PEFT adapts. Its config goes by the names that they were `saved` under."""
    parameters = _named(config, "target_parameters", [name for module, name in saved.items() if module in stacks])
    if "target_modules" not in config and model_type not in _DEFAULT_TARGETS and not parameters:
        raise config.error("target_modules", "and PEFT has no default for this model. Add it.")
    config = config.with_defaults({"target_modules": list(_DEFAULT_TARGETS.get(model_type, ()))})
    names, targets = list(saved.values()), config.raw("target_modules")
    if isinstance(targets, str) and targets.lower() == "all-linear":
        chosen = {name for module, name in saved.items() if module not in (EMBEDDINGS, HEAD)}
        chosen &= _in_layers(config, names)
    else:
        chosen = _named(config, "target_modules", names)
        if isinstance(targets, list):
            whole = {name for name in targets if len(targets) < _SHORTENED_FROM or "." not in name}
            chosen &= _in_layers(config, names) | whole
    tables = {saved[module] for module in (EMBEDDINGS, HEAD) if module in saved}
    if tied and config.flag("ensure_weight_tying", False) and chosen & tables:
        if len(tables) < 2:
            raise config.error("ensure_weight_tying", "but only one of the tied modules has factors. Save it again.")
        chosen |= tables
    chosen -= _named(config, "exclude_modules", names)
    chosen = {name for module, name in saved.items() if name in (parameters if module in stacks else chosen)}
    if not chosen:
        raise config.error(
            "target_modules",
            "which with exclude_modules and layers_to_transform leaves none of the modules that have tensors, such as "
            f"{names[0]}. Fix the file.",
        )
    return sorted(module for module, name in saved.items() if name in chosen)


def _named(config: Config, field: str, names: Sequence[str]) -> set[str]:
    """The field is a pattern for a whole name, or a list of names and their ends."""
    listed = _texts(config, field)
    if isinstance(config.raw(field), str):
        return {name for name, found in zip(names, _match(config, field, listed, names), strict=True) if found}
    ends = set(listed)
    return {name for name in names if any(name.split(".", cut)[-1] in ends for cut in range(name.count(".") + 1))}


def _in_layers(config: Config, names: Sequence[str]) -> set[str]:
    containers = _texts(config, "layers_pattern")
    if config.raw("layers_to_transform") in (None, []):
        if containers and "layers_to_transform" not in config:
            raise config.error("layers_pattern", "but layers_to_transform is missing. Fix the file.")
        return set(names)
    field = "layers_to_transform"
    is_list = isinstance(config.raw(field), list)
    layers = set(map(str, config.integers(field, minimum=0) if is_list else [config.integer(field, minimum=0)]))
    patterns = [rf"(?:^|.*?\.){each}\.(?P<layer>\d+)\." for each in containers] or [r".*?\.[^.]*\.(?P<layer>\d+)\."]
    matches = _match(config, "layers_pattern", patterns, names, whole=False)
    return {name for name, found in zip(names, matches, strict=True) if found and found[1].get("layer") in layers}


def _fields(config: Config, by_pattern: str, usual: str, names: Sequence[str]) -> list[_Field]:
    """Where each module's value is. A key is a pattern for the end of its name, and the first that matches counts."""
    section = config.section(by_pattern)
    keys = list(section)
    matches = _match(config, by_pattern, [rf"(.*\.)?({key})$" for key in keys], names, whole=False)
    return [(section, keys[found[0]]) if found else (config, usual) for found in matches]


def _texts(config: Config, field: str) -> list[str]:
    given: Any = config.raw(field) or []
    texts = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise config.error(field, "but it must be a string or a list of strings. Fix the file.")
    return texts


def _match(
    config: Config, field: str, patterns: Sequence[str], names: Sequence[str], whole: bool = True
) -> list[Found | None]:
    try:
        return first_matches(patterns, names, whole)
    except ValueError as error:
        raise config.error(field, f"which {error}. Use plainer patterns.") from None


class _Reader:
    def __init__(
        self,
        name: str,
        file: SafetensorsFile,
        base: Checkpoint,
        shapes: Mapping[str, tuple[int, int]],
        max_lora_rank: int,
        mapper: WeightsMapper,
        split_gate_up: SplitGateUp | None,
    ) -> None:
        self._name = name
        self._file = file
        self._base = base
        self._shapes = dict(shapes)
        self._takes_images = any(module.startswith(VISION_TOWERS) for module in shapes)
        self._max_lora_rank = max_lora_rank
        self._mapper = mapper
        self._split_gate_up = split_gate_up
        self._stored: dict[str, dict[str, str]] = {}
        self.stacks: dict[str, int] = {}  # The stacks of experts that have factors, each with its number of experts.

    def sort_tensors(self) -> dict[str, str]:
        """Returns the modules that have factors, each with the name that it was saved under."""
        saved = {}
        for stored in self._file.tensors:
            match = _TENSOR_NAME.fullmatch(stored)
            saved_as = self._saved_name(match) if match else ""
            module = self._module_name(saved_as)
            if match and module.startswith(VISION_TOWERS) and module not in self._shapes:
                if not self._takes_images:
                    continue  # No text passes through it.
                raise CheckpointError(
                    f"The adapter {self._name} changes {module[:200]}, and of the vision tower only linear layers can "
                    "be adapted. Merge it, or serve only text with language_model_only."
                )
            if match is None or module not in self._shapes:
                raise self._for_another_model(f"has the tensor {stored[:200]!r}, which adapts nothing in")
            if self._file.tensors[stored].dtype not in FLOAT_DTYPES:
                raise CheckpointError(f"In the adapter {self._name}, {stored} is not of floats. Save it again.")
            if match["factor"]:
                if self._stored.setdefault(module, {}).setdefault(match["factor"], stored) != stored:
                    raise CheckpointError(
                        f"The adapter {self._name} has two sets of factors for {module}. Save it again."
                    )
                saved[module] = saved_as
            else:
                self._require_base_weight(module, stored)
        if not saved:
            raise CheckpointError(f"The adapter {self._name} has no LoRA tensors. Save it again.")
        return saved

    def factors(
        self, module: str, stated_rank: _Field, alpha: _Field, rslora: bool
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """With the name of their matrix: the module's own, or each of a stack."""
        if len(names := self._stored[module]) < 2:
            raise CheckpointError(
                f"The adapter {self._name} has only one of the two factors of {module}. Save it again."
            )
        found = [self._file.tensors[names[factor]].shape for factor in "AB"]
        (outputs, inputs), count = self._shapes[module], self.stacks.get(module, 1)
        rank = found[0][0] // count if found[0] else 0
        if rank < 1 or found != [(count * rank, inputs), (outputs, count * rank)]:
            raise self._for_another_model(
                f"has factors of {list(found[0])} and {list(found[1])} for {module}, which is {[outputs, inputs]} in"
            )
        holder, field = stated_rank
        if holder.integer(field, 8) != rank:
            raise holder.error(field, f"but the factors of {module} have rank {rank}. Fix the file or save it again.")
        if rank > self._max_lora_rank:
            raise CheckpointError(
                f"The adapter {self._name} has rank {rank} in {module}, and max_lora_rank is {self._max_lora_rank}. "
                f"Raise that to {rank}."
            )
        down, up = (self._file.read(names[factor], None).float() for factor in "AB")
        up *= alpha[0].number(alpha[1], 8, allow_zero=True) / (math.sqrt(rank) if rslora else rank)
        if not (down.isfinite().all() and up.isfinite().all()):
            raise CheckpointError(
                f"The adapter {self._name} has values that are not finite in {module}. Train it again."
            )
        if module not in self.stacks:
            yield module, down, up
            return
        assert self._split_gate_up is not None
        experts, _, stack = module.rpartition(".")
        for expert in range(count):  # A's rows go expert by expert, and B's columns rank by rank.
            own_down, own_up = down[expert * rank : (expert + 1) * rank], up[:, expert::count]
            if stack == "down_proj":
                yield f"{experts}.{expert}.down_proj", own_down, own_up
                continue
            for name, rows in zip(("gate_proj", "up_proj"), self._split_gate_up(own_up), strict=True):
                yield f"{experts}.{expert}.{name}", own_down, rows

    def _saved_name(self, match: re.Match[str]) -> str:
        """What the config calls a tensor's module. The files do not name a stack of experts, so its shapes tell."""
        wrapped = self._split_gate_up and match["factor"] and _WRAPPED_EXPERTS.fullmatch(match["module"])
        if not wrapped or f"{(experts := self._module_name(wrapped[1]))}.0.down_proj" not in self._shapes:
            return match["module"]
        hidden, inner = self._shapes[f"{experts}.0.down_proj"]
        before, after = match.string[: match.start("factor")], match.string[match.end("factor") :]
        a, b = (self._file.tensors.get(before + factor + after) for factor in "AB")
        is_gate_up = a and b and a.shape[1:] == (hidden,) and b.shape[:1] == (2 * inner,)
        stack, shape = ("gate_up_proj", (2 * inner, hidden)) if is_gate_up else ("down_proj", (hidden, inner))
        self._shapes[f"{experts}.{stack}"] = shape
        self.stacks[f"{experts}.{stack}"] = next(
            n for n in itertools.count() if f"{experts}.{n}.down_proj" not in self._shapes
        )
        return f"{wrapped[1]}.{stack}"

    def _module_name(self, stored: str) -> str:
        return self._mapper(text_model_name(f"{stored}.weight")).removesuffix(".weight")

    def _require_base_weight(self, module: str, stored: str) -> None:
        """PEFT saves the embeddings beside an adapter of them. They must be the ones that are loaded."""
        size = self._shapes[module][::-1] if module == EMBEDDINGS else self._shapes[module]
        if self._file.tensors[stored].shape == size:
            saved = self._file.read(stored, None)
            with self._base.weights(self._mapper) as weights:
                name = f"{weights.table(module)}.weight"
                if module in (EMBEDDINGS, HEAD) and torch.equal(weights.read(name, size).to(saved), saved):
                    return
        raise self._for_another_model(f"replaces the weights of {module} with others than those in")

    def _for_another_model(self, fault: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self._name} {fault} {self._base.name}. Use an adapter made for this model."
        )
