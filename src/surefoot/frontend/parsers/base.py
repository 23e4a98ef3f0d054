"""The events that parsers give, and what every format of tool calls has."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from surefoot.frontend.parsers.history import CallIds
from surefoot.frontend.parsers.reader import Reader, Reading
from surefoot.frontend.parsers.reasoning import ReasoningParser

if TYPE_CHECKING:
    from surefoot.frontend.parsers.grammar import Grammar

# What stands in a format's markup for the function's name, for that of any function, and for a number.
NAME, ANY_NAME, NUMBER = "\0", "\1", "\2"
# A name outside JSON. Text after an opener is held back while it may be one.
NAME_CHARACTERS = re.compile(r'[^\s"<>\\\[\](){}\uff5c]*')
LONGEST_NAME = 300

_DIGITS = re.compile("[0-9]*")

Schema = Mapping[str, Any]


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


def text_and_reasoning(events: Sequence[object]) -> tuple[str, str]:
    return (
        "".join(each.text for each in events if isinstance(each, TextDelta)),
        "".join(each.text for each in events if isinstance(each, ReasoningDelta)),
    )


class Function(NamedTuple):
    """A tool that may be called."""

    name: str
    parameters: Schema  # Of its arguments. Empty if it has none.
    strict: bool


class Calls:
    """Where a parser puts the calls of one reply."""

    def __init__(
        self,
        schemas: Mapping[str, Schema],
        is_enforced: bool,
        new_id: Callable[[str, int], str],
        emit: Callable[[ToolCallDelta], None],
    ) -> None:
        self.schemas = schemas  # Of each offered function's arguments, by its name.
        self.is_enforced = is_enforced  # A grammar holds them, so no slip of the model's has to be allowed for.
        self.count = 0
        self.whole = 0  # How many, from the first on, have all their arguments.
        self._new_id = new_id
        self._emit = emit

    def begin(self, name: str) -> None:
        self._emit(ToolCallDelta("", self.count, self._new_id(name, self.count), name))
        self.count += 1

    def add_arguments(self, text: str) -> None:
        self._emit(ToolCallDelta(text, self.count - 1))

    def end(self) -> None:
        self.whole += self.whole == self.count - 1


@dataclass(frozen=True, kw_only=True)
class ToolParser(ABC):
    """A format of tool calls: `opener bracket head ARGUMENTS tail (separator head ARGUMENTS tail)* closer`.

    The markup is spelled as the family's template writes it, and a grammar holds a model to just that. Reading takes
    any white space.
    """

    name: str
    signature: str  # A pattern that a conversation with a call of `probe` has in the family's template.
    opener: str
    bracket: str = ""  # After the opener, in a format that lists its calls.
    head: str
    tail: str = ""
    separator: str | None = None  # If None, each call has an opener of its own.
    closer: str = ""
    lead: str = ""  # What the family writes before the first opener,
    joiner: str = ""  # and between a closer and the next opener.
    trail: str = ""  # What may end its turn.
    other_openers: tuple[str, ...] = ()  # They are read, and never forced.
    other_closer: str = ""
    # How a call begins if it lacks its opener. It then counts only if its function was offered.
    bare_opener: str = ""
    line_opener: str = ""  # The same, but so common in text that it counts only at the start of a line.
    one_call_a_turn: bool = False  # Its models were trained on no more, so no more are forced.
    ids: CallIds = CallIds.RANDOM
    reasoning: ReasoningParser | None = None  # If no reply of the family can be read without it.

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, *self.other_openers, self.bare_opener)))

    @property
    def markup(self) -> Iterable[str]:
        """All that the parser must see."""
        return (*self.openers, self.head, self.tail, self.separator or "", self.closer, self.other_closer)

    @property
    def example_call(self) -> str | None:
        """What the model is told to write, if its template does not list the tools. None is Hermes's format."""
        return None

    def beginnings(self, names: Iterable[str]) -> Iterable[str]:
        """What tells enforced calls from another reply."""
        return [self.opener] if self.opener else (self.bracket + self.head_of(name) for name in names)

    def head_of(self, name: str) -> str:
        return self.head.replace(NAME, name)

    def read(self, reader: Reader, calls: Calls) -> Reading[int]:
        """From one of its openers on. Returns the position from which what it has read is no call."""
        rest = reader.position
        is_bare = not (yield from reader.skip_any(filter(None, (self.opener, *self.other_openers))))
        if not (yield from self._read_call(reader, calls, is_bare, True)):
            if reader.position == rest:  # Or the same marker would be found for ever.
                yield from reader.skip(self.bare_opener)
            return rest
        while True:
            rest = reader.position
            yield from reader.space()
            for closer in filter(None, (self.closer.strip(), self.other_closer)):
                if (yield from reader.sees_start(closer)):
                    yield from reader.skip_markup(closer, may_be_cut=True)
                    return reader.position
            if self.separator is None or not (yield from reader.skip_markup(self.separator)):
                return rest
            if not (yield from self._read_call(reader, calls, is_bare, False)):
                return rest

    @abstractmethod
    def arguments_rule(self, grammar: "Grammar", function: Function) -> str:
        """An expression in Lark. It may raise `Inexpressible`."""

    @abstractmethod
    def _read_call(self, reader: Reader, calls: Calls, is_bare: bool, is_first: bool) -> Reading[bool]:
        """From its head to its tail. If it is no call, it stops before any marker that may begin one."""

    def _read_name(self, reader: Reader) -> Reading[str]:
        """Reads the head up to the end of the name. Empty if there is none."""
        if not (yield from reader.skip_markup(self.head.partition(NAME)[0])):
            return ""
        yield from reader.space()
        return (yield from reader.run(NAME_CHARACTERS, LONGEST_NAME))

    def _skip_rest_of_head(self, reader: Reader) -> Reading[bool]:
        for markup in self.head.partition(NAME)[2].split(NUMBER):
            yield from reader.run(_DIGITS)
            if not (yield from reader.skip_markup(markup)):
                return False
        return True
