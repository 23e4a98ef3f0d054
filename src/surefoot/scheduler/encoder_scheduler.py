"""Decides how far the encoders get in each step. Their work is counted in the prompt tokens that take as long."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from surefoot.multimodal.inputs import MultiModalFeature
from surefoot.ops.input_batch import NO_SLOT
from surefoot.runner.io import EncoderInput
from surefoot.scheduler.chunk_sizer import ChunkSizer
from surefoot.scheduler.encoder_cache import EncoderCacheManager, EncoderTraits
from surefoot.scheduler.kv_cache_manager import KVCacheManager
from surefoot.scheduler.plan import PartialPlan
from surefoot.scheduler.request import Request, RunningRequest


@dataclass
class _Job:
    """The feature that an encoder has begun, which is its owner's next."""

    owner: RunningRequest
    rows: range
    done: float = 0


class EncoderScheduler:
    """An encoder works on one feature at a time. A request that needs it first spends its turn on finishing that one.

    So a request waits for one feature at most of those that come after it, even if they get no turn themselves.
    """

    def __init__(
        self,
        traits: Mapping[str, EncoderTraits],
        kv_cache_manager: KVCacheManager,
        max_num_batched_tokens: int,
        chunk_sizer: ChunkSizer | None,
    ) -> None:
        self._traits = traits
        self._kv_cache_manager = kv_cache_manager
        self._step_tokens = max_num_batched_tokens
        self._chunk_sizer = chunk_sizer
        shares = kv_cache_manager.enable_prefix_caching
        self._caches = {modality: EncoderCacheManager(each.cache_rows, shares) for modality, each in traits.items()}
        self._jobs: dict[str, _Job] = {}  # By modality.

    def clear(self) -> None:
        self._jobs.clear()
        for cache in self._caches.values():
            cache.clear()

    def work_after(self, request: Request, position: int) -> float:
        """For a prompt that has a prefix hit up to there, as the encoder cache is now."""
        return sum(
            self._work_of(feature)
            for feature in _features_after(request, position)
            if self._caches[feature.modality].find(request, feature) is None
        )

    def admit(self, running: RunningRequest) -> None:
        if running.request.mm_features:
            running.unencoded = list(_features_after(running.request, running.computed))[::-1]
            running.encoder_work = self.work_after(running.request, running.computed)

    def remove(self, running: RunningRequest) -> None:
        if running.unencoded:
            self._jobs = {modality: job for modality, job in self._jobs.items() if job.owner is not running}

    def schedule(self, running: RunningRequest, end: int, step: PartialPlan) -> int:
        """Gives what time the step has to the features that begin before `end`. Returns how far a chunk may go."""
        request, start = running.request, running.next_position
        while running.unencoded:
            feature = running.unencoded[-1]
            if (first := max(start, feature.positions.start)) >= end:
                return first
            if (rows := self._caches[feature.modality].find(request, feature)) is not None:
                self._store(running, EncoderInput(feature.modality, rows), step)
            elif not self._advance(running, feature.modality, step):
                return first
        return running.prefill_len

    def _advance(self, running: RunningRequest, modality: str, step: PartialPlan) -> bool:
        """On this request's turn. Returns whether a feature was finished, which may be another request's."""
        if (most := self._most_work(running.request, step)) <= 0:
            return False
        cache, data = self._caches[modality], None
        if (job := self._jobs.get(modality)) is None:
            data, tokens = running.unencoded[-1].data, len(running.unencoded[-1].positions)
            job = self._jobs[modality] = _Job(running, cache.allocate(tokens))
        owner, feature = job.owner, job.owner.unencoded[-1]
        total = self._work_of(feature)
        work = min(most, total - job.done)
        job.done += work
        owner.encoder_work = max(0, owner.encoder_work - work)
        step.take_encoder_work(work)
        progress = min(job.done / total, 1.0) if work == most else 1.0
        given = EncoderInput(modality, job.rows, data, progress, work, owner.lora_slot)
        if progress < 1:
            step.add_encoder_input(owner, given)
            return False
        del self._jobs[modality]
        cache.cache(owner.request, feature, job.rows)
        self._store(owner, given, step)
        return True

    def _store(self, running: RunningRequest, given: EncoderInput, step: PartialPlan) -> None:
        """A request has blocks for its whole prompt, so the embeddings go to their slots at once."""
        positions = running.unencoded.pop().positions
        slots = self._kv_cache_manager.slots(running.request, positions)
        slots[: max(0, running.computed - positions.start)] = NO_SLOT
        step.add_encoder_input(running, given._replace(slots=slots))
        if not running.unencoded:
            running.encoder_work = 0

    def _most_work(self, request: Request, step: PartialPlan) -> float:
        if step.encoder_budget is None:
            by_time = self._chunk_sizer.most_encoder_work() if self._chunk_sizer else math.inf
            step.encoder_budget = min(self._step_tokens, by_time)
        budget = step.prefill_budget
        return min(step.encoder_budget, budget.most_encoder_work(request in step.passing) if budget else math.inf)

    def _work_of(self, feature: MultiModalFeature) -> float:
        return self._traits[feature.modality].work(len(feature.positions))


def _features_after(request: Request, position: int) -> Iterable[MultiModalFeature]:
    return (feature for feature in request.mm_features if feature.positions.stop > position)
