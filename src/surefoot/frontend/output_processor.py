"""From the core's outputs to what an API sends: each choice's deltas, and the events in their text."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from numpy.typing import NDArray

from surefoot.engine.messages import EngineCoreOutput, EngineCoreRequest
from surefoot.errors import EngineError, RequestError
from surefoot.frontend.chat import Layout, blamed
from surefoot.frontend.parsers.base import Calls, Delta, ReasoningDelta, TextDelta, ToolCallDelta, ToolParser
from surefoot.frontend.parsers.reader import Reader, Reading
from surefoot.outputs import CompletionOutput, FinishReason, FlatLogprobs, PromptLogprobs
from surefoot.sampling_params import PARAM


@dataclass(eq=False)
class RequestState:
    """The front end's side of one request: its message, and what the core has said of it so far."""

    request: EngineCoreRequest
    token_text: Callable[[int], str]
    grammar_field: str = PARAM  # The field that asked for its grammar.
    lora: object = None  # The core keeps an adapter for as long as its handle lives.
    drawn_seed: int | None = None  # If the request gave none.
    prompt_text: str | None = None  # Of a chat, as its template wrote it.
    media_bytes: int = 0  # Of the files in a chat. Only their features are kept.
    layout: Layout = field(default_factory=Layout)
    arrived_at: float = field(default_factory=time.monotonic)
    num_cached_tokens: int = 0  # Of the prompt, for the first choice.
    prompt_logprobs: PromptLogprobs | None = None  # If asked for, from the first update on.

    @property
    def feature_bytes(self) -> int:
        return sum(feature.data.nbytes for feature in self.request.mm_features)

    @cached_property
    def processors(self) -> list["OutputProcessor"]:
        """One for each choice."""
        return [OutputProcessor(self.layout) for _ in self.request.choices]

    def empty_replies(self) -> list[CompletionOutput]:
        """For `append_delta` to fill."""
        return [CompletionOutput(choice.index) for choice in self.request.choices]

    def receive(self, output: EngineCoreOutput) -> "Update":
        delta = CompletionOutput(
            output.index, output.text, output.new_token_ids, None, output.finish_reason, output.stop_reason
        )
        if output.error:
            return Update(self, delta, blamed(output.error.exception(), self.grammar_field))
        if output.index == 0:
            self.num_cached_tokens = output.num_cached_tokens
        if output.logprobs:
            delta.logprobs = FlatLogprobs(self.request.params.logprobs or 0, self.token_text)
            delta.logprobs.add_packed(output.logprobs)
        if output.prompt_logprobs:
            self.prompt_logprobs = FlatLogprobs(
                self.request.params.prompt_logprobs or 0, self.token_text, leading_none=1
            )
            self.prompt_logprobs.add_packed(output.prompt_logprobs)
        return Update(self, delta, None, output.aux_hidden_states)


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

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._reader = Reader()
        self._deltas: list[Delta] = []
        self._reasoning_tokens = 0
        self._is_reasoning = bool(layout.reasoning_end_ids)
        self._calls = Calls(layout.schemas, self._deltas.append)
        self._reading = _MessageParser(self._reader, self._calls, self._deltas).read(layout)

    def push(self, delta: CompletionOutput) -> list[Event]:
        """The events that this settles, in the order of the text."""
        if self._is_reasoning:
            count = sum(1 for _ in takewhile(lambda t: t not in self._layout.reasoning_end_ids, delta.token_ids))
            self._reasoning_tokens += count
            self._is_reasoning = count == len(delta.token_ids)
        self._reader.add(delta.text, last=delta.finish_reason is not None)
        next(self._reading, None)
        events: list[Event] = list(self._joined())
        self._deltas.clear()
        if delta.finish_reason:
            events.append(
                Finished(delta.finish_reason, delta.stop_reason, self._calls.count > 0, self._reasoning_tokens)
            )
        return events

    def _joined(self) -> Iterator[Delta]:
        for (_, call), run in groupby(self._deltas, _run_of):
            first, *rest = run
            first.text += "".join(each.text for each in rest)
            if call == 0 or self._layout.parallel_calls:
                yield first


def _run_of(delta: Delta) -> tuple[type, int]:
    return type(delta), delta.index if isinstance(delta, ToolCallDelta) else 0


class _MessageParser:
    def __init__(self, reader: Reader, calls: Calls, deltas: list[Delta]) -> None:
        self._reader = reader
        self._calls = calls
        self._deltas = deltas
        self._held_space: list[str] = []  # Before a call it is markup, and not content.

    def read(self, layout: Layout) -> Reading[None]:
        reader = self._reader
        if layout.reasoning:
            yield from layout.reasoning.read(reader, self._add_reasoning, layout.reasoning_ends)
        # JSON cannot begin as an opener does, and in its strings one is plain text.
        if layout.tools and (layout.beside_calls != "json" or (yield from reader.sees(layout.tools.openers[0][0]))):
            yield from self._read_content_and_calls(layout.tools, layout.beside_calls)
        else:
            yield from reader.pour_until((), self._add_text)

    def _read_content_and_calls(self, tools: ToolParser, beside_calls: str | None) -> Reading[None]:
        """Under a grammar, what is no call can only be the markup of one that was cut off."""
        add_text = self._add_text_holding_space if beside_calls in (None, "text") else lambda _: None
        while (yield from self._reader.pour_until(tools.openers, add_text)):
            if (no_call := (yield from tools.read(self._reader, self._calls))) is None or beside_calls:
                self._held_space.clear()
            else:
                self._add_text_holding_space(no_call)
        if not self._calls.count:
            self._add_text("".join(self._held_space))

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._deltas.append(ReasoningDelta(text))

    def _add_text(self, text: str) -> None:
        if text:
            self._deltas.append(TextDelta(text))

    def _add_text_holding_space(self, text: str) -> None:
        if visible := text.rstrip():
            self._add_text("".join(self._held_space) + visible)
            self._held_space.clear()
        self._held_space.append(text[len(visible) :])
