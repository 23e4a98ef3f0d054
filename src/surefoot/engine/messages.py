"""All that passes between the front end and the engine core. It is plain data, which `surefoot.codec` can carry."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from numpy.typing import NDArray

from surefoot.checkpoint.generation_config import GenerationDefaults
from surefoot.errors import EngineError, RequestError
from surefoot.multimodal.audio.config import AudioConfig
from surefoot.multimodal.image.config import ImageConfig
from surefoot.multimodal.inputs import MultiModalFeature
from surefoot.outputs import FinishReason, PackedLogprobs, RequestSpecDecodeMetrics
from surefoot.sampling_params import GrammarSource, SamplingParams
from surefoot.scheduler.stats import Counters, DraftingStats, WindowStats
from surefoot.spec_decode.acceptance import AcceptanceStats


@dataclass(frozen=True)
class EngineInfo:
    """What a core knows once it has started. It never changes, so the last three are those of its first weights."""

    max_model_len: int
    vocab_size: int
    dtype: str
    on_cpu: bool
    eos_token_ids: frozenset[int]  # The checkpoint's. The tokenizer's ends a reply too.
    defaults: GenerationDefaults
    audio: AudioConfig | None
    images: ImageConfig | None
    no_images_reason: str | None  # If the model has a vision tower that is not loaded. It ends with the remedy.
    model_config: dict[str, Any]  # config.json.
    weights_digest: str  # Without a vision tower, which may or may not be loaded.
    vision_digest: str | None  # Of that tower, with its preprocessor's config.
    fingerprint: str


class WeightFiles(NamedTuple):
    """One folder, or safetensors files. Without any, the model's own files are read again."""

    paths: tuple[bytes, ...] = ()
    allowed_folder: bytes = b"/"  # No link may lead out of it.


class WeightsIdentity(NamedTuple):
    weights_digest: str
    vision_digest: str | None
    fingerprint: str


class Choice(msgspec.Struct, frozen=True):
    index: int
    seed: int
    # What another core has already said. The reply goes on from there, as it would after a preemption.
    output_token_ids: tuple[int, ...] = ()


class EngineCoreRequest(msgspec.Struct, frozen=True, kw_only=True):
    """A prompt and its choices, checked and with every default filled in. Neither side changes what it holds."""

    id: int
    prompt_token_ids: list[int]
    mm_features: tuple[MultiModalFeature, ...]
    params: SamplingParams  # Without seed, max_tokens and structured_outputs, which the fields below replace.
    choices: list[Choice]
    max_tokens: int  # They fit in the context.
    min_tokens: int  # The request's own, or the checkpoint's.
    grammar: GrammarSource | None
    grammar_after_token: int | None  # The reply is free up to this token, such as the end of reasoning.
    marker_ids: tuple[int, ...] = ()  # Special tokens that are never skipped, as a parser reads the text.
    lora_id: int | None  # As given to `load_lora`.
    priority: int
    cache_salt: str

    @property
    def rules(self) -> tuple[object, ...]:
        """Requests for which this is equal are compiled alike."""
        return self.params, self.grammar, self.grammar_after_token, self.cache_salt

    @property
    def has_rules(self) -> bool:
        """Whether a core may take long over it, or refuse it."""
        return bool(self.grammar or self.params.bad_words or self.params.allowed_token_ids)


class Failure(NamedTuple):
    message: str
    is_request_error: bool = False  # The request's own rules left it no token.
    param: str | None = None

    @classmethod
    def of(cls, error: EngineError | RequestError) -> "Failure":
        return cls(str(error), True, error.param) if isinstance(error, RequestError) else cls(str(error))

    def exception(self) -> EngineError | RequestError:
        return RequestError(self.message, self.param) if self.is_request_error else EngineError(self.message)


class ChoiceStats(NamedTuple):
    """How a choice spent its time in the core. A preemption counts towards the phase that it fell in."""

    queued_seconds: float  # Until its first step.
    prefill_seconds: float  # From then until its first token.
    decode_seconds: float  # From then until its last.
    preemptions: int


class EngineCoreOutput(msgspec.Struct, array_like=True):
    """What a step added to one choice's reply, or the error that ended it."""

    id: int
    index: int
    new_token_ids: list[int]
    text: str = ""
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    num_cached_tokens: int = 0
    stats: ChoiceStats | None = None  # With a `finish_reason`.
    logprobs: PackedLogprobs | None = None
    prompt_logprobs: PackedLogprobs | None = None  # In a request's first output.
    aux_hidden_states: NDArray[Any] | None = None  # In a choice's last, if the core records them: a row a position.
    error: Failure | None = None
    spec_decode_metrics: RequestSpecDecodeMetrics | None = None  # With a `finish_reason`, if the options ask for them.

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    deferred: int  # Those of the waiting that need a LoRA's slot or a slow grammar's mask.
    running_loras: list[int]  # Their ids, as given to `load_lora`.
    waiting_loras: list[int]
    pending_prompt_tokens: int  # Of the running, not yet computed.
    used_blocks: int  # Of the KV cache's full-attention group, as is the next.
    total_blocks: int
    window: WindowStats | None
    kv_cache_bytes: int  # Of the blocks that requests hold, on this rank.
    counters: Counters
    current_step_seconds: float  # The counts of tokens are this old, which a rate must allow for. 0 when idle.
    steps_by_tokens: dict[int, int]  # By their computed prompt tokens and reply tokens, rounded up to a power of two.
    acceptance: AcceptanceStats | None  # None without a drafter, as is the next.
    drafting: DraftingStats | None

    @property
    def kv_cache_usage(self) -> float:
        """That of the fuller group, as requests wait or are preempted when either is full."""
        return max(group.used_blocks / group.total_blocks for group in (self, self.window) if group)


class CoreStatus(NamedTuple):
    stats: Stats
    graph_report: dict[str, Any]
