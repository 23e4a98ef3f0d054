"""Lets a parser read text that is still arriving as if it were all there.

A parser is a generator that reads with `yield from`. A read yields until the text decides its result, so no result
depends on where the text was cut. That matters, as the cuts move with the drafter.
"""

import re
import sys
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._passed = 0  # Characters before `_text`.
        self._recorded: list[str] | None = None

    @property
    def position(self) -> int:
        return self._passed + self._at

    def add(self, text: str, last: bool) -> None:
        self._restart(self._text[self._at :] + text)
        self._ended = last

    def record(self) -> None:
        self._recorded = []

    def recorded(self) -> str:
        """All that was read since `record`. It ends the recording."""
        pieces, self._recorded = self._recorded or (), None
        return "".join(pieces)

    def unread(self, text: str) -> None:
        if self._text.endswith(text, 0, self._at):
            self._at -= len(text)
        else:
            self._restart(text + self._text[self._at :])
            self._passed -= len(text)

    def peek(self) -> Reading[str]:
        """The next character. Empty at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Reading[str]:
        character = yield from self.peek()
        self._pass(len(character))
        return character

    def sees(self, literal: str) -> Reading[bool]:
        """Whether it comes next."""
        while not self._ended and self._could_become(literal):
            yield
        return self._text.startswith(literal, self._at)

    def sees_start(self, literal: str) -> Reading[bool]:
        """Also true if the reply ends before all of it has come."""
        return (yield from self.sees(literal)) or self._could_become(literal)

    def skip(self, literal: str) -> Reading[bool]:
        """Passes it if it comes next."""
        if found := (yield from self.sees(literal)):
            self._pass(len(literal))
        return found

    def skip_any(self, literals: Iterable[str]) -> Reading[str]:
        """Passes the first of them that comes next, and returns it."""
        for literal in literals:
            if (yield from self.skip(literal)):
                return literal
        return ""

    def skip_markup(self, markup: str, may_be_cut: bool = False) -> Reading[bool]:
        """With any white space before each of its words. What it passes stays passed if the rest does not come."""
        for word in markup.split():
            yield from self.space()
            if not (yield from self.skip(word)):
                if not (may_be_cut and self._could_become(word)):
                    return False
                self._pass(len(self._text) - self._at)
        return True

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def run(self, characters: re.Pattern[str], most: int = sys.maxsize) -> Reading[str]:
        """`characters` has the form `[...]*`."""
        pieces: list[str] = []
        while True:
            match = characters.match(self._text, self._at, min(len(self._text), self._at + most))
            assert match is not None
            most -= len(match[0])
            self._pass(len(match[0]), pieces.append)
            if self._at < len(self._text) or self._ended or not most:
                return "".join(pieces)
            yield

    def copy_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Gives `sink` the text before the first marker, and returns that marker unread, or None at the end.

        Of markers that begin at one place, the longest counts.
        """
        whole, begun, longest = _patterns(markers)
        while True:
            undecided = None if self._ended else begun.search(self._text, max(self._at, len(self._text) - longest))
            decided = undecided.start() if undecided else len(self._text)
            if (match := whole.search(self._text, self._at)) and match.start() < decided:
                self._pass(match.start() - self._at, sink)
                return match[0]
            self._pass(decided - self._at, sink)
            if self._ended:
                return None
            yield

    def text_until(self, *markers: str) -> Reading[tuple[str, str | None]]:
        pieces: list[str] = []
        marker = yield from self.copy_until(markers, pieces.append)
        return "".join(pieces), marker

    def _restart(self, text: str) -> None:
        self._text, self._passed, self._at = text, self.position, 0

    def _pass(self, count: int, sink: Sink | None = None) -> None:
        if count:
            text = self._text[self._at : self._at + count]
            self._at += count
            if self._recorded is not None:
                self._recorded.append(text)
            if sink:
                sink(text)

    def _could_become(self, literal: str) -> bool:
        return len(self._text) - self._at < len(literal) and literal.startswith(self._text[self._at :])


def ignore(_text: str) -> None:
    """A sink."""


@cache
def any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For a marker, and for part of one at the end of the text; and the length of the longest."""
    beginnings = {re.escape(marker[:end]) for marker in markers for end in range(1, len(marker))}
    return any_of(markers), re.compile(rf"(?:{'|'.join(beginnings) or '(?!)'})\Z"), max(map(len, markers), default=0)
