"""Bounds what the open requests may hold together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException


class Places:
    """Only the event loop uses it."""

    def __init__(self, limit: int, what: str, on_refusal: Callable[[], None]) -> None:
        self.limit = limit
        self.description = f"{limit:,} {what}"
        self._on_refusal = on_refusal
        self._taken = 0

    @contextmanager
    def holding(self, count: int) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes more. All come back at the end of the block."""
        held = 0

        def take(more: int) -> None:
            nonlocal held
            if self._taken + more > self.limit:
                self._on_refusal()
                message = f"The server is full: it takes {self.description}. Retry later."
                raise HTTPException(429, message, {"Retry-After": "1"})
            held += more
            self._taken += more

        try:
            take(count)
            yield take
        finally:
            self._taken -= held
