"""Finds stop strings in text that arrives piece by piece."""

from bisect import bisect_right
from collections.abc import Sequence

from surefoot.errors import RequestError


class StopStrings:
    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        if not all(stops):
            raise RequestError("A stop string is empty, so it would match at once. Remove it.", "stop")
        self._stops = sorted(stops)  # A stop comes before those that begin with it, and they lie side by side.
        self._include_stop = include_stop
        self._tail = ""  # the longest end of the text so far that could still grow into a stop

    def push(self, text: str, armed: bool = True) -> tuple[str, str | None]:
        """Return the text that is safe to release, and the stop that matched, if one did.

        A match must end within `text`; one that ended while not `armed` stays passed over. The match that starts first
        wins, and then the shortest. A stop that is included needs nothing held back, since no text is ever taken away.
        """
        if not self._stops:
            return text, None
        window = self._tail + text
        released = len(self._tail) if self._include_stop else 0
        if armed and (match := self._first_match(window)):
            start, stop = match
            self._tail = ""
            return window[released : start + len(stop) if self._include_stop else start], stop
        tail_start = self._tail_start(window)
        self._tail = window[tail_start:]
        return text if self._include_stop else window[:tail_start], None

    def flush(self) -> str:
        """Return the text held back, once the reply has ended for another reason."""
        held, self._tail = self._tail, ""
        return "" if self._include_stop else held

    def _first_match(self, window: str) -> tuple[int, str] | None:
        starts = ((window.find(stop, max(len(self._tail) - len(stop) + 1, 0)), stop) for stop in self._stops)
        return min(((start, stop) for start, stop in starts if start >= 0), key=lambda match: match[0], default=None)

    def _tail_start(self, window: str) -> int:
        stops = self._stops
        for start in range(len(window)):
            end = window[start:]
            if (place := bisect_right(stops, end)) < len(stops) and stops[place].startswith(end):
                return start
        return len(window)
