"""Splits the text of one reply into reasoning, content and tool calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from surefoot.frontend.parsers.base import (
    LONGEST_NAME,
    NAME_CHARACTERS,
    Calls,
    Delta,
    ReasoningDelta,
    Schema,
    TextDelta,
    ToolCallDelta,
    ToolParser,
)
from surefoot.frontend.parsers.grammar import Beside
from surefoot.frontend.parsers.reader import Reader, Reading, any_of
from surefoot.frontend.parsers.reasoning import ReasoningParser, Start


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the replies to one request may hold beside content."""

    reasoning: ReasoningParser | None = None
    reasoning_start: Start = "certain"
    calls_in_reasoning: bool = True  # False if a grammar lets no call begin before the closer.
    tools: ToolParser | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # Of the functions that may be called.
    beside_calls: Beside | None = None  # If a grammar holds the calls.
    parallel_calls: bool = True  # If not, those after the first are dropped.
    earlier_calls: int = 0  # In the conversation.
    markup: tuple[str, ...] = ()  # It is left out of reasoning and content.

    @cached_property
    def call_openers(self) -> tuple[str, ...]:
        if self.tools is None:
            return ()
        return self.tools.openers if self.beside_calls is None else tuple(filter(None, [self.tools.opener]))

    def parser(self, reader: Reader, emit: Callable[[Delta], None]) -> "MessageParser":
        return MessageParser(self, reader, emit)


class MessageParser:
    def __init__(self, layout: Layout, reader: Reader, emit: Callable[[Delta], None]) -> None:
        self._layout = layout
        self._reader = reader
        self._emit = emit
        self._held_space: list[str] = []  # Before a call it is markup, and not content.
        self._may_have_text = layout.beside_calls != "nothing"
        self._has_text = False  # Since the last call.
        self._is_at_line_start = True
        self.calls = self._new_calls(emit)
        # Whether reasoning may still come, and the markers at the first of which it ended, if there was any.
        self.is_reasoning = layout.reasoning is not None
        self.reasoning_ends: tuple[str, ...] | None = None

    def read(self) -> Reading[None]:
        layout, reader = self._layout, self._reader
        if reasoning := layout.reasoning:
            space = yield from reader.space()
            if (yield from reader.skip_any(reasoning.openers)):  # Some templates write it themselves.
                yield from self._read_reasoning(reasoning)
            elif layout.reasoning_start == "certain":
                self._add_reasoning(space)
                yield from self._read_reasoning(reasoning)
            else:
                self._add_text(space)
            self.is_reasoning = False
        yield from self._read_content()
        if self._may_have_text and not self.calls.count:
            self._release_space()

    def _read_reasoning(self, parser: ReasoningParser) -> Reading[None]:
        layout, reader = self._layout, self._reader
        openers = layout.call_openers if layout.calls_in_reasoning else ()
        self.reasoning_ends = self.reasoning_ends or parser.closers
        while marker := (
            yield from reader.copy_until((*parser.closers, *openers, *layout.markup), self._add_reasoning)
        ):
            if marker in openers:
                if (yield from self._is_call_that_ends_reasoning(parser)):
                    self.reasoning_ends = openers
                    return
            elif (yield from reader.skip_any([marker])) in parser.closers:
                return

    def _is_call_that_ends_reasoning(self, parser: ReasoningParser) -> Reading[bool]:
        """A model may forget the closer before its calls, or draft a call and think on. Only the rest tells which.

        If it returns True, the calls are unread again.
        """
        reader, tools = self._reader, self._layout.tools
        assert tools is not None
        reader.record()
        yield from tools.read(reader, tried := self._new_calls(lambda _: None))
        text = reader.recorded()
        if not tried.whole and (closer := any_of(parser.closers).search(text)):  # It ran over the closer.
            self._add_reasoning(text[: closer.start()])
            reader.unread(text[closer.start() :])
            return False
        if tried.count and parser.has_blocks:  # The call's closer was that of the block too.
            reader.unread(text)
            return True
        if tried.count:
            rest, marker = yield from reader.text_until(*parser.closers)
            after = (yield from reader.skip_any(parser.closers)) + (yield from reader.space())
            # With nothing after the closer, the calls are all the answer that there is.
            if not (yield from reader.peek()) and (marker is None or self._ends_with_call(text + rest)):
                reader.unread(text + rest)
                return True
            reader.unread(after)
            text += rest
        self._add_reasoning(text)
        return False

    def _ends_with_call(self, text: str) -> bool:
        assert self._layout.tools is not None
        return text.rstrip().endswith(self._layout.tools.closer.strip() or "}")

    def _read_content(self) -> Reading[None]:
        layout, reader, openers = self._layout, self._reader, self._layout.call_openers
        blocks = layout.reasoning if layout.reasoning and layout.reasoning.has_blocks else None
        if blocks:
            yield from self._skip_name_of_block(blocks)
        if layout.tools and (layout.beside_calls == "json" or (layout.beside_calls and not openers)):
            # In the strings of JSON an opener is plain text, so calls come first or not at all.
            if (yield from self._sees_enforced_calls(layout.tools, blocks)):
                self._may_have_text = False
                if not openers:
                    yield from self._read_calls(layout.tools)
            else:
                openers = ()
        if layout.tools and layout.tools.line_opener and not layout.beside_calls:
            openers += (layout.tools.line_opener,)
        markers = (*openers, *layout.markup, *(blocks.openers if blocks else ()))
        while marker := (yield from reader.copy_until(markers, self._add_text)):
            if layout.tools and marker in openers:
                yield from self._read_calls(layout.tools)
                continue
            yield from reader.skip(marker)
            if blocks and marker in blocks.openers:
                yield from self._read_reasoning(blocks)
            elif blocks and marker == blocks.bridge:
                yield from self._skip_name_of_block(blocks)

    def _sees_enforced_calls(self, tools: ToolParser, blocks: ReasoningParser | None) -> Reading[bool]:
        reader, layout = self._reader, self._layout
        self._add_text((yield from reader.space()))
        while marker := (yield from reader.skip_any(each for each in layout.markup if each != tools.opener)):
            if blocks and marker == blocks.bridge:
                yield from self._skip_name_of_block(blocks)
        for beginning in tools.beginnings(layout.schemas):
            # A reply that is cut off within an opener is no JSON, unless JSON may begin so.
            if (yield from reader.sees(beginning) if beginning[0] in "[{" else reader.sees_start(beginning)):
                return True
        return False

    def _skip_name_of_block(self, parser: ReasoningParser) -> Reading[None]:
        """That of a call has the function's name before its opener."""
        reader = self._reader
        name = yield from reader.run(NAME_CHARACTERS, LONGEST_NAME)
        for kind in (parser.opener, parser.content_opener, *parser.other_markup):
            if (yield from reader.sees(kind)):
                return
        self._add_text(name)

    def _read_calls(self, tools: ToolParser) -> Reading[None]:
        reader, count = self._reader, self.calls.count
        if tools.line_opener and not self._is_at_line_start and (yield from reader.skip(tools.line_opener)):
            self._add_text(tools.line_opener)
            return
        start = reader.position
        reader.record()
        rest = yield from tools.read(reader, self.calls)
        text = reader.recorded()[rest - start :]
        if self.calls.count > count:
            self._held_space.clear()
            self._has_text, self._is_at_line_start = False, True
        # Under a grammar, what is no call can only be the markup of one that was cut off.
        self._add_text(text if self._layout.beside_calls is None or text.isspace() else "")

    def _new_calls(self, emit: Callable[[ToolCallDelta], None]) -> Calls:
        layout = self._layout

        def new_id(name: str, index: int) -> str:
            assert layout.tools is not None
            return layout.tools.ids.new(name, layout.earlier_calls + index)

        return Calls(layout.schemas, layout.beside_calls is not None, new_id, emit)

    def _add_reasoning(self, text: str) -> None:
        if text := self._without_markup(text):
            self._emit(ReasoningDelta(text))

    def _add_text(self, text: str) -> None:
        layout, text = self._layout, self._without_markup(text)
        if not text or not self._may_have_text:
            return
        if layout.tools is None:
            self._emit(TextDelta(text))
            return
        if visible := text.rstrip():
            self._release_space()
            self._emit(TextDelta(visible))
        self._held_space.append(text[len(visible) :])
        self._has_text |= bool(visible)
        self._is_at_line_start = text.endswith("\n") or not self._has_text

    def _release_space(self) -> None:
        if space := "".join(self._held_space):
            self._emit(TextDelta(space))
        self._held_space.clear()

    def _without_markup(self, text: str) -> str:
        return any_of(self._layout.markup).sub("", text) if self._layout.markup else text
