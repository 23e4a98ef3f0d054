"""A LoRA adapter as PEFT saves it, checked against the model that it is for."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.backends.torch_threads import single_threaded
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.locate import locate
from surefoot.checkpoint.names.renaming import Renaming
from surefoot.checkpoint.safetensors_file import FLOAT_DTYPES, SafetensorsFile
from surefoot.checkpoint.weights import text_model_name
from surefoot.errors import CheckpointError

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The fields that are implemented, or that matter only in training. Any other must be empty: PEFT keeps adding variants.
_KNOWN_FIELDS = {
    *("peft_type", "r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
# The other ways to start training change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:lora_(?:embedding_)?(?P<factor>[AB])(?:\.default)?(?:\.weight)?|(?:base_layer\.)?weight)"
)
_EMBEDDINGS = "model.embed_tokens"


@dataclass(frozen=True, eq=False)
class Adapter:
    # For each module: [rank, inputs], and [outputs, rank] with the scale multiplied in.
    factors: Mapping[str, tuple[Tensor, Tensor]]
    digest: str  # Of those, whatever the adapter is called.


@single_threaded()
def read_adapter(
    name: str, base: Checkpoint, shapes: Mapping[str, tuple[int, int]], max_rank: int, rename: Renaming
) -> Adapter:
    """`name` is a folder or a hub name. `shapes` has the outputs and inputs of each module that can be adapted.

    `rename` takes the names in a checkpoint's files to those.
    """
    files = locate(name, None)
    if not files.has(_CONFIG):
        raise files.missing(_CONFIG, "Give the folder that PEFT's save_pretrained wrote.")
    config = Config.read(files.fetch(_CONFIG))
    _refuse_variants(config)
    if not files.has(_WEIGHTS):
        raise files.missing(_WEIGHTS, "Pickled files are never loaded; save it with safe_serialization=True.")
    with closing(SafetensorsFile(files.fetch(_WEIGHTS))) as file:
        reader = _Reader(name, file, base, shapes, max_rank, rename)
        factors = {module: reader.factors(module, config) for module in sorted(reader.sort_tensors())}
    if not factors:
        raise CheckpointError(f"The adapter {name} has no LoRA tensors. Save it again.")
    digest = hashlib.sha256()
    for module, (down, up) in factors.items():
        digest.update(f"{module} {len(down)}".encode() + down.numpy().tobytes() + up.numpy().tobytes())
    return Adapter(factors, digest.hexdigest())


def _refuse_variants(config: Config) -> None:
    for field, supported in (("peft_type", ("LORA",)), ("bias", ("none",)), ("init_lora_weights", _PLAIN_STARTS)):
        if field in config and config.raw(field) not in supported:
            raise config.error(field, "which is not supported. Use a plain LoRA adapter, or merge this one.")
    for field in config:
        if field not in _KNOWN_FIELDS and config.raw(field):
            raise config.error(field, "which is not supported. Use an adapter without it, or merge this one.")


class _Reader:
    def __init__(
        self,
        name: str,
        file: SafetensorsFile,
        base: Checkpoint,
        shapes: Mapping[str, tuple[int, int]],
        max_rank: int,
        rename: Renaming,
    ) -> None:
        self._name = name
        self._file = file
        self._base = base
        self._shapes = shapes
        self._max_rank = max_rank
        self._rename = rename
        self._stored: dict[str, dict[str, str]] = {}

    def sort_tensors(self) -> list[str]:
        """Returns the adapted modules."""
        for stored in self._file.tensors:
            match = _TENSOR_NAME.fullmatch(stored)
            module = self._module_name(match["module"]) if match else ""
            if match and module.startswith(("model.visual.", "model.vision_tower.")):
                continue  # No text passes through it.
            if match is None or module not in self._shapes:
                raise self._for_another_model(f"has the tensor {stored[:200]!r}, which adapts nothing in")
            if self._file.tensors[stored].dtype not in FLOAT_DTYPES:
                raise CheckpointError(f"In the adapter {self._name}, {stored} is not of floats. Save it again.")
            if match["factor"]:
                self._stored.setdefault(module, {})[match["factor"]] = stored
            else:
                self._require_base_weight(module, stored)
        return list(self._stored)

    def factors(self, module: str, config: Config) -> tuple[Tensor, Tensor]:
        if len(names := self._stored[module]) < 2:
            raise CheckpointError(
                f"The adapter {self._name} has only one of the two factors of {module}. Save it again."
            )
        found = [self._file.tensors[names[factor]].shape for factor in "AB"]
        (outputs, inputs), rank = self._shapes[module], found[0][0] if found[0] else 0
        if rank < 1 or found != [(rank, inputs), (outputs, rank)]:
            raise self._for_another_model(
                f"has factors of {list(found[0])} and {list(found[1])} for {module}, which is {[outputs, inputs]} in"
            )
        if rank > self._max_rank:
            raise CheckpointError(
                f"The adapter {self._name} has rank {rank} in {module}, and max_lora_rank is {self._max_rank}. "
                f"Raise that to {rank}."
            )
        down, up = (self._file.read(names[factor], None).float() for factor in "AB")
        up *= _alpha(config, names["A"]) / (rank**0.5 if config.flag("use_rslora", False) else rank)
        if not (down.isfinite().all() and up.isfinite().all()):
            raise CheckpointError(
                f"The adapter {self._name} has values that are not finite in {module}. Train it again."
            )
        return down, up

    def _module_name(self, stored: str) -> str:
        return self._rename(text_model_name(f"{stored}.weight")).removesuffix(".weight")

    def _require_base_weight(self, module: str, stored: str) -> None:
        """PEFT saves the embeddings beside an adapter of them. They must be the ones that are loaded."""
        size = self._shapes[module][::-1] if module == _EMBEDDINGS else self._shapes[module]
        if self._file.tensors[stored].shape == size:
            saved = self._file.read(stored, None)
            with self._base.weights(self._rename) as weights:
                name = f"{weights.table(module)}.weight"
                if module in (_EMBEDDINGS, "lm_head") and torch.equal(weights.read(name, size).to(saved), saved):
                    return
        raise self._for_another_model(f"replaces the weights of {module} with others than those in")

    def _for_another_model(self, fault: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self._name} {fault} {self._base.name}. Use an adapter made for this model."
        )


def _alpha(config: Config, stored: str) -> float:
    """A pattern is a regular expression for the end of the module's name, and the first that matches counts."""
    module, patterns = stored.removeprefix("base_model.model.").rpartition(".lora_")[0], config.section("alpha_pattern")
    for pattern in patterns:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns.number(pattern, allow_zero=True)
        except re.error as error:
            raise config.error(
                "alpha_pattern", f"and one of its keys is no regular expression ({error}). Fix it."
            ) from None
    return config.number("lora_alpha", 8, allow_zero=True)
