"""From the core's outputs to what an API sends: each choice's deltas, and the events in their text."""

import time
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

from numpy.typing import NDArray

from surefoot.engine.messages import EngineCoreOutput, EngineCoreRequest
from surefoot.errors import EngineError, RequestError
from surefoot.frontend.chat import blamed
from surefoot.frontend.lora import LoadedLoRA
from surefoot.frontend.parsers.base import Delta, ToolCallDelta, text_and_reasoning
from surefoot.frontend.parsers.message import Layout
from surefoot.frontend.parsers.reader import Reader, any_of
from surefoot.outputs import (
    CompletionOutput,
    FinishReason,
    FlatLogprobs,
    PromptLogprobs,
    RequestOutput,
    WeightVersionSpan,
)
from surefoot.sampling_params import PARAM


class WeightVersion(NamedTuple):
    label: str  # The trainer's, or the number of the update.
    fingerprint: str  # The engine's, with these weights.


@dataclass(eq=False)
class RequestState:
    """The front end's side of one request: its message, and what the core has said of it so far."""

    request: EngineCoreRequest
    token_text: Callable[[int], str]
    grammar_field: str = PARAM  # The field that asked for its grammar.
    lora: LoadedLoRA | None = None  # The core keeps an adapter for as long as its handle lives.
    seed: int = 0
    is_seed_drawn: bool = False  # The request gave none.
    prompt_text: str | None = None  # Of a chat, as its template wrote it.
    media_bytes: int = 0  # Of the files in a chat. Only their features are kept.
    layout: Layout = field(default_factory=Layout)
    arrived_at: float = field(default_factory=time.monotonic)
    num_cached_tokens: int = 0  # Of the prompt, for the first choice.
    prompt_logprobs: PromptLogprobs | None = None  # If asked for, from the first update on.
    fingerprints: frozenset[str] = frozenset()  # Of the weights that have had a part in its replies.

    def __post_init__(self) -> None:
        self._lengths = [0] * len(self.request.choices)
        self._versions: list[tuple[WeightVersion, list[int]]] = []  # With the replies' lengths when each came.

    @property
    def drawn_seed(self) -> int | None:
        return self.seed if self.is_seed_drawn else None

    @property
    def is_sampled(self) -> bool:
        return self.request.params.temperature > 0 and self.request.max_tokens > 0

    @property
    def feature_bytes(self) -> int:
        return sum(feature.data.nbytes for feature in self.request.mm_features)

    @cached_property
    def processors(self) -> list["OutputProcessor"]:
        """One for each choice."""
        return [OutputProcessor(self.layout, self.token_text) for _ in self.request.choices]

    def empty_replies(self) -> list[CompletionOutput]:
        """For `append_delta` to fill."""
        return [CompletionOutput(choice.index) for choice in self.request.choices]

    def output(self, text: str | None, replies: list[CompletionOutput], request_id: str) -> RequestOutput:
        if not self.request.params.detokenize:
            for reply in replies:
                reply.text = ""
        return RequestOutput(
            *(text, self.request.prompt_token_ids, replies, self.num_cached_tokens, self.prompt_logprobs, request_id),
            seed=self.seed if self.is_sampled else None,
            finished=all(reply.finished() for reply in replies),
        )

    def split_reasoning(self, reply: CompletionOutput) -> None:
        """Leaves only the content in the text of a whole reply."""
        reply.text, reasoning = text_and_reasoning(self.processors[reply.index].push(reply))
        reply.reasoning = reasoning or None

    def receive(self, output: EngineCoreOutput, weights: WeightVersion) -> "Update":
        params = self.request.params
        delta = CompletionOutput(
            output.index, output.text, output.new_token_ids, None, output.finish_reason, output.stop_reason
        )
        if output.error:
            return Update(self, delta, blamed(output.error.exception(), self.grammar_field))
        delta.spec_decode_metrics = output.spec_decode_metrics
        if output.index == 0:
            self.num_cached_tokens = output.num_cached_tokens
        if params.logprobs is not None:
            delta.logprobs = FlatLogprobs(params.logprobs, self.token_text, listed=params.logprob_token_ids)
            if output.logprobs:
                delta.logprobs.add_packed(output.logprobs)
        if output.prompt_logprobs:
            self.prompt_logprobs = FlatLogprobs(params.prompt_logprobs or 0, self.token_text, leading_none=1)
            self.prompt_logprobs.add_packed(output.prompt_logprobs)
        elif output.finish_reason == "abort" and params.prompt_logprobs is not None and self.prompt_logprobs is None:
            self.prompt_logprobs = FlatLogprobs(0, self.token_text, leading_none=len(self.request.prompt_token_ids))
        if not self._versions or (self._versions[-1][0] is not weights and output.finish_reason != "abort"):
            self._versions.append((weights, self._lengths.copy()))
            self.fingerprints |= {weights.fingerprint}
        self._lengths[output.index] += len(output.new_token_ids)
        if output.finish_reason:
            delta.weight_versions = self._spans(output.index)
        return Update(self, delta, None, output.aux_hidden_states)

    def _spans(self, index: int) -> list[WeightVersionSpan]:
        bounds = pairwise([*(lengths[index] for _, lengths in self._versions), self._lengths[index]])
        spans = [WeightVersionSpan(each.label, *own) for (each, _), own in zip(self._versions, bounds, strict=True)]
        return [span for span in spans if span.end > span.start] or spans[-1:]


class Update(NamedTuple):
    """What one or more steps added to a choice's reply, or the error that ended it."""

    state: RequestState
    delta: CompletionOutput
    error: EngineError | RequestError | None = None
    aux_hidden_states: NDArray[Any] | None = None

    @property
    def final(self) -> bool:
        return self.error is not None or self.delta.finish_reason is not None

    def events(self) -> list["Event"]:
        """Call it once for each update, in their order."""
        return self.state.processors[self.delta.index].push(self.delta)


@dataclass(slots=True)
class Finished:
    reason: FinishReason
    stop_reason: str | int | None
    has_calls: bool  # And none of them is cut off, so a client may run them.
    reasoning_tokens: int


Event = Delta | Finished


class OutputProcessor:
    """Splits one choice's text into reasoning, content and tool calls. A whole reply is one long delta."""

    def __init__(self, layout: Layout, token_text: Callable[[int], str]) -> None:
        self._layout = layout
        self._token_text = token_text
        self._reader = Reader()
        self._deltas: list[Delta] = []
        self._first_ids = array("i")  # As far as the reasoning may go.
        self._parser = layout.parser(self._reader, self._deltas.append)
        self._reading = self._parser.read()

    def push(self, delta: CompletionOutput) -> list[Event]:
        """The events that this settles, in the order of the text."""
        if self._parser.is_reasoning:
            self._first_ids.extend(delta.token_ids)
        self._reader.add(delta.text, last=delta.finish_reason is not None)
        next(self._reading, None)
        events: list[Event] = list(self._joined())
        self._deltas.clear()
        if delta.finish_reason:
            calls = self._parser.calls
            has_calls = calls.whole > 0 and (calls.whole == calls.count or not self._layout.parallel_calls)
            events.append(Finished(delta.finish_reason, delta.stop_reason, has_calls, self._reasoning_tokens()))
        return events

    def _joined(self) -> Iterator[Delta]:
        for (_, call), run in groupby(self._deltas, _run_of):
            first, *rest = run
            first.text += "".join(each.text for each in rest)
            if call == 0 or self._layout.parallel_calls:
                yield first

    def _reasoning_tokens(self) -> int:
        """Those before the marker that ended it, which may be several tokens or part of one."""
        if (ends := self._parser.reasoning_ends) is None:
            return 0
        texts = [*map(self._token_text, self._first_ids)]
        end = any_of(ends).search("".join(texts))
        return bisect_right([*accumulate(map(len, texts))], end.start()) if end else len(texts)


def _run_of(delta: Delta) -> tuple[type, int]:
    return type(delta), delta.index if isinstance(delta, ToolCallDelta) else 0
