"""Orders each step's drafts, and tells the policy what came of them."""

import itertools
import time
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from surefoot.graphs.limits import Capacity
from surefoot.runner.io import LEFT_OUT, DraftOrder, Outcome
from surefoot.scheduler.request import ScheduledRequest
from surefoot.scheduler.stats import DraftingStats
from surefoot.spec_decode.drafter import DrafterTraits
from surefoot.spec_decode.policy import Backlog, DraftPolicy, Verification

# A draft model that lacks no more than this catches up at the cost of an ordinary pass.
_SMALL_LAG = 4


class Drafting:
    def __init__(self, capacity: Capacity, policy: DraftPolicy | None, traits: DrafterTraits) -> None:
        """With no policy the number of drafts is fixed, and the drafter keeps up with the target."""
        self._may_lag = policy is not None and traits.catch_up is not None
        self.starts_cold = policy is not None and traits.catch_up is not None and traits.catch_up.has_state
        self._capacity = capacity
        self._policy = policy
        self._traits = traits
        self._decode_len, self._catch_up_room, _ = traits.catch_up or (0, 0, False)
        self._dictated: Iterator[int] | None = None
        self._latest = 0
        self._steps_by_drafts = [0] * (1 + capacity.num_drafts)
        self._settled = DraftOrder(0, np.zeros(0, bool))  # It made the drafts of the step that settles next.
        self._routine_since: float | None = None  # When that step's work began, unless it had more than usual.

    def dictate(self, drafts: Sequence[int]) -> None:
        """Has the steps go round these numbers of drafts in place of the policy's, so that each path is sure to run."""
        self._dictated = itertools.cycle(drafts)

    def to_verify(self, room: int) -> int:
        """The most drafts that a request may have in the next step, if there is room for so many."""
        fixed = self._policy is None or (self._traits.splits_budget and self._latest > 0)
        return room if fixed else min(room, self._latest)

    def order(self, scheduled_reqs: Sequence[ScheduledRequest], room: int) -> DraftOrder:
        samples = np.array([scheduled.samples for scheduled in scheduled_reqs])
        order = (
            self._choose(self._policy, scheduled_reqs, samples, room)
            if self._policy
            else DraftOrder(room, samples & (room > 0))
        )
        if samples.any():
            self._latest = order.num_drafts
            self._steps_by_drafts[order.num_drafts] += 1
        return order

    def settle(
        self, order: DraftOrder, scheduled_reqs: Sequence[ScheduledRequest], outcomes: Sequence[Outcome]
    ) -> None:
        """Call as soon as a step's result has come. The time between two results is a drafter's work and a step's."""
        if self._policy is None:
            return
        now, began, made = time.perf_counter(), self._routine_since, self._settled
        verifications = [
            Verification(
                scheduled.tokens - 1 if self._traits.may_draft_fewer else outcome.drafted,
                outcome.drafted,
                outcome.accepted,
            )
            for scheduled, outcome in zip(scheduled_reqs, outcomes, strict=True)
            if outcome.tokens and not scheduled.prefill
        ]
        only_decodes = len(verifications) == len(scheduled_reqs)
        if verifications:
            drafting = min(int(made.drafting.sum()), len(verifications))
            seconds = now - began if began is not None and only_decodes else None
            self._policy.record(verifications, drafting, made.num_drafts if drafting else 0, seconds)
        small_catch_up = order.catch_up is None or order.catch_up.max() <= self._decode_len + _SMALL_LAG
        self._settled, self._routine_since = order, now if only_decodes and small_catch_up else None

    def stats(self) -> DraftingStats:
        adaptive = self._policy is not None
        return DraftingStats(adaptive, self._capacity.num_drafts, self._latest, list(self._steps_by_drafts))

    def _choose(
        self, policy: DraftPolicy, scheduled_reqs: Sequence[ScheduledRequest], samples: NDArray[np.bool_], room: int
    ) -> DraftOrder:
        backlogs = _backlogs(scheduled_reqs) if self._may_lag else {}
        behind = sorted(backlogs, key=backlogs.__getitem__)
        if self._dictated:
            drafts, caught_up = min(room, next(self._dictated)), len(behind)
        else:
            ready, tokens = int(samples.sum()) - len(behind), sum(scheduled.tokens for scheduled in scheduled_reqs)
            drafts, caught_up = policy.choose(tokens, ready, [backlogs[index] for index in behind], room)
        drafting = samples & (drafts > 0)
        if not self._may_lag:
            return DraftOrder(drafts, drafting)
        drafting[behind[caught_up:]] = False
        catch_up = self._catch_up(scheduled_reqs, drafting)
        if caught_up:
            policy.charge_catching_up(int(catch_up[behind[:caught_up]].sum()))
        return DraftOrder(drafts, drafting, catch_up)

    def _catch_up(self, scheduled_reqs: Sequence[ScheduledRequest], drafting: NDArray[np.bool_]) -> NDArray[np.int32]:
        """Also notes how far each request is left behind, and clears `drafting` for those that still are."""
        lengths = []
        spare = self._catch_up_room - self._decode_len * len(scheduled_reqs)
        for index, (scheduled, wanted) in enumerate(zip(scheduled_reqs, drafting.tolist(), strict=True)):
            running = scheduled.running
            added = (
                scheduled.tokens + scheduled.samples if scheduled.prefill else min(scheduled.tokens, self._decode_len)
            )
            # An upper bound, which must not outgrow the request.
            lacking = min(running.drafter_lag + added, running.computed + running.tokens_in_flight + 1)
            length = min(max(lacking, self._decode_len), self._decode_len + spare) if wanted else 0
            spare -= max(0, length - self._decode_len)
            lengths.append(length or (0 if running.drafter_lag == 0 and not scheduled.prefill else LEFT_OUT))
            running.drafter_lag = max(0, lacking - length)
            if wanted and running.drafter_lag:
                drafting[index] = False
        return np.array(lengths, np.int32)


def _backlogs(scheduled_reqs: Sequence[ScheduledRequest]) -> dict[int, Backlog]:
    """By the request's index in the step."""
    backlogs = {}
    for index, scheduled in enumerate(scheduled_reqs):
        running, request = scheduled.running, scheduled.running.request
        if scheduled.samples and (lag := running.drafter_lag + scheduled.prefill * scheduled.tokens) > _SMALL_LAG:
            backlogs[index] = Backlog(lag, request.max_len - len(request.token_ids) - running.samples_in_flight)
    return backlogs
