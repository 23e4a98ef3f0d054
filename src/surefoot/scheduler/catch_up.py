"""Follows how far a draft model lags behind each request, and says what catching up would be worth."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from surefoot.runner.io import LEFT_OUT, Outcome
from surefoot.scheduler.request import RunningRequest, ScheduledRequest
from surefoot.spec_decode.drafter import CatchUp
from surefoot.spec_decode.policy import Backlog

# A draft model that lacks no more than this catches up at the cost of an ordinary pass.
SMALL_LAG = 4
_FIRST_REPLY_LEN = 128
_REPLY_WEIGHT = 0.2  # Of each finished one, in the mean length.
_TURNS_TO_COME = 2  # For each that a conversation has had.
_MOST_PREFIXES = 4096


class CatchUpPlanner:
    def __init__(self, traits: CatchUp, block_size: int) -> None:
        self._traits = traits
        self._block_size = block_size
        self._reply_len = float(_FIRST_REPLY_LEN)
        self._hits: OrderedDict[bytes, int] = OrderedDict()  # By the first block of a prefix that the drafter lacks.

    def admit(self, running: RunningRequest) -> None:
        """What the drafter computes stays in the prefix cache, so it also serves a conversation's later turns."""
        if running.drafter_lag == 0 or self._traits.has_state or running.request.preemptions:
            return
        first = running.request.block_hashes[(running.computed - running.drafter_lag) // self._block_size]
        self._hits[first] = hits = self._hits.pop(first, 0) + 1
        if len(self._hits) > _MOST_PREFIXES:
            self._hits.popitem(last=False)
        shared = running.drafter_lag / (running.drafter_lag + running.prefill_len - running.computed)
        running.later_turns = _TURNS_TO_COME * hits * shared

    def finish(self, running: RunningRequest) -> None:
        length = len(running.request.token_ids) - len(running.request.prompt_token_ids)
        self._reply_len += _REPLY_WEIGHT * (length - self._reply_len)

    def backlogs(self, scheduled_reqs: Sequence[ScheduledRequest]) -> dict[int, Backlog]:
        """By the request's index in the step."""
        backlogs = {}
        for index, scheduled in enumerate(scheduled_reqs):
            running, request = scheduled.running, scheduled.running.request
            if scheduled.samples and (lag := running.drafter_lag + scheduled.prefill * scheduled.tokens) > SMALL_LAG:
                written = len(request.token_ids) + running.samples_in_flight - len(request.prompt_token_ids)
                longest = request.max_len - len(request.prompt_token_ids)
                # A reply that has outlasted the usual ones is taken to be halfway.
                left = min(longest, max(self._reply_len, 2 * written)) - written
                backlogs[index] = Backlog(lag, left + running.later_turns * min(longest, self._reply_len))
        return backlogs

    def plan(
        self, scheduled_reqs: Sequence[ScheduledRequest], drafting: NDArray[np.bool_], most: int | None
    ) -> NDArray[np.int32]:
        """`DraftOrder.catch_up`. It notes how far each request is left behind, and clears `drafting` if it still is."""
        wanted = drafting.tolist()
        # Those that it leaves in the pass take their usual room, even if they compute nothing.
        included = [
            each or (scheduled.running.drafter_lag == 0 and not scheduled.prefill)
            for scheduled, each in zip(scheduled_reqs, wanted, strict=True)
        ]
        usual = [scheduled.tokens + scheduled.samples for scheduled in scheduled_reqs]
        spare = self._traits.max_num_batched_tokens - sum(compress(usual, included))
        spare = spare if most is None else min(spare, most)
        lengths = []
        for index, scheduled in enumerate(scheduled_reqs):
            running = scheduled.running
            # An upper bound, which must not outgrow the request.
            behind = max(0, min(running.drafter_lag, running.next_position - scheduled.tokens))
            if wanted[index]:
                spare -= (extra := min(behind, spare))
                lengths.append(usual[index] + extra)
                running.drafter_lag = behind - extra
                drafting[index] = running.drafter_lag == 0
            else:
                lengths.append(0 if included[index] else LEFT_OUT)
                running.drafter_lag = behind + scheduled.tokens
        return np.array(lengths, np.int32)

    def settle(
        self, catch_up: NDArray[np.int32], scheduled_reqs: Sequence[ScheduledRequest], outcomes: Sequence[Outcome]
    ) -> None:
        """A decode that the drafter sat out was counted with all the drafts that it might have had."""
        for length, scheduled, outcome in zip(catch_up.tolist(), scheduled_reqs, outcomes, strict=True):
            if length <= 0 and not scheduled.prefill:
                running = scheduled.running
                running.drafter_lag = max(0, running.drafter_lag - scheduled.tokens + len(outcome.tokens))
