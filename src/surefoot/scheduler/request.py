"""One choice of one prompt, from its arrival to its end."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from surefoot.backends.request_table import RowContents, RowOptions, RowRules
from surefoot.checkpoint.lora import LoRAAdapter
from surefoot.multimodal.inputs import MultiModalFeature
from surefoot.ops.image_positions import ImageSpan
from surefoot.ops.lora import NO_LORA
from surefoot.outputs import PromptLogprobs, RequestSpecDecodeMetrics
from surefoot.runner.io import SampledToken
from surefoot.sampling_params import SamplingParams
from surefoot.scheduler.stop_checker import StopChecker
from surefoot.structured_output.grammar import Grammar
from surefoot.structured_output.token_rules import RuleMatcher


@dataclass(eq=False)
class Request:
    id: int  # Of its message, which the choices share.
    index: int  # Among those.
    prompt_token_ids: list[int]
    token_ids: list[int]  # The prompt, then the settled tokens of the reply.
    params: SamplingParams
    seed: int  # With the choice's index mixed in.
    max_len: int  # Of prompt and reply together.
    min_tokens: int  # Its own, or the checkpoint's.
    rules: RowRules
    stop_checker: StopChecker
    logprob_flags: int = 0
    priority: int = 0  # Lower goes first.
    cache_salt: str = ""  # Only requests with the same one share prefixes.
    lora: LoRAAdapter | None = None
    mm_features: Sequence[MultiModalFeature] = ()
    grammar: Grammar | None = None  # If its masks change from token to token, as is the next.
    matcher: RuleMatcher | None = None
    # If asked for. The choices of a prompt fill one list together, which is complete before any has an output.
    prompt_logprobs: PromptLogprobs | None = None
    prompt_hashes: list[bytes] = field(default_factory=list)  # Of its blocks. The choices share this list too.
    serial: int = 0  # Its place among the engine's arrivals.
    arrived_at: float = field(default_factory=time.monotonic)
    first_scheduled_at: float | None = None
    first_token_at: float | None = None
    cached_tokens: int = 0  # Of the prompt, when it was first scheduled.
    prefilled_tokens: int = 0  # The most of the prompt that it has had, cached or computed.
    preemptions: int = 0
    spec_decode_metrics: RequestSpecDecodeMetrics | None = None
    block_hashes: list[bytes] = field(default_factory=list)
    aux_hidden_states: list[NDArray[Any]] = field(default_factory=list)  # If recorded: a row for each position.

    @property
    def missing_prompt_logprobs(self) -> range:
        """The positions whose logits have yet to give the logprob of the prompt token after them."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs) - 1, len(self.prompt_token_ids) - 1)

    def add_prompt_logprobs(self, first: int, tokens: Sequence[SampledToken]) -> None:
        """Those that the logits from position `first` on gave. Another choice may have brought some already."""
        if self.prompt_logprobs is not None:
            for token in tokens[self.missing_prompt_logprobs.start - first :]:
                self.prompt_logprobs.add(*token)

    def row_contents(self, vocab_size: int, lora_slot: int, reply_owner: int) -> RowContents:
        """Its row of the request table."""
        params = self.params
        prompt_len = len(self.prompt_token_ids)
        options = RowOptions(
            prompt_len=prompt_len,
            min_len=prompt_len + self.min_tokens,
            max_len=self.max_len,
            seed=self.seed,
            lora=lora_slot,
            reply_owner=reply_owner,
            feature_end=self.mm_features[-1].positions.stop if self.mm_features else 0,
            images=self._image_spans(),
            top_k=min(params.top_k, vocab_size),
            num_logprobs=-1 if params.logprobs is None else params.logprobs,
            num_prompt_logprobs=-1 if params.prompt_logprobs is None else params.prompt_logprobs,
            logprob_flags=self.logprob_flags,
            logprob_token_ids=params.logprob_token_ids or (),
            masks_vary=self.grammar is not None,
            temperature=params.temperature,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
        )
        return self.rules.contents(self.token_ids, options)

    def feature_around(self, boundary: int) -> range | None:
        """The positions of the feature that has tokens on both sides of it."""
        index = bisect_right(self.mm_features, boundary, key=lambda feature: feature.positions.stop)
        return next(
            (each.positions for each in self.mm_features[index : index + 1] if each.positions.start < boundary), None
        )

    def _image_spans(self) -> list[ImageSpan]:
        spans: list[ImageSpan] = []
        for feature in self.mm_features:
            if feature.width:
                start, shift = feature.positions.start, spans[-1].rope_end - spans[-1].end if spans else 0
                spans.append(ImageSpan(start, feature.positions.stop, feature.width, start + shift))
        return spans


@dataclass(eq=False)
class RunningRequest:
    """A request's stay on the device. Preemption ends it, and a later admission makes a new one."""

    request: Request
    row: int
    prefill_len: int
    computed: int  # Settled positions.
    reply_owner: int  # In the reply cache.
    num_slots: int = 0  # In the KV cache, as of its latest step.
    unencoded: list[MultiModalFeature] = field(default_factory=list)  # The last first.
    encoder_work: float = 0  # For those, as a number of prompt tokens. A guess, as the encoder cache changes.
    lora_slot: int = NO_LORA
    tokens_in_flight: int = 0  # An upper bound.
    samples_in_flight: int = 0  # A lower bound.
    drafter_lag: int = 0  # At most this many positions are missing from a draft model's cache, once all queued has run.
    later_turns: float = 0  # The replies after its own that catching up would serve, by a guess.

    @property
    def next_position(self) -> int:
        """Exact in the prefill, and an upper bound after it."""
        return self.computed + self.tokens_in_flight

    @property
    def has_tokens_left(self) -> bool:
        """Whether the reply may be longer than the steps in flight make it."""
        return len(self.request.token_ids) + self.samples_in_flight < self.request.max_len


class ScheduledRequest(NamedTuple):
    """A running request's part in one step."""

    running: RunningRequest
    tokens: int
    prefill: bool
    samples: bool
    prompt_logprobs: range = range(0)  # The positions whose logits give them.
