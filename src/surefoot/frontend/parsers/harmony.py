"""Harmony, the format of gpt-oss. A reply is a row of messages, and each one's header says what its body is.

    <|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
    <|start|>assistant<|channel|>final<|message|>CONTENT<|return|>

The prompt has the first `<|start|>assistant`. `<|call|>` and `<|return|>` end the reply, so its text lacks them.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surefoot.frontend.parsers.base import (
    LONGEST_NAME,
    NAME,
    NAME_CHARACTERS,
    Delta,
    Function,
    ReasoningDelta,
    TextDelta,
)
from surefoot.frontend.parsers.grammar import Beside, Grammar
from surefoot.frontend.parsers.json_calls import NamedCalls, stream_call
from surefoot.frontend.parsers.message import Layout, MessageParser
from surefoot.frontend.parsers.reader import Reader, Reading, Sink, ignore
from surefoot.frontend.parsers.reasoning import ReasoningParser
from surefoot.frontend.parsers.values import arguments_schema

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_ASSISTANT, _TO, _FUNCTIONS = f"{_START}assistant", "to=", "functions."
MARKERS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
_HEADER_KEYS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _TO)
_BREAKS = (_END, _ASSISTANT)  # Where a body may end. A model may forget the first.

ANALYSIS = ReasoningParser(
    name="openai_gptoss",
    signature=re.escape(f"{_CHANNEL}analysis{_MESSAGE}"),
    opener=f"{_CHANNEL}analysis{_MESSAGE}",
    closer=_END,
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)
CALLS = NamedCalls(
    name="openai",
    signature=re.escape(f"{_TO}{_FUNCTIONS}probe"),
    opener=f"{_CHANNEL}commentary {_TO}{_FUNCTIONS}",
    head=f"{NAME} {_CONSTRAIN}json{_MESSAGE}",
    one_call_a_turn=True,
    reasoning=ANALYSIS,
)


def open_header(prompt: str) -> str | None:
    """What a prompt has of the header of the reply's first message, after the role. None if it opens no message."""
    _, start, message = prompt.rpartition(_ASSISTANT)
    if not start or message.endswith((_END, "<|call|>", "<|return|>")):
        return None
    return "".join(message.partition(_MESSAGE)[:2])


def reply_rule(
    grammar: Grammar, header: str | None, functions: Sequence[Function], beside: Beside | None, answer: str | None
) -> str:
    """Reasoning, and then a call or the final message. Without `beside` nothing is called.

    `answer` is the rule for the content, if that is not free.
    """
    markup, final = grammar.markup, answer or grammar.any_text()
    rest_of_message = f"{grammar.ending_in(grammar.without(_BREAKS), _END)} {markup(_ASSISTANT)}"
    thought = f"({markup(ANALYSIS.opener)} {rest_of_message})?"
    if header is None:
        before = f"{markup(_ASSISTANT)} {thought}"
    elif not header.endswith(_MESSAGE):
        before = thought
    elif "analysis" in header:
        before = rest_of_message
    elif beside == "nothing":
        before = markup(_END + _ASSISTANT)
    else:
        return final
    if beside == "text":
        before += f" ({markup(f'{_CHANNEL}commentary{_MESSAGE}')} {rest_of_message})?"
    content_type = f"({markup(' json')} | {markup(' ')}? {markup(f'{_CONSTRAIN}json')})?"
    endings = []
    if beside != "nothing":
        endings.append(f"{markup(f'{_CHANNEL}final')} {content_type} {markup(_MESSAGE)} {final}")
    # Models call from either channel, and name the recipient before it or after it.
    channel = grammar.rule(f"{markup(_CHANNEL)} ({markup('commentary')} | {markup('analysis')})")
    rest_of_header = grammar.rule(f"{content_type} {markup(_MESSAGE)}")
    for function in functions if beside else ():
        recipient = grammar.rule(markup(f" {_TO}{_FUNCTIONS}{function.name}"))
        arguments = grammar.json(arguments_schema(function), function.strict, compact=True)
        endings.append(f"({channel} {recipient} | {recipient} {channel}) {rest_of_header} {arguments}")
    return f"{before} ({' | '.join(endings)})"


@dataclass(frozen=True, kw_only=True)
class HarmonyLayout(Layout):
    header: str = ""  # See `open_header`.
    final_is_last: bool = False  # A grammar lets no message follow the final one, so all the rest is content.

    def parser(self, reader: Reader, emit: Callable[[Delta], None]) -> MessageParser:
        return _HarmonyParser(self, reader, emit)


class _Header(NamedTuple):
    channel: str
    recipient: str


class _HarmonyParser(MessageParser):
    _layout: HarmonyLayout

    def read(self) -> Reading[None]:
        layout, reader = self._layout, self._reader
        reader.unread(layout.header)
        written: set[type[Delta]] = set()
        while (yield from reader.peek()):
            channel, recipient = yield from self._read_header()
            name = self._function_of(recipient)
            is_reasoning = channel.startswith("analysis")
            if name:
                yield from reader.space()
            if name and (yield from reader.sees("{")):
                self.is_reasoning = False
                yield from stream_call(reader, self.calls, name, _BREAKS)
                yield from self._read_body(ignore)
                continue
            if is_reasoning and self.is_reasoning:
                self.reasoning_ends = _BREAKS
            else:
                self.is_reasoning = False
            sink = self._writer(ReasoningDelta if is_reasoning else TextDelta, written)
            if layout.final_is_last and channel == "final":
                yield from reader.copy_until((), sink)
            else:
                yield from self._read_body(sink)

    def _read_header(self) -> Reading[_Header]:
        """Its fields come in any order. Text that is none of them begins the body, so that none is lost."""
        reader = self._reader
        fields: dict[str, str] = {}
        while True:
            space = yield from reader.space()
            if (key := (yield from reader.skip_any(_HEADER_KEYS))) == _MESSAGE:
                break
            value = (yield from reader.skip_any(self._names_with_marks())) if key == _TO else ""
            if key or fields:
                value += yield from reader.run(NAME_CHARACTERS, LONGEST_NAME)
            if key:
                fields[key] = value
            elif fields and not (yield from reader.peek()):  # The reply is cut off.
                break
            # A content type may lack its marker.
            elif not (value and (yield from self._sees_header(_MESSAGE, _CONSTRAIN))):
                reader.unread(space + value)
                break
        return _Header(fields.get(_CHANNEL, ""), fields.get(_TO, ""))

    def _sees_header(self, *markers: str) -> Reading[bool]:
        """Whether a channel, a recipient or one of `markers` comes next, or else the end of the reply."""
        for marker in (*markers, _CHANNEL, f" {_TO}"):
            if (yield from self._reader.sees_start(marker)):
                return True
        return False

    def _names_with_marks(self) -> list[str]:
        """The recipients that hold a space or a bracket, the longest first."""
        names = (name for name in self._layout.schemas if not NAME_CHARACTERS.fullmatch(name))
        return sorted((_FUNCTIONS + name for name in names), key=len, reverse=True)

    def _function_of(self, recipient: str) -> str:
        """Empty for any other recipient, such as a built-in tool that was not offered."""
        if self._layout.tools is None:
            return ""
        if recipient.startswith(_FUNCTIONS):
            return recipient.removeprefix(_FUNCTIONS)
        return recipient if recipient in self._layout.schemas else ""

    def _read_body(self, sink: Sink) -> Reading[None]:
        """A marker ends it only if a header or nothing follows, so a body may speak of markers."""
        reader = self._reader
        while marker := (yield from reader.copy_until(_BREAKS, sink)):
            yield from reader.skip(marker)
            if (yield from self._sees_header(_START)):
                return
            sink(marker)

    def _writer(self, kind: type[ReasoningDelta | TextDelta], written: set[type[Delta]]) -> Sink:
        """For the body of one message. As in vLLM, a line break parts it from the last of its kind."""
        gap = "\n" * (kind in written)

        def write(text: str) -> None:
            nonlocal gap
            if kind is ReasoningDelta or self._may_have_text:
                self._emit(kind(gap + text))
                written.add(kind)
                gap = ""

        return write
