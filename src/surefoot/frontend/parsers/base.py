"""The events that parsers give, and what a format of tool calls must bring."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from surefoot.frontend.parsers.reader import Reader, Reading

if TYPE_CHECKING:
    from surefoot.tokenizer.tokenizer import Tokenizer


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class ToolCallDelta:
    """`text` is part of the arguments, in JSON. Only a call's first delta has the id and the name."""

    text: str
    index: int
    id: str | None = None
    name: str | None = None


Delta = ReasoningDelta | TextDelta | ToolCallDelta


class Function(NamedTuple):
    """A tool that may be called."""

    name: str
    parameters: Mapping[str, Any]  # The schema of its arguments. Empty if it has none.
    strict: bool


class Calls:
    """Where a parser puts the calls of one reply."""

    def __init__(self, schemas: Mapping[str, Mapping[str, Any]], emit: Callable[[ToolCallDelta], None]) -> None:
        self.schemas = schemas  # Of each tool's arguments, by its name.
        self.count = 0
        self._emit = emit

    def begin(self, name: str) -> None:
        self._emit(ToolCallDelta("", self.count, f"call_{uuid.uuid4().hex[:24]}", name))
        self.count += 1

    def add_arguments(self, text: str) -> None:
        self._emit(ToolCallDelta(text, self.count - 1))


class CallGrammars(Protocol):
    """Grammars, in llguidance's Lark, that hold a model to valid calls."""

    def calls_only(self) -> str: ...

    def calls_or_json(self, schema: Mapping[str, Any]) -> str: ...

    def calls_within_text(self) -> str: ...


@dataclass(frozen=True)
class ToolParser:
    openers: tuple[str, ...]
    # Reads from an opener on. Returns None after a call, or else the text that turned out to be no call.
    read: Callable[[Reader, Calls], Reading[str | None]]
    # Given the functions, and whether several calls may be made. Without it, calls under a grammar have Hermes's form.
    grammars: Callable[["Tokenizer", Sequence[Function], bool], CallGrammars] | None = None
