"""Parses one choice's text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from surefoot.frontend.parsers.calls import CallPiece, Calls, ToolFormat
from surefoot.frontend.parsers.reader import Reader, Reading
from surefoot.frontend.parsers.reasoning import ReasoningFormat


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the replies to one request may hold beside content."""

    reasoning: ReasoningFormat | None = None
    tools: ToolFormat | None = None
    schemas: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # What a grammar allows beside whole calls, if one holds them: text around them, JSON in their place, or nothing.
    beside_calls: Literal["text", "json", "nothing"] | None = None

    @property
    def markers(self) -> list[str]:
        reasoning = [self.reasoning.opener, self.reasoning.closer] if self.reasoning else []
        return [*reasoning, *(self.tools.openers if self.tools else ())]

    @property
    def reasoning_ends(self) -> tuple[str, ...]:
        if self.reasoning is None:
            return ()
        return (self.reasoning.closer, *(self.tools.openers if self.tools and self.reasoning.ends_at_a_call else ()))


@dataclass(frozen=True)
class Parts:
    reasoning: str
    content: str
    calls: list[CallPiece]


class MessageParser:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._reader = Reader()
        self._calls = Calls(layout.schemas)
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._held_space: list[str] = []  # Before a call it is markup, and not content.
        self._reading = self._read()

    @property
    def has_calls(self) -> bool:
        return self._calls.count > 0

    def push(self, text: str, last: bool) -> Parts:
        """Returns what this text settles."""
        self._reader.add(text, last)
        next(self._reading, None)
        parts = Parts("".join(self._reasoning), "".join(self._content), self._calls.take())
        self._reasoning.clear()
        self._content.clear()
        return parts

    def _read(self) -> Reading[None]:
        layout, reader = self._layout, self._reader
        if layout.reasoning:
            yield from layout.reasoning.read(reader, self._reasoning.append, layout.reasoning_ends)
        # JSON cannot begin as an opener does, and in its strings one is plain text.
        if layout.tools and (layout.beside_calls != "json" or (yield from reader.sees(layout.tools.openers[0][0]))):
            yield from self._read_content_and_calls(layout.tools, layout.beside_calls)
        else:
            yield from reader.pour_until((), self._content.append)

    def _read_content_and_calls(self, tools: ToolFormat, beside_calls: str | None) -> Reading[None]:
        """Under a grammar, what is no call can only be the markup of one that was cut off."""
        add_text = self._add_content if beside_calls in (None, "text") else lambda _: None
        while (yield from self._reader.pour_until(tools.openers, add_text)):
            if (no_call := (yield from tools.read(self._reader, self._calls))) is None or beside_calls:
                self._held_space.clear()
            else:
                self._add_content(no_call)
        if not self.has_calls:
            self._content += self._held_space

    def _add_content(self, text: str) -> None:
        if visible := text.rstrip():
            self._content += [*self._held_space, visible]
            self._held_space.clear()
        self._held_space.append(text[len(visible) :])
