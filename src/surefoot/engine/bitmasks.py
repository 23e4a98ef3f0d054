"""Writes the masks of a step's constrained requests, between its forward pass and its sampling."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, wait

import numpy as np

from surefoot.engine.driver import Executor
from surefoot.ops.input_batch import NO_TOKEN
from surefoot.runner.model_runner import PendingTails, Tail, TailSpan
from surefoot.scheduler.request import Request, ScheduledRequest
from surefoot.scheduler.stats import Counters
from surefoot.structured_output.grammar import Grammar
from surefoot.structured_output.matcher import Mask

_log = logging.getLogger(__name__)

# From the end of the forward pass: after the first a mask is late, and after the second the step goes on without it.
GRACE_SECONDS = 0.003
PATIENCE_SECONDS = 0.05
_POLL_SECONDS = 0.001


class StepMasks:
    """Make it just before the step is queued."""

    def __init__(
        self, runner: Executor, constrained: Sequence[tuple[ScheduledRequest, Grammar]], counters: Counters
    ) -> None:
        # They sample with whatever mask was there, so their results must be dropped.
        self.abandoned: list[Request] = []
        self._runner = runner
        self._constrained = constrained
        self._counters = counters
        self._spans = [
            TailSpan(
                scheduled.running.row, len(scheduled.running.request.token_ids), scheduled.running.tokens_in_flight
            )
            for scheduled, _ in constrained
            if not scheduled.prefill and scheduled.running.tokens_in_flight > 1
        ]
        self._tails = PendingTails(runner.backend, runner.requests, self._spans) if self._spans else None

    @classmethod
    def of(cls, runner: Executor, scheduled_reqs: Sequence[ScheduledRequest], counters: Counters) -> "StepMasks | None":
        constrained = [
            (scheduled, grammar)
            for scheduled in scheduled_reqs
            if (grammar := scheduled.running.request.grammar) and scheduled.samples
        ]
        return cls(runner, constrained, counters) if constrained else None

    def write(self) -> None:
        """Call once the forward pass is queued. The masks are made while it runs."""
        forward = self._runner.backend.download([])
        jobs = self._begin()
        while (outstanding := wait(jobs, _POLL_SECONDS).not_done) and not forward.finished():
            pass
        late = wait(outstanding, GRACE_SECONDS).not_done
        missing = wait(late, PATIENCE_SECONDS - GRACE_SECONDS).not_done
        self._counters.late_masks += len(late)
        for job, (scheduled, grammar) in jobs.items():
            grammar.note_arrival(late=job in late)
            if job in missing:
                job.cancel()
                self.abandoned.append(scheduled.running.request)
            else:
                self._runner.write_masks(scheduled.running.row, masks := self._result(job))
                self._counters.grammar_masks += len(masks)

    def _begin(self) -> dict[Future[list[Mask]], tuple[ScheduledRequest, Grammar]]:
        try:
            arrived = self._tails.wait() if self._tails else []
        except Exception:
            return {}  # The step ahead has failed, as its own result will show, and this one goes with it.
        tails = {span.row: tail for span, tail in zip(self._spans, arrived, strict=True)}
        jobs = {}
        for scheduled, grammar in self._constrained:
            tokens, drafts = tails.get(scheduled.running.row, Tail([], []))
            if NO_TOKEN not in tokens:
                jobs[grammar.masks(scheduled.running.request.token_ids, tokens, drafts[: scheduled.tokens - 1])] = (
                    scheduled,
                    grammar,
                )
        return jobs

    def _result(self, job: Future[list[Mask]]) -> list[Mask]:
        if (error := job.exception()) is None:
            return job.result()
        _log.error("A grammar failed.", exc_info=error)
        return [np.zeros(-(-self._runner.capacity.vocab_size // 32), np.int32)]
