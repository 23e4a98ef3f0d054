"""Bounds what the open requests may hold together."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from fastapi import HTTPException


class Places:
    """Only the event loop uses it. Each API key can have its even share, whatever the others have taken."""

    def __init__(self, limit: int, what: str, num_keys: int, on_refusal: Callable[[], None]) -> None:
        self.limit = limit
        self.description = f"{limit:,} {what}"
        self._share = limit // num_keys if num_keys > 1 else 0
        self._on_refusal = on_refusal
        self._taken = 0
        self._taken_by_key: Counter[int | None] = Counter()
        self._shared: dict[object, ExitStack] = {}
        self._sharers: Counter[object] = Counter()

    @contextmanager
    def holding(self, key: int | None, count: int) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes more. All come back at the end of the block."""
        held = 0

        def take(more: int) -> None:
            nonlocal held
            if more and self._taken + more > self.limit and self._taken_by_key[key] + more > self._share:
                self._on_refusal()
                raise server_full(self.description)
            held += more
            self._taken += more
            self._taken_by_key[key] += more

        try:
            take(count)
            yield take
        finally:
            self._taken -= held
            self._taken_by_key[key] -= held

    @contextmanager
    def sharing(self, key: int | None, thing: object, count: int) -> Iterator[None]:
        """As `holding`, but a thing counts once, however many requests hold it."""
        if thing not in self._shared:
            (held := ExitStack()).enter_context(self.holding(key, count))
            self._shared[thing] = held
        self._sharers[thing] += 1
        try:
            yield
        finally:
            self._sharers[thing] -= 1
            if not self._sharers[thing]:
                del self._sharers[thing]
                self._shared.pop(thing).close()


class Limits(NamedTuple):
    choices: Places
    body_bytes: Places
    prompt_tokens: Places
    audio_bytes: Places
    grammar_bytes: Places


def server_full(what_it_takes: str) -> HTTPException:
    return HTTPException(429, f"The server is full: it takes {what_it_takes}. Retry later.", {"Retry-After": "1"})
