"""The engine's options, spelled as vLLM's flags are. Importing this does not import torch."""

import json
import logging
import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

from surefoot.config.checks import ATTENTION_BACKENDS, QUANTIZATIONS
from surefoot.config.checks import OPTION_CHECKS as _check
from surefoot.config.graphs import GraphMode, GraphSettings
from surefoot.config.speculative import SpeculativeConfig, parse_speculative_config
from surefoot.errors import ConfigError

_log = logging.getLogger(__name__)

DEVICES = ("auto", "cpu", "cuda")
DTYPES = ("auto", "bfloat16", "float16", "float32")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_COMPILER_KEYS = ("mode", "splitting_ops")
_COMPILER_VARIABLE = "VLLM_USE_BREAKABLE_CUDAGRAPH"
_MOST_CAPTURE_SIZES = 1024
_MOST_STEP_TOKENS = 1 << 17
JsonOption = Mapping[str, Any] | str | None


# ruff: noqa: RUF009  (`_option` is `field` with a help text)


def _option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(kw_only=True)
class EngineOptions:
    """Checked when made. The `help` of each field is also that of its flag."""

    model: str
    revision: str | None = _option(None, "The branch, tag or commit of a hub model.")
    tokenizer: str | None = _option(None, "Take the tokenizer from this hub name or folder.")
    chat_template: str | None = _option(None, "A Jinja chat template, or the path of one.")
    allow_special_tokens_in_messages: bool = _option(
        False, "Read a special token's name in a message as that token, as vLLM does. Only for clients that you trust."
    )
    generation_config: str = _option("auto", "Where sampling defaults come from: auto (the checkpoint) or vllm.")
    trust_remote_code: bool = _option(False, "Accepted and unused: a checkpoint's code is never run.")
    load_format: str = _option("auto", "auto, or dummy for random weights of the model's shapes.")
    device: str = _option("auto", f"{', '.join(DEVICES)}. auto is the GPU if there is one.")
    dtype: str = _option("auto", "Of weights and KV cache: auto (the checkpoint's), bfloat16, float16 or float32.")
    quantization: str = _option(
        "none", "Shrink the weights as they load: none, int8 or int4. fp8 requires a checkpoint stored so."
    )
    seed: int | None = _option(None, "Seeds the generator from which requests without a seed draw theirs.")
    max_model_len: int | None = _option(None, "The most tokens of prompt and reply. Default: the model's limit.")
    max_logprobs: int = _option(20, "The most alternatives that a request may ask for with each token.")

    max_num_seqs: int = _option(256, "The most requests that run at once.")
    max_num_batched_tokens: int | None = _option(None, "The most tokens in one step. Default: set by the device.")
    async_scheduling: bool = _option(True, "Plan the next step while this one runs.")
    enable_prefix_caching: bool = _option(True, "Reuse the KV cache of prompts that begin alike.")

    block_size: int = _option(16, "Tokens in a block of the KV cache: a multiple of 16.")
    num_gpu_blocks_override: int | None = _option(None, "The size of the KV cache in blocks, on any device.")
    kv_cache_memory_bytes: int | None = _option(None, "The size of the KV cache in bytes.")
    gpu_memory_utilization: float | None = _option(None, "The fraction of memory for weights, buffers and KV cache.")

    enforce_eager: bool = _option(False, "Capture no graphs.")
    attention_backend: str = _option("native", "native, or torch for the plain reference attention.")
    cudagraph_capture_sizes: Sequence[int] | None = _option(None, "The token counts to capture graphs for.")
    max_cudagraph_capture_size: int | None = _option(None, "Steps with more tokens than this run eagerly.")
    compilation_config: JsonOption = _option(None, "JSON with the keys cudagraph_mode and cudagraph_capture_sizes.")
    speculative_config: JsonOption = _option(None, "JSON with the keys method, model and num_speculative_tokens.")

    enable_lora: bool = _option(False, "Let requests use LoRA adapters.")
    max_loras: int = _option(4, "The most adapters in one step.")
    max_lora_rank: int = _option(16, "The highest rank that an adapter may have.")

    tensor_parallel_size: int = _option(1, "The number of ranks over which the model's weights are sharded.")
    nnodes: int = _option(1, "The number of machines among which the ranks are divided.")
    node_rank: int = _option(0, "Which of those this is. Node 0 takes the requests.")
    master_addr: str = _option("127.0.0.1", "The address at which the other nodes reach node 0.")
    master_port: int = _option(29501, "Its port for them.")

    graphs: GraphSettings = field(init=False)
    speculation: SpeculativeConfig | None = field(init=False)

    @classmethod
    def from_keywords(cls, model: str | os.PathLike[str], keywords: Mapping[str, Any]) -> "EngineOptions":
        """An option given as None keeps its default."""
        keywords = without_parallelism(keywords)
        _check.known("option", keywords, [option.name for option in fields(cls) if option.metadata])
        given = {name: value for name, value in keywords.items() if value is not None}
        return cls(model=_check.name("model", model), **given)

    @property
    def local_ranks(self) -> int:
        return self.tensor_parallel_size // self.nnodes

    def as_keywords(self) -> dict[str, Any]:
        """As JSON would give them back."""
        given = {option.name: getattr(self, option.name) for option in fields(self) if option.metadata}
        return dict(json.loads(json.dumps(given, default=_plain)))

    def __post_init__(self) -> None:
        for name in ("model", "revision", "tokenizer", "chat_template", "master_addr"):
            if getattr(self, name) is not None:
                setattr(self, name, _check.name(name, getattr(self, name)))
        for option in fields(self):
            if option.type is bool:
                _check.flag(option.name, getattr(self, option.name))
        for name, least, most in (
            ("seed", 0, None),
            ("max_model_len", 2, None),
            ("max_logprobs", 0, 4096),
            ("max_num_seqs", 1, 16384),
            ("max_num_batched_tokens", 1, _MOST_STEP_TOKENS),
            ("block_size", 16, 4096),
            ("num_gpu_blocks_override", 1, None),
            ("kv_cache_memory_bytes", 1, None),
            ("max_cudagraph_capture_size", 1, None),
            ("max_loras", 1, 256),
            ("max_lora_rank", 1, 512),
            ("tensor_parallel_size", 1, 256),
            ("nnodes", 1, 256),
            ("master_port", 1, 65535),
        ):
            if getattr(self, name) is not None:
                setattr(self, name, _check.integer(name, getattr(self, name), least, most))
        self.node_rank = _check.integer("node_rank", self.node_rank, 0, self.nnodes - 1)
        if self.tensor_parallel_size % self.nnodes:
            raise _check.refuse(
                "tensor_parallel_size", self.tensor_parallel_size, f"a multiple of nnodes ({self.nnodes})"
            )
        if self.block_size % 16:
            raise _check.refuse("block_size", self.block_size, "a multiple of 16")
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = _check.choice("dtype", _DTYPE_ALIASES.get(dtype, dtype), DTYPES)
        self.quantization = _check.choice("quantization", self.quantization, QUANTIZATIONS)
        self.load_format = _check.choice("load_format", self.load_format, ("auto", "dummy"))
        self.device = _check.choice("device", str(self.device), DEVICES)
        if (fraction := self.gpu_memory_utilization) is not None:
            self.gpu_memory_utilization = _check.number("gpu_memory_utilization", fraction, 0, 1, above_least=True)
        self.generation_config = _check.choice("generation_config", self.generation_config, ("auto", "vllm"))
        self.attention_backend = _check.choice("attention_backend", self.attention_backend, ATTENTION_BACKENDS)
        self.graphs = _graph_settings(self)
        given = self.speculative_config
        self.speculation = None if given is None else parse_speculative_config(given, vars(self))


def _plain(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return int(value) if isinstance(value, Integral) else dict(value) if isinstance(value, Mapping) else list(value)


def _graph_settings(options: EngineOptions) -> GraphSettings:
    keys = ("cudagraph_mode", "cudagraph_capture_sizes", "max_cudagraph_capture_size", *_COMPILER_KEYS)
    given = options.compilation_config
    config = {} if given is None else _check.json_object("compilation_config", given, keys)
    idle = [key for key in _COMPILER_KEYS if key in config] + [_COMPILER_VARIABLE] * (_COMPILER_VARIABLE in os.environ)
    if idle:
        _log.warning("No effect, as Surefoot has no compiler: %s.", ", ".join(idle))

    def either(name: str) -> object:
        if name in config and getattr(options, name) is not None:
            raise ConfigError(f"{name} is given both on its own and in compilation_config. Give it once.")
        return config.get(name, getattr(options, name))

    mode = _check.choice("cudagraph_mode", config.get("cudagraph_mode", GraphMode.FULL), list(GraphMode))
    sizes, largest = either("cudagraph_capture_sizes"), either("max_cudagraph_capture_size")
    settings = GraphSettings(
        mode=GraphMode(mode),
        enforce_eager=options.enforce_eager,
        sizes=None if sizes is None else _capture_sizes(sizes),
        largest_size=None if largest is None else _check.integer("max_cudagraph_capture_size", largest, 1),
    )
    if settings.sizes and settings.largest_size and settings.sizes[-1] > settings.largest_size:
        raise ConfigError(
            f"cudagraph_capture_sizes holds {settings.sizes[-1]}, which is above max_cudagraph_capture_size "
            f"({settings.largest_size}). Give only one of the two."
        )
    return settings


def _capture_sizes(value: object) -> tuple[int, ...]:
    name = "cudagraph_capture_sizes"
    sizes = {_check.integer(f"Each of {name}", size, 1) for size in _check.items(name, value, _MOST_CAPTURE_SIZES)}
    if not sizes:
        raise ConfigError(f"{name} is empty. Give token counts of 1 or more, or cudagraph_mode NONE for no graphs.")
    return tuple(sorted(sizes))


@dataclass(frozen=True)
class ParallelOption:
    """An option of vLLM's for a kind of parallelism that is not offered."""

    feature: str
    kind: type
    one_device: object  # The value that asks for nothing.
    short_flag: str | None = None


PARALLEL_OPTIONS = {
    "pipeline_parallel_size": ParallelOption("pipeline parallelism", int, 1, "-pp"),
    "data_parallel_size": ParallelOption("data parallelism", int, 1, "-dp"),
    "enable_expert_parallel": ParallelOption("expert parallelism", bool, False, "-ep"),
    "all2all_backend": ParallelOption("expert parallelism", str, None),
}


def without_parallelism(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The other keywords. Refuses these if they ask for anything."""
    for name, option in PARALLEL_OPTIONS.items():
        value = keywords.get(name)
        if value is not None and (type(value) is not option.kind or value != option.one_device):
            remedy = "Set it to 1, or leave it out" if option.kind is int else "Leave it out"
            raise ConfigError(
                f"{name} (--{name.replace('_', '-')}) is {reprlib.repr(value)}, but {option.feature} is not offered; "
                f"only tensor_parallel_size is. {remedy}."
            )
    return {name: value for name, value in keywords.items() if name not in PARALLEL_OPTIONS}
