"""Keeps the other ranks in step with rank 0. They get its plans and its masks, and work out the same tokens."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from surefoot.distributed.group import RankGroup
from surefoot.errors import EngineError
from surefoot.runner import wire
from surefoot.runner.io import PendingStep, StepPlan
from surefoot.runner.model_runner import Runner

_MOST_IN_FLIGHT = 2

_log = logging.getLogger(__name__)


class LeadingRunner(Runner):
    """Rank 0's."""

    def lead(self, group: RankGroup) -> None:
        self._group = group
        self._masks: list[tuple[int, Sequence[NDArray[np.int32]]]] = []
        self._in_step = True

    def launch(self, plan: StepPlan, before_sampling: Callable[[], None] | None = None) -> PendingStep:
        def pass_masks_on() -> None:
            assert before_sampling is not None
            before_sampling()
            masks, self._masks = self._masks, []
            self._group.send(wire.encode(masks))

        self._in_step = False
        self._group.send(wire.encode(["step", plan, before_sampling is not None]))
        pending = super().launch(plan, before_sampling and pass_masks_on)
        self._in_step = True
        return pending

    def write_masks(self, row: int, masks: Sequence[NDArray[np.int32]]) -> None:
        self._masks.append((row, masks))
        super().write_masks(row, masks)

    def check_all(self) -> None:
        self._group.send(wire.encode(["check"]))
        super().check_all()

    def drain(self) -> None:
        """The other ranks would wait for ever in a step that was cut short, so what is queued must run."""
        if not self._in_step:
            self._group.give_up("a step was interrupted while it was being sent to the ranks.")
        try:
            self.backend.synchronize()
        except Exception as error:
            if not self._group.lost:
                _log.exception("a step failed")
            # Every client is told the cause, and the error's text may quote a request.
            self._group.give_up(f"a step failed on rank 0 with a {type(error).__name__}.")


def follow(runner: Runner, group: RankGroup) -> None:
    """Until rank 0 closes, which it may do in the middle of a step."""
    try:
        _take_orders(runner, group)
    except Exception:
        if not group.closed:
            raise


def _take_orders(runner: Runner, group: RankGroup) -> NoReturn:
    def take_masks() -> None:
        for row, masks in wire.decode(group.receive()):
            runner.write_masks(row, masks)

    in_flight: deque[PendingStep] = deque()
    while True:
        match wire.decode(group.receive()):
            case ["step", StepPlan() as plan, bool(masked)]:
                in_flight.append(runner.launch(plan, take_masks if masked else None))
            case ["check"]:
                runner.check_all()
            case _:
                raise EngineError("Rank 0 sent an order that this rank does not know. Run one version on every node.")
        # Rank 0 has the result, so this is only to learn of a failure.
        while len(in_flight) > _MOST_IN_FLIGHT or (in_flight and in_flight[0].finished()):
            in_flight.popleft().download.wait()
