"""Lets a parser read text that is still arriving as if it were all there.

A parser is a generator that reads with `yield from`. A read yields until the text decides its result, so no result
depends on where the text was cut. That matters, as the cuts move with the drafter.
"""

import re
from collections.abc import Callable, Generator, Sequence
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

    def add(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def sees(self, literal: str) -> Reading[bool]:
        """Whether it comes next."""
        while not self._ended and self._could_become(literal, self._at):
            yield
        return self._text.startswith(literal, self._at)

    def skip(self, literal: str) -> Reading[bool]:
        """Passes it if it comes next."""
        if found := (yield from self.sees(literal)):
            self._at += len(literal)
        return found

    def skip_closer(self, literal: str) -> Reading[None]:
        """Also passes its beginning, if the reply ends within it."""
        if not (yield from self.skip(literal)) and self._could_become(literal, self._at):
            self._at = len(self._text)

    def space(self) -> Reading[str]:
        pieces: list[str] = []
        while True:
            match = _SPACE.match(self._text, self._at)
            assert match is not None
            self._pass_to(match.end(), pieces.append)
            if self._at < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def character(self) -> Reading[str]:
        """Empty at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        character = self._text[self._at : self._at + 1]
        self._at += len(character)
        return character

    def pour_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Gives `sink` the text before the first marker, and returns that marker unread, or None at the end.

        No marker may lie inside another, except at its end.
        """
        while not (match := _any_of(markers).search(self._text, self._at)):
            self._pass_to(len(self._text) if self._ended else self._undecided_from(markers), sink)
            if self._ended:
                return None
            yield
        self._pass_to(match.start(), sink)
        return match[0]

    def text_until(self, *markers: str) -> Reading[tuple[str, str | None]]:
        pieces: list[str] = []
        marker = yield from self.pour_until(markers, pieces.append)
        return "".join(pieces), marker

    def _pass_to(self, end: int, sink: Sink) -> None:
        if end > self._at:
            sink(self._text[self._at : end])
            self._at = end

    def _undecided_from(self, markers: Sequence[str]) -> int:
        earliest = max(self._at, len(self._text) - max(map(len, markers), default=0))
        for start in range(earliest, len(self._text)):
            if any(self._could_become(marker, start) for marker in markers):
                return start
        return len(self._text)

    def _could_become(self, literal: str, start: int) -> bool:
        return len(self._text) - start < len(literal) and literal.startswith(self._text[start:])


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
