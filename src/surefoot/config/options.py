"""The engine's options, spelled as vLLM's flags are. Importing this does not import torch."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from surefoot.config.checks import (
    ATTENTION_BACKENDS,
    MAX_NESTING,
    QUANTIZATIONS,
    RESERVED_TEMPLATE_VARIABLES,
    json_levels,
)
from surefoot.config.checks import OPTION_CHECKS as _check
from surefoot.config.graphs import GraphMode, GraphSettings
from surefoot.config.review import (
    GRAPH_KEYS,
    MODALITIES,
    PROCESSOR_KEYS,
    Note,
    OptionsError,
    as_keyword,
    noting,
    refused,
    sift,
    warn_of_unused,
)
from surefoot.config.speculative import SpeculativeConfig, parse_speculative_config
from surefoot.config.vllm_flags import Effect
from surefoot.errors import ConfigError
from surefoot.host.machine import MOST_THREADS

DEVICES = ("auto", "cpu", "cuda")
DTYPES = ("auto", "bfloat16", "float16", "float32")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
OF_THE_MODELS_DTYPE = ("kv_cache_dtype", "lora_dtype")
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")
FP8_KV_CACHE = "fp8"
_FP8_SPELLINGS = (FP8_KV_CACHE, "fp8_e4m3", "fp8_per_token_head")
MAX_IMAGES = 256  # In one prompt.
_MOST_PIXELS = 1 << 27
_MOST_DOMAINS = 1024
_MOST_CAPTURE_SIZES = 1024
_MOST_LOGPROBS = 4096
_MOST_STEP_TOKENS = 1 << 17
JsonOption = Mapping[str, Any] | str | None


# ruff: noqa: RUF009  (`_option` is `field` with a help text)


def _option(default: Any, description: str, is_secret: bool = False) -> Any:
    return field(default=default, repr=not is_secret, metadata={"help": description})


@dataclass(kw_only=True)
class EngineOptions:
    """Checked when made. The `help` of each field is also that of its flag."""

    model: str
    revision: str | None = _option(None, "The branch, tag or commit of a hub model.")
    download_dir: str | None = _option(None, "The folder that caches hub models. Default: that of the hub's library.")
    hf_token: str | bool | None = _option(None, "For private and gated hub models. Default: $HF_TOKEN.", is_secret=True)
    hf_overrides: JsonOption = _option(None, "JSON with fields that replace those of the model's config.json.")
    tokenizer: str | None = _option(None, "Take the tokenizer from this hub name, folder or GGUF file.")
    tokenizer_revision: str | None = _option(None, "The branch, tag or commit of a hub tokenizer.")
    skip_tokenizer_init: bool = _option(False, "Load no tokenizer. Prompts are token ids, and replies have no text.")
    chat_template: str | None = _option(None, "A Jinja chat template, or the path of one.")
    chat_template_content_format: str = _option(
        "auto", "How the template gets a message's content: string, openai (a list of parts) or auto."
    )
    default_chat_template_kwargs: JsonOption = _option(None, "JSON with the template's variables. A request's win.")
    allow_special_tokens_in_messages: bool = _option(
        False, "Read a special token's name in a message as that token, as vLLM does. Only for clients that you trust."
    )
    generation_config: str = _option(
        "auto", "Where sampling defaults come from: auto (the checkpoint), vllm (nowhere) or a folder."
    )
    override_generation_config: JsonOption = _option(None, "JSON with fields that replace those defaults.")
    limit_mm_per_prompt: JsonOption = _option(None, "JSON with the keys image and audio: the most of each in a prompt.")
    language_model_only: bool = _option(False, "Take no images or audio, and load no encoder for them.")
    mm_processor_kwargs: JsonOption = _option(
        None, "JSON that sizes images, with the keys min_pixels, max_pixels, size and do_image_splitting."
    )
    allowed_media_domains: Sequence[str] | None = _option(None, "The hosts from which images and audio may be fetched.")
    allowed_local_media_path: str | None = _option(None, "The folder from which file: URLs may be read.")
    trust_remote_code: bool = _option(False, "Accepted and unused: a checkpoint's code is never run.")
    load_format: str = _option("auto", "auto, or dummy for random weights of the model's shapes.")
    device: str = _option("auto", f"{', '.join(DEVICES)}. auto is the GPU if there is one.")
    threads: int | None = _option(None, "The CPU threads of each rank. Default: $SUREFOOT_THREADS, or one a core.")
    dtype: str = _option("auto", "Of weights and KV cache: auto (the checkpoint's), bfloat16, float16 or float32.")
    kv_cache_dtype: str = _option("auto", "auto (the model's dtype), or fp8 for half the memory at 16 bits.")
    quantization: str = _option(
        "none", "Shrink the weights as they load: none, int8 or int4. fp8 requires a checkpoint stored so."
    )
    seed: int | None = _option(None, "Seeds the generator from which requests without a seed draw theirs.")
    max_model_len: int | None = _option(None, "The most tokens of prompt and reply. Default: the model's limit.")
    max_logprobs: int = _option(20, "The most alternatives that a request may ask for with a token. -1: the limit.")
    logprobs_mode: str = _option("raw_logprobs", f"What a reply's logprobs are: {', '.join(LOGPROBS_MODES)}.")
    weight_transfer_config: JsonOption = _option(
        None, "JSON with the key backend: nccl or gloo, for weights that are sent."
    )

    max_num_seqs: int = _option(256, "The most requests that run at once.")
    max_num_batched_tokens: int | None = _option(None, "The most tokens in one step. Default: set by the device.")
    long_prefill_token_threshold: int = _option(0, "The most tokens of one prompt in a step. 0: no such limit.")
    prefill_step_seconds: float = _option(
        0.35, "While others decode, cut prompts into chunks so that a step takes about this long. 0: never."
    )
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
    speculative_config: JsonOption = _option(
        None,
        "JSON with the keys method, model and num_speculative_tokens. The method none turns drafts off. "
        "Default: a lookup, and the checkpoint's own MTP.",
    )
    per_request_spec_decode_metrics: str = _option(
        "none", "Give each reply the acceptance of its drafts: none, summary, or detailed for every step too."
    )

    enable_lora: bool = _option(False, "Let requests use LoRA adapters.")
    max_loras: int = _option(4, "The most adapters in one step.")
    max_lora_rank: int = _option(16, "The highest rank that an adapter may have.")
    lora_dtype: str = _option("auto", "auto, or a dtype that the model must have. Adapters have the model's.")

    tensor_parallel_size: int = _option(1, "The number of ranks over which the model's weights are sharded.")
    nnodes: int = _option(1, "The number of machines among which the ranks are divided.")
    node_rank: int = _option(0, "Which of those this is. Node 0 takes the requests.")
    master_addr: str = _option("127.0.0.1", "The address at which the other nodes reach node 0.")
    master_port: int = _option(29501, "Its port for them.")

    data_parallel_size: int = _option(1, "The number of replicas of the engine, for serve and generate --input.")
    data_parallel_backend: str = _option("mp", "Where they run: mp (this machine) or ray (a Ray cluster).")
    engine_heartbeat_timeout: float = _option(5.0, "A core that is silent for these seconds is restarted. 0: never.")
    engine_step_timeout: float = _option(600.0, "So is one whose step takes these seconds. 0: never.")

    graphs: GraphSettings = field(init=False)
    speculation: SpeculativeConfig | None = field(init=False)

    @classmethod
    def from_keywords(cls, model: str | os.PathLike[str], keywords: Mapping[str, Any]) -> "EngineOptions":
        """Takes every keyword of vLLM's, and warns of those with no effect. One given as None keeps its default."""
        options, notes = cls.review(model, keywords)
        if options is None:
            raise OptionsError(refused(notes))
        warn_of_unused(notes, as_keyword)
        return options

    @classmethod
    def review(cls, model: Any, keywords: Mapping[str, Any]) -> tuple["EngineOptions | None", list[Note]]:
        """The options unless something is refused, and a note on all that is not applied."""
        kept, notes = sift(keywords, [option.name for option in fields(cls) if option.metadata])
        options = None
        with noting(notes, "model"):
            options = cls(model=model, **kept)
        return None if refused(notes) else options, notes

    @property
    def local_ranks(self) -> int:
        return self.tensor_parallel_size // self.nnodes

    @property
    def has_replicas(self) -> bool:
        return self.data_parallel_size > 1 or self.data_parallel_backend == "ray"

    def json(self, name: str) -> dict[str, Any]:
        """A JSON option that `_json` has checked."""
        return dict(getattr(self, name) or {})

    def most_media(self, modality: str) -> int | None:
        return 0 if self.language_model_only else self.json("limit_mm_per_prompt").get(modality)

    def as_keywords(self) -> dict[str, Any]:
        """As JSON would give them back."""
        given = {option.name: getattr(self, option.name) for option in fields(self) if option.metadata}
        return dict(json.loads(json.dumps(given, default=_plain)))

    def __post_init__(self) -> None:
        notes: list[Note] = []
        for option in fields(self):
            check = _check.flag if option.type is bool else _CHECKS.get(option.name)
            if check and (value := getattr(self, option.name)) is not option.default:
                setattr(self, option.name, option.default)  # What the checks below see if it is refused.
                with noting(notes, option.name):
                    setattr(self, option.name, check(option.name, value))
        if not any(note.name in ("nnodes", "tensor_parallel_size") for note in notes):
            with noting(notes, "node_rank"):
                self.node_rank = _check.integer("node_rank", self.node_rank, 0, self.nnodes - 1)
            with noting(notes, "tensor_parallel_size"):
                if (size := self.tensor_parallel_size) % self.nnodes:
                    raise _check.refuse("tensor_parallel_size", size, f"a multiple of nnodes ({self.nnodes})")
        with noting(notes, "nnodes"):
            if self.nnodes > 1 and self.has_replicas:
                raise ConfigError(
                    "nnodes divides one replica's ranks among machines, so it cannot be used with several replicas or "
                    "with Ray. Leave it out, and place whole replicas with data_parallel_backend ray."
                )
        for name in OF_THE_MODELS_DTYPE:
            with noting(notes, name):
                self.require_dtype(name, self.dtype)
        with noting(notes, "compilation_config" if self.compilation_config else "cudagraph_capture_sizes"):
            self.graphs = _graph_settings(self)
        with noting(notes, "speculative_config"):
            given = self.speculative_config
            self.speculation = parse_speculative_config({} if given is None else given, vars(self))
        if notes:
            raise OptionsError(notes)

    def require_dtype(self, name: str, dtype: str) -> None:
        """`name` is one of OF_THE_MODELS_DTYPE, and `dtype` the model's, or auto until that is known."""
        if dtype != "auto" and getattr(self, name) not in ("auto", dtype, FP8_KV_CACHE):
            raise ConfigError(
                f"{name} is {getattr(self, name)}, but it can only be the model's dtype, {dtype}. "
                f"Leave it out, or give the same as dtype{', or fp8' * (name == 'kv_cache_dtype')}."
            )


def _integer(least: int, most: int | None = None) -> Callable[[str, Any], int]:
    return partial(_check.integer, least=least, most=most)


def _choice(*allowed: str) -> Callable[[str, Any], str]:
    return lambda name, value: _check.choice(name, str(value), allowed)


def _dtype(name: str, value: object, allowed: Sequence[str] = DTYPES) -> str:
    dtype = str(value).removeprefix("torch.")
    return _check.choice(name, _DTYPE_ALIASES.get(dtype, dtype), allowed)


def _kv_cache_dtype(name: str, value: object) -> str:
    dtype = _dtype(name, value, (*DTYPES, *_FP8_SPELLINGS))
    return FP8_KV_CACHE if dtype in _FP8_SPELLINGS else dtype


def _block_size(name: str, value: object) -> int:
    if (size := _check.integer(name, value, 16, 4096)) % 16:
        raise _check.refuse(name, size, "a multiple of 16")
    return size


def _max_logprobs(name: str, value: object) -> int:
    count = _check.integer(name, value, -1, _MOST_LOGPROBS)
    return _MOST_LOGPROBS if count == -1 else count


def _generation_source(name: str, value: object) -> str:
    source = _check.name(name, value)
    return source.lower() if source.lower() in ("auto", "vllm") else source


def _token(name: str, value: object) -> str | bool | None:
    """True asks for the saved token, which is the default."""
    if isinstance(value, bool):
        return None if value else False
    if isinstance(value, str) and re.fullmatch(r"\s*[!-~]+\s*", value):
        return value.strip()
    raise ConfigError(f"{name} must be one word of visible ASCII. Copy the token again.")


def _json(name: str, value: object) -> dict[str, Any] | None:
    """As plain data, whichever way it was given. An empty object is none."""
    try:
        plain = json.loads(value if isinstance(value, str) else json.dumps(value, default=_plain))
        deque(json_levels(plain), 0)
    except RecursionError:
        raise ConfigError(f"{name} is nested more than {MAX_NESTING} deep. Flatten it.") from None
    except (ValueError, TypeError) as error:
        raise ConfigError(f"""{name} is not valid JSON ({error}). Give an object such as '{{"a": 1}}'.""") from None
    if not isinstance(plain, dict):
        raise _check.refuse(name, value, "a JSON object")
    return plain or None


def _template_kwargs(name: str, value: object) -> dict[str, Any] | None:
    variables = _json(name, value)
    for key in RESERVED_TEMPLATE_VARIABLES:
        if key in (variables or ()):
            raise ConfigError(f"{name} cannot set {key}. Remove it.")
    return variables


def _media_limits(name: str, value: object) -> dict[str, int] | None:
    limits = {}
    for modality, limit in _check.json_object(name, value, MODALITIES).items():
        # Its other keys size vLLM's profiling run.
        if (count := limit.get("count") if isinstance(limit, Mapping) else limit) is not None:
            limits[modality] = _check.integer(f"{name}'s {modality}", count, 0)
    return limits or None


def _processor_kwargs(name: str, value: object) -> dict[str, Any] | None:
    def pixels(given: Mapping[str, object]) -> dict[str, int]:
        return {key: _check.integer(f"{name}'s {key}", each, 1, _MOST_PIXELS) for key, each in given.items()}

    given, checked = _check.json_object(name, value, PROCESSOR_KEYS), dict[str, Any]()
    if (size := given.pop("size", None)) is not None:
        checked["size"] = pixels(_check.json_object(f"{name}'s size", size, ("shortest_edge", "longest_edge")))
    if (splits := given.pop("do_image_splitting", None)) is not None:
        checked["do_image_splitting"] = _check.flag(f"{name}'s do_image_splitting", splits)
    return checked | pixels(given) or None


def processor_kwargs(value: object) -> tuple[dict[str, Any], list[str]]:
    """Those of a request, checked as the engine's are, and the names of those that have no effect."""
    name = "mm_processor_kwargs"
    kept, notes = sift({name: value}, [name])
    if refused(notes):
        raise OptionsError(refused(notes))
    unused = [note.name.partition(".")[2] for note in notes if note.effect is Effect.NONE]
    return _processor_kwargs(name, kept.get(name, {})) or {}, unused


def _domains(name: str, value: object) -> tuple[str, ...] | None:
    domains = [_check.text(f"Each of {name}", each).lower() for each in _check.items(name, value, _MOST_DOMAINS)]
    for domain in domains:
        if not re.fullmatch(r"[a-z0-9_.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", domain):
            raise _check.refuse(f"Each of {name}", domain, "a whole host name, with no scheme, port, path or *")
    return tuple(domains) or None


def _folder(name: str, value: object) -> str | None:
    """An empty one is vLLM's way to give none."""
    return str(Path(os.path.expanduser(_check.name(name, value))).absolute()) if value != "" else None  # noqa: PTH111


def _weight_transfer(name: str, value: object) -> dict[str, str] | None:
    backend = _check.json_object(name, value, ("backend",)).get("backend")
    return None if backend is None else {"backend": _check.choice(f"{name}'s backend", backend, ("nccl", "gloo"))}


# Each takes an option's name and value, and gives the value to keep.
_CHECKS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(("model", "revision", "tokenizer", "chat_template", "master_addr"), _check.name),
    **dict.fromkeys(("dtype", "lora_dtype"), _dtype),
    "kv_cache_dtype": _kv_cache_dtype,
    **dict.fromkeys(("download_dir", "tokenizer_revision"), _check.name),
    **dict.fromkeys(("hf_overrides", "override_generation_config"), _json),
    "hf_token": _token,
    "chat_template_content_format": _choice("auto", "string", "openai"),
    "default_chat_template_kwargs": _template_kwargs,
    "generation_config": _generation_source,
    "limit_mm_per_prompt": _media_limits,
    "mm_processor_kwargs": _processor_kwargs,
    "allowed_media_domains": _domains,
    "allowed_local_media_path": _folder,
    "threads": _integer(1, MOST_THREADS),
    "load_format": _choice("auto", "dummy"),
    "device": _choice(*DEVICES),
    "quantization": partial(_check.choice, allowed=QUANTIZATIONS),
    "seed": _integer(0),
    "max_model_len": _integer(2),
    "max_logprobs": _max_logprobs,
    "logprobs_mode": _choice(*LOGPROBS_MODES),
    "weight_transfer_config": _weight_transfer,
    "max_num_seqs": _integer(1, 16384),
    "max_num_batched_tokens": _integer(1, _MOST_STEP_TOKENS),
    "long_prefill_token_threshold": _integer(0),
    "prefill_step_seconds": partial(_check.number, least=0, most=3600),
    "block_size": _block_size,
    "num_gpu_blocks_override": _integer(1),
    "kv_cache_memory_bytes": _integer(1),
    "gpu_memory_utilization": partial(_check.number, least=0, most=1, above_least=True),
    "attention_backend": _choice(*ATTENTION_BACKENDS),
    "max_cudagraph_capture_size": _integer(1),
    "per_request_spec_decode_metrics": _choice("none", "summary", "detailed"),
    "max_loras": _integer(1, 256),
    "max_lora_rank": _integer(1, 512),
    "tensor_parallel_size": _integer(1, 256),
    "nnodes": _integer(1, 256),
    "master_port": _integer(1, 65535),
    "data_parallel_size": _integer(1, 256),
    "data_parallel_backend": _choice("mp", "ray"),
    **dict.fromkeys(("engine_heartbeat_timeout", "engine_step_timeout"), partial(_check.number, least=0, most=86400)),
}


def _plain(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return int(value) if isinstance(value, Integral) else dict(value) if isinstance(value, Mapping) else list(value)


def _graph_settings(options: EngineOptions) -> GraphSettings:
    given = options.compilation_config
    config = {} if given is None else _check.json_object("compilation_config", given, GRAPH_KEYS)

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
