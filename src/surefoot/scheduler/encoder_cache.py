"""Decides how far an encoder gets in each step, and keeps the embeddings of its latest features for other requests.

A prefix hit ends at a block's edge, so a second question about the same media usually lacks the end of its last
feature. Without this cache, all of that feature would be encoded again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from surefoot.multimodal.inputs import MultiModalFeature
from surefoot.runner.io import EncoderInput
from surefoot.scheduler.request import RunningRequest

CACHED_TOKENS = 4096  # Or those of the largest feature, if that has more.


class EncoderTraits(NamedTuple):
    cache_rows: int
    # From a feature's number of tokens to the number of prompt tokens that take about as long as encoding it.
    work: Callable[[int], float]


@dataclass
class _Job:
    running: RunningRequest
    rows: range
    done: float = 0


class EncoderCacheManager:
    """Of one modality. Its rows are a ring, and its encoder works on one feature at a time."""

    def __init__(self, traits: EncoderTraits, shares: bool) -> None:
        self.work = traits.work
        self._size = traits.cache_rows
        self._shares = shares
        self.clear()

    def clear(self) -> None:
        self._cached: dict[object, range] = {}
        self._next_row = 0
        self._job: _Job | None = None

    def abandon(self, running: RunningRequest) -> None:
        if self._job and self._job.running is running:
            self._job = None

    def advance(self, running: RunningRequest, feature: MultiModalFeature, most_work: float) -> EncoderInput | None:
        """What to do for the request's next feature in this step. None if it must wait."""
        request, job, tokens = running.request, self._job, len(feature.positions)
        key = feature.hash, request.cache_salt, request.lora and request.lora.digest
        if (rows := self._cached.get(key)) is not None:
            return EncoderInput(feature.modality, rows)
        if most_work <= 0 or (job and job.running is not running):
            return None
        data = None if job else feature.data
        job = self._job = job or _Job(running, self._take_rows(tokens))
        total = self.work(tokens)
        work = min(most_work, total - job.done)
        job.done += work
        progress = job.done / total if work == most_work else 1.0
        if progress >= 1:
            self._job = None
            if self._shares:
                self._cached[key] = job.rows
        return EncoderInput(feature.modality, job.rows, data, min(progress, 1.0), work, running.lora_slot)

    def _take_rows(self, count: int) -> range:
        first = self._next_row if self._shares and self._next_row + count <= self._size else 0
        self._next_row = stop = first + count
        self._cached = {key: rows for key, rows in self._cached.items() if rows.stop <= first or rows.start >= stop}
        return range(first, stop)
