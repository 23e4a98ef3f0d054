"""Orders each step's drafts, from a lookup and from a model drafter, and tells their policies what came of them."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from surefoot.config.speculative import LookupSettings
from surefoot.graphs.limits import Capacity
from surefoot.ops.lookup import CERTAIN, NO_LOOKUP, LookupOrder
from surefoot.runner.io import DraftOrder, Outcome, SchedulerOutput
from surefoot.scheduler.catch_up import SMALL_LAG, CatchUpPlanner
from surefoot.scheduler.request import RunningRequest, ScheduledRequest
from surefoot.scheduler.stats import DrafterStats, DraftingStats
from surefoot.spec_decode.acceptance import Acceptance, AcceptanceStats, Idle
from surefoot.spec_decode.drafter import DrafterTraits
from surefoot.spec_decode.lookup import LookupPolicy
from surefoot.spec_decode.policy import DraftPolicy, Verification

_log = logging.getLogger(__name__)

# Rows are planned for drafts that a lookup may never find. They leave this share of a step to prompts.
_LOOKUP_SHARE = 4
# A lookup spares the model drafter once it expects this share of that one's drafts to be accepted.
_SPARING_SHARE = 0.6
# The log tells that a model drafter went out of use, or came back, once that has lasted. Its lines are this far apart.
LASTING_STEPS = 32
SECONDS_BETWEEN_CHANGES = 60


@dataclass(frozen=True)
class LookupDrafts:
    method: str
    settings: LookupSettings
    policy: LookupPolicy | None  # With none it always makes the most that it can.


@dataclass(frozen=True)
class ModelDrafts:
    method: str
    model: str
    traits: DrafterTraits
    policy: DraftPolicy | None  # With none the number of drafts is fixed, and the drafter keeps up with the target.


def room_in_graphs(capacity: Capacity, choices: Sequence[int], has_graph: Callable[[int, int], bool]) -> list[int]:
    """By the number of requests, the most drafts that leave a step in a graph. Any, if it is eager without them too."""

    def room(requests: int) -> int:
        held = itertools.takewhile(lambda drafts: has_graph(requests, 1 + drafts), choices)
        return max(held, default=capacity.num_drafts)

    return [room(max(1, requests)) for requests in range(1 + capacity.max_num_seqs)]


class Drafting:
    def __init__(
        self,
        capacity: Capacity,
        lookup: LookupDrafts | None,
        model: ModelDrafts | None,
        not_loaded: DrafterStats | None = None,
        graph_room: Sequence[int] | None = None,
    ) -> None:
        """`not_loaded` is a model drafter that the start has left out. Adaptive drafts keep to `graph_room`."""
        lags = model.traits.catch_up if model and model.policy else None
        self.starts_cold = lags is not None and lags.has_state
        self.lookup = lookup
        self.model = model
        self._graph_room = graph_room
        self._use_log = UseLog(model.policy.idle is None) if model and model.policy else None
        self._not_loaded = not_loaded
        self._capacity = capacity
        self._catch_up = CatchUpPlanner(lags, capacity.block_size) if lags else None
        self._lookup_acceptance = Acceptance(capacity.num_drafts, None)
        self._model_acceptance = Acceptance(capacity.num_drafts, model.model if model else None)
        self._dictated: Iterator[tuple[int, int]] | None = None
        self._latest = 0  # The model drafter's.
        self._latest_lookup = NO_LOOKUP
        self._lookup_idle: Idle | None = None
        self._steps_by_drafts = [0] * (1 + capacity.num_drafts)
        self._made = 0  # The model drafter's order for the step that settles next.
        self._routine_since: float | None = None  # When that step's work began, unless it had more than usual.

    def dictate(self, drafts: Sequence[int], lookups: Sequence[int] = (0,)) -> None:
        """Has the steps go round these numbers of drafts in place of the policies', so that each path is sure to run.

        `lookups` are those beside a model drafter's.
        """
        pairs = (drafts, lookups) if self.model else ((0,), drafts)
        self._dictated = zip(itertools.cycle(pairs[0]), itertools.cycle(pairs[1]))
        self._graph_room = None

    def admit(self, running: RunningRequest) -> None:
        if self._catch_up:
            self._catch_up.admit(running)

    def finish(self, running: RunningRequest) -> None:
        if self._catch_up:
            self._catch_up.finish(running)

    def room(self, requests: int) -> int:
        """In a crowd everyone verifies fewer drafts, rather than some sitting the step out."""
        most = self._graph_room[requests] if self._graph_room else self._capacity.num_drafts
        return max(0, min(most, self._capacity.max_num_batched_tokens // (requests or 1) - 1))

    def to_verify(self, room: int) -> int:
        """The most drafts that a request may have in the next step, if there is room for so many."""
        if self.model and self.model.policy is None:
            return room
        return min(room, max(self._most_for_one(self._latest), self._latest_lookup.most_drafts))

    def order(
        self, scheduled_reqs: Sequence[ScheduledRequest], room: int, most_catch_up: int | None = None
    ) -> tuple[DraftOrder | None, LookupOrder]:
        dictated = next(self._dictated) if self._dictated else (None, None)
        order = self._order_model(self.model, scheduled_reqs, room, dictated[0], most_catch_up) if self.model else None
        if (requests := sum(scheduled.samples for scheduled in scheduled_reqs)) == 0:
            return order, NO_LOOKUP
        lookup = self._order_lookup(self.lookup, requests, room, dictated[1]) if self.lookup else NO_LOOKUP
        if order:
            self._latest = order.num_drafts
            spare_at = int(_SPARING_SHARE * CERTAIN * order.num_drafts)
            lookup = lookup._replace(model_drafts=self._most_for_one(order.num_drafts), spare_at=spare_at)
        self._latest_lookup = lookup
        self._steps_by_drafts[order.num_drafts if order else lookup.most_drafts] += 1
        return order, lookup

    def settle(
        self, scheduler_output: SchedulerOutput, scheduled_reqs: Sequence[ScheduledRequest], outcomes: Sequence[Outcome]
    ) -> None:
        """Call as soon as a step's result has come. The time between two results is a drafter's work and a step's."""
        now, began, made, order = time.perf_counter(), self._routine_since, self._made, scheduler_output.drafts
        pairs = zip(scheduled_reqs, outcomes, strict=True)
        decodes = [outcome for scheduled, outcome in pairs if outcome.tokens and not scheduled.prefill]
        routine = len(decodes) == len(scheduled_reqs) and not scheduler_output.encoder_inputs
        if decodes:
            self._record(decodes, made, now - began if began is not None and routine else None)
        if self._catch_up and order and order.catch_up is not None:
            self._catch_up.settle(order.catch_up, scheduled_reqs, outcomes)
            routine &= bool((order.catch_up - scheduler_output.batch.planned_lens).max() <= 1 + SMALL_LAG)
        self._made, self._routine_since = order.num_drafts if order else 0, now if routine else None

    def count(self, drafted: int, accepted: int, looked_up: bool, constrained: bool) -> None:
        """A verification, as far as its reply kept it."""
        (self._lookup_acceptance if looked_up else self._model_acceptance).record(drafted, accepted, constrained)

    def acceptance(self) -> AcceptanceStats:
        return self._model_acceptance.stats() + self._lookup_acceptance.stats()

    def stats(self) -> DraftingStats:
        drafters = {"model": self._not_loaded} if self._not_loaded else {}
        if model := self.model:
            idle, speedup = (model.policy.idle, model.policy.speedup) if model.policy else (None, None)
            drafters["model"] = DrafterStats.of(
                model.method, model.model, idle, speedup, self._model_acceptance.stats()
            )
        if lookup := self.lookup:
            speedup, counts = lookup.policy.speedup if lookup.policy else None, self._lookup_acceptance.stats()
            drafters["lookup"] = DrafterStats.of(lookup.method, None, self._lookup_idle, speedup, counts)
        latest = self._latest if model else self._latest_lookup.most_drafts
        capacity = self._capacity
        return DraftingStats(capacity.drafts_vary, capacity.num_drafts, latest, list(self._steps_by_drafts), drafters)

    def plan(self) -> str:
        """What will draft, for the log of the start."""
        most, plans = self.room(1), []
        for drafter in self.stats().drafters.values():
            if reason := drafter.reason or (None if most else Idle.NO_ROOM):
                plans.append(f"{drafter.full_name} will not draft: {reason.explanation}")
            elif not self._capacity.drafts_vary:
                plans.append(f"{drafter.full_name} will draft up to {most} tokens in every step")
            else:
                trial = "gets a trial, and then " * (drafter.model is not None)
                plans.append(f"{drafter.full_name} {trial}will draft up to {most} tokens a step, only while that pays")
        return "; ".join(plans)

    def _most_for_one(self, drafts: int) -> int:
        return self._capacity.num_drafts if drafts and self.model and self.model.traits.splits_budget else drafts

    def _order_lookup(self, lookup: LookupDrafts, requests: int, room: int, dictated: int | None) -> LookupOrder:
        if lookup.policy is None:
            order = LookupOrder(room, int(lookup.settings.least_chance * CERTAIN))
        elif dictated is not None:
            order = LookupOrder(min(room, dictated))
        else:
            room = max(0, min(room, self._capacity.max_num_batched_tokens // (_LOOKUP_SHARE * requests) - 1))
            order = lookup.policy.choose(requests, room)
        self._lookup_idle = None if order.most_drafts else Idle.BUSY if room else Idle.NO_ROOM
        return order

    def _order_model(
        self,
        model: ModelDrafts,
        scheduled_reqs: Sequence[ScheduledRequest],
        room: int,
        dictated: int | None,
        most_catch_up: int | None,
    ) -> DraftOrder:
        samples = np.array([scheduled.samples for scheduled in scheduled_reqs])
        if model.policy is None:
            return DraftOrder(room, samples & (room > 0))
        backlogs = self._catch_up.backlogs(scheduled_reqs) if self._catch_up else {}
        behind = sorted(backlogs, key=backlogs.__getitem__)
        if dictated is None:
            ready = int(samples.sum()) - len(behind)
            tokens = sum(scheduled.tokens if scheduled.prefill else 1 for scheduled in scheduled_reqs)
            drafts, caught_up = model.policy.choose(tokens, ready, [backlogs[index] for index in behind], room)
        else:
            drafts, caught_up = min(room, dictated), len(behind)
        drafting = samples & (drafts > 0)
        if self._catch_up is None:
            return DraftOrder(drafts, drafting)
        drafting[behind[caught_up:]] = False
        catch_up = self._catch_up.plan(scheduled_reqs, drafting, most_catch_up)
        if caught_up:
            model.policy.charge_catching_up(int(catch_up[behind[:caught_up]].sum()))
        return DraftOrder(drafts, drafting, catch_up)

    def _record(self, decodes: Sequence[Outcome], made: int, seconds: float | None) -> None:
        drafted = accepted = 0
        for outcome in decodes:
            if outcome.looked_up:
                drafted += outcome.drafted
                accepted += outcome.accepted
        if self.lookup and self.lookup.policy:
            self.lookup.policy.record(len(decodes), drafted, accepted, None if made else seconds)
        if self.model and self.model.policy:
            own = [Verification(each.drafted, each.accepted) for each in decodes if each.drafted and not each.looked_up]
            self.model.policy.record(len(decodes), drafted, own, made, seconds)
            if self._use_log and self._use_log.is_news(self.model.policy.idle is None):
                _log.info("speculation: %s", self.stats().drafters["model"].change())


class UseLog:
    """Picks the changes of a drafter's use that deserve a line."""

    def __init__(self, in_use: bool) -> None:
        self._told = in_use
        self._told_at = -math.inf
        self._steps_otherwise = 0

    def is_news(self, in_use: bool) -> bool:
        """Call for each step with decodes."""
        self._steps_otherwise = 0 if in_use == self._told else self._steps_otherwise + 1
        if self._steps_otherwise < LASTING_STEPS or time.monotonic() - self._told_at < SECONDS_BETWEEN_CHANGES:
            return False
        self._told, self._told_at, self._steps_otherwise = in_use, time.monotonic(), 0
        return True
