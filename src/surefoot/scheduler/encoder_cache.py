"""Keeps the embeddings of an encoder's latest features for other requests.

A prefix hit ends at a block's edge, so a second question about the same media usually lacks the end of its last
feature. Without this cache, all of that feature would be encoded again.
"""

from collections.abc import Callable
from typing import NamedTuple

from surefoot.multimodal.inputs import MultiModalFeature
from surefoot.scheduler.request import Request

CACHED_TOKENS = 4096  # Or those of the largest feature, if that has more.


class EncoderTraits(NamedTuple):
    cache_rows: int
    # From a feature's number of tokens to the number of prompt tokens that take about as long as encoding it.
    work: Callable[[int], float]


class EncoderCacheManager:
    """Of one modality. Its rows are a ring. Unless it `shares`, it keeps nothing and always gives the first rows."""

    def __init__(self, size: int, shares: bool) -> None:
        self._size = size
        self._shares = shares
        self.clear()

    def clear(self) -> None:
        self._cached: dict[object, range] = {}
        self._next_row = 0

    def find(self, request: Request, feature: MultiModalFeature) -> range | None:
        return self._cached.get(_key(request, feature))

    def allocate(self, count: int) -> range:
        """Evicts what those rows held."""
        first = self._next_row if self._shares and self._next_row + count <= self._size else 0
        self._next_row = stop = first + count
        self._cached = {key: rows for key, rows in self._cached.items() if rows.stop <= first or rows.start >= stop}
        return range(first, stop)

    def cache(self, request: Request, feature: MultiModalFeature, rows: range) -> None:
        if self._shares:
            self._cached[_key(request, feature)] = rows


def _key(request: Request, feature: MultiModalFeature) -> object:
    return feature.hash, request.cache_salt, request.lora and request.lora.digest
