"""Bounds the queue."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException

from surefoot.errors import RequestError


class Places:
    """A request holds a place for each of its choices until its last byte is sent. Only the event loop uses this."""

    def __init__(self, limit: int, on_refusal: Callable[[], None]) -> None:
        self._limit = limit
        self._on_refusal = on_refusal
        self._taken = 0

    def check_fits(self, choices: int) -> None:
        """A 429 would tell the client to retry a request that can never be taken."""
        if choices > self._limit:
            raise RequestError(
                f"The request has {choices:,} choices, and this server takes {self._limit:,} at once "
                "(see --max-num-queued-reqs). Split the request.",
                "n",
            )

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        if self._taken + count > self._limit:
            self._on_refusal()
            message = f"The queue is full: it takes {self._limit:,} choices (see --max-num-queued-reqs). Retry later."
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count
