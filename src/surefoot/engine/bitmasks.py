"""What the host writes into a step for its constrained requests: forced tokens as drafts, and masks."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from itertools import zip_longest
from typing import TypeVar

import numpy as np

from surefoot.backends.request_table import RowDrafts, RowMasks
from surefoot.engine.driver import Executor
from surefoot.ops.input_batch import NO_TOKEN
from surefoot.ops.lookup import CERTAIN
from surefoot.runner.io import Phase, RowWrites, SchedulerOutput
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
# The device waits for help with drafts. So it is begun for only this long, and not if few of the step's requests gain.
DRAFT_HELP_SECONDS = 0.003
DRAFT_PATIENCE_SECONDS = 0.02
_LEAST_HELPED_SHARE = 1 / 8

Constrained = Sequence[tuple[ScheduledRequest, Grammar]]
Result = TypeVar("Result")


class StepGrammars:
    """Make it just before the step is queued, and give the runner its `hooks`."""

    def __init__(
        self,
        runner: Executor,
        scheduler_output: SchedulerOutput,
        scheduled_reqs: Sequence[ScheduledRequest],
        counters: Counters,
    ) -> None:
        # They sample with whatever mask was there, so their results must be dropped.
        self.abandoned: list[Request] = []
        self._runner = runner
        self._counters = counters
        self._lookup = scheduler_output.batch.lookup
        self._fewest_helped = _LEAST_HELPED_SHARE * len(scheduled_reqs)
        self._constrained = _constrained(scheduled_reqs)
        unsettled = [each for each, _ in self._constrained if not each.prefill and each.running.tokens_in_flight > 1]
        self._pending = self._download(unsettled)
        self._tails: dict[int, Tail] | None = {}  # None if the step ahead has failed.
        self._proposed: dict[int, list[int]] = {}  # By the drafters, for each row.
        verifying = [pair for pair in self._constrained if not pair[0].prefill and pair[0].tokens > 1]
        self._forcing = self._if_enough([pair for pair in verifying if runner.looks_up and pair[1].wants_forced_drafts])
        order = scheduler_output.drafts
        wanted = zip(scheduled_reqs, order.drafting.tolist(), strict=True) if order else ()
        self._drafting = _constrained([scheduled for scheduled, drafts in wanted if drafts])
        self._guided = self._if_enough([(each, grammar) for each, grammar in self._drafting if grammar.is_strict])

    @property
    def waits_for_drafter(self) -> bool:
        """Whether the step will have run by the time that it has been queued."""
        return bool(self._guided)

    def hooks(self) -> dict[Phase, Callable[[], RowWrites]]:
        hooks = {Phase.SAMPLING: self._masks}
        if self._forcing:
            hooks[Phase.FORWARD] = self._forced_drafts
        if self._drafting:
            hooks[Phase.DRAFTING] = self._before_drafter
        if self._guided:
            hooks[Phase.DRAFT_SAMPLING] = self._draft_masks
        self._counters.grammar_waits += bool(self._forcing or self._guided)
        return hooks

    def _forced_drafts(self) -> RowWrites:
        """What is forced depends on the newest token, so this waits for the step ahead."""
        tails, deadline = self._tails_before() or {}, time.monotonic() + DRAFT_HELP_SECONDS
        found = _in_time(
            {
                scheduled.running.row: grammar.better_drafts(
                    _settled(scheduled), tail.tokens, tail.drafts.token_ids, scheduled.tokens - 1, deadline
                )
                for scheduled, grammar in self._forcing
                if (tail := tails.get(scheduled.running.row)) and NO_TOKEN not in tail.tokens
            }
        )
        writes = []
        for row, token_ids in found.items():
            tokens, drafts = tails[row]
            if token_ids != drafts.token_ids:
                pairs = zip_longest(token_ids, drafts.token_ids[: len(token_ids)])
                self._counters.forced_drafts += sum(new != old for new, old in pairs)
                writes.append(drafts._replace(token_ids=token_ids))
                tails[row] = Tail(tokens, writes[-1])
        return RowWrites(drafts=writes)

    def _masks(self) -> RowWrites:
        """They are made while the forward pass runs."""
        forward = self._runner.backend.download([])
        jobs = self._begin_masks()
        while (outstanding := wait(jobs, _POLL_SECONDS).not_done) and not forward.finished():
            pass
        late = wait(outstanding, GRACE_SECONDS).not_done
        missing = wait(late, PATIENCE_SECONDS - GRACE_SECONDS).not_done
        self._counters.late_masks += len(late)
        writes = []
        for job, (scheduled, grammar) in jobs.items():
            if job in missing:
                job.cancel()
                self.abandoned.append(scheduled.running.request)
            else:
                writes.append(RowMasks(scheduled.running.row, masks := self._result(job)))
                self._counters.grammar_masks += len(masks)
                if scheduled.prefill:
                    grammar.note_masks(masks, None)
                else:
                    grammar.note_masks(masks[: scheduled.tokens - 1], self._proposed.get(scheduled.running.row, ()))
            grammar.note_arrival(late=job in late)
        return RowWrites(writes)

    def _begin_masks(self) -> dict[Future[list[Mask]], tuple[ScheduledRequest, Grammar]]:
        if (tails := self._tails_before()) is None:
            return {}  # The step ahead has failed, as its own result will show, and this one goes with it.
        jobs = {}
        for scheduled, grammar in self._constrained:
            tail = tails.get(scheduled.running.row)
            tokens, drafts = (tail.tokens, tail.drafts.token_ids[: scheduled.tokens - 1]) if tail else ([], [])
            if NO_TOKEN not in tokens:
                jobs[grammar.masks(_settled(scheduled), tokens, drafts)] = scheduled, grammar
        return jobs

    def _result(self, job: Future[list[Mask]]) -> list[Mask]:
        if (error := job.exception()) is None:
            return job.result()
        _log.error("A grammar failed.", exc_info=error)
        return [np.zeros(-(-self._runner.capacity.vocab_size // 32), np.int32)]

    def _before_drafter(self) -> RowWrites:
        """Takes the target's masks away, and spares the drafter the requests whose next tokens are forced."""
        masks = [RowMasks(scheduled.running.row, [], then_any=True) for scheduled, _ in self._drafting]
        self._guided = [(scheduled, grammar) for scheduled, grammar in self._guided if not grammar.is_slow]
        waiting = self._tails_now(self._guided if self._lookup.most_drafts else [])
        most, deadline = self._lookup.most_drafts, time.monotonic() + DRAFT_HELP_SECONDS
        found = _in_time(
            {
                row: grammar.better_drafts(settled, tail.tokens, [], most, deadline)
                for row, (settled, grammar, tail) in waiting.items()
            }
        )
        spared = [
            RowDrafts(row, length := waiting[row][2].drafts.num_tokens, token_ids, True, draft_max_len=length)
            for row, token_ids in found.items()
            if token_ids and len(token_ids) * CERTAIN >= self._lookup.spare_at
        ]
        self._counters.forced_drafts += sum(len(each.token_ids) for each in spared)
        return RowWrites(masks, spared)

    def _draft_masks(self) -> RowWrites:
        """For the pass that has been queued. The masks of those before it are kept, and serve the target too."""
        waiting = self._tails_now(self._guided)
        self._guided = [pair for pair in self._guided if pair[0].running.row in waiting]
        made = {row: [] if tail.drafts.looked_up else tail.drafts.token_ids for row, (*_, tail) in waiting.items()}
        found = _in_time(
            {
                row: grammar.draft_masks(settled, tail.tokens, made[row])
                for row, (settled, grammar, tail) in waiting.items()
            }
        )
        self._guided = [pair for pair in self._guided if pair[0].running.row in found]
        writes = [RowMasks(row, masks[len(made[row]) :], len(made[row]), True) for row, masks in found.items()]
        self._counters.draft_masks += sum(len(each.masks) for each in writes)
        return RowWrites(writes)

    def _if_enough(self, helped: Constrained) -> Constrained:
        return helped if len(helped) >= self._fewest_helped else []

    def _download(self, scheduled_reqs: Sequence[ScheduledRequest]) -> PendingTails | None:
        most = 1 + self._runner.capacity.num_drafts
        spans = [
            TailSpan(each.running.row, len(_settled(each)), each.running.tokens_in_flight + most)
            for each in scheduled_reqs
        ]
        return PendingTails(self._runner.backend, self._runner.requests, spans) if spans else None

    def _tails_before(self) -> dict[int, Tail] | None:
        """As the step ahead and its drafter leave them."""
        if self._pending:
            self._tails, self._pending = _arrived(self._pending), None
            self._proposed = {row: tail.drafts.token_ids for row, tail in (self._tails or {}).items()}
        return self._tails

    def _tails_now(self, constrained: Constrained) -> dict[int, tuple[list[int], Grammar, Tail]]:
        """By row, once all that is queued has run. Only those that the model drafter may draft for."""
        pending = self._download([scheduled for scheduled, _ in constrained])
        tails = (pending and _arrived(pending)) or {}
        return {
            scheduled.running.row: (_settled(scheduled), grammar, tail)
            for scheduled, grammar in constrained
            if (tail := tails.get(scheduled.running.row))
            and NO_TOKEN not in tail.tokens
            and tail.drafts.draft_max_len > tail.drafts.num_tokens
        }


def has_grammars(scheduled_reqs: Sequence[ScheduledRequest]) -> bool:
    return any(scheduled.running.request.grammar and scheduled.samples for scheduled in scheduled_reqs)


def _constrained(scheduled_reqs: Sequence[ScheduledRequest]) -> Constrained:
    return [(each, grammar) for each in scheduled_reqs if (grammar := each.running.request.grammar) and each.samples]


def _settled(scheduled: ScheduledRequest) -> list[int]:
    return scheduled.running.request.token_ids


def _arrived(pending: PendingTails) -> dict[int, Tail] | None:
    try:
        return pending.wait()
    except Exception:
        return None  # A step has failed, as its own result will show.


def _in_time(jobs: Mapping[int, Future[Result]]) -> dict[int, Result]:
    """A draft needs no help to be verified, so what is late or has failed is left out."""
    done, late = wait(jobs.values(), DRAFT_PATIENCE_SECONDS)
    for job in late:
        job.cancel()
    return {row: job.result() for row, job in jobs.items() if job in done and job.exception() is None}
