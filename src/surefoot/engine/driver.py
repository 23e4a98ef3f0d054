"""Rank 0 of several: it sends each call to the workers, and then makes it on its own model runner."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from surefoot.codec import Codec
from surefoot.distributed.group import RankGroup
from surefoot.runner.io import PendingStep, SchedulerOutput
from surefoot.runner.model_runner import ModelRunner

_log = logging.getLogger(__name__)


class ExecuteModel(msgspec.Struct, tag=True):
    scheduler_output: SchedulerOutput
    masked: bool  # Whether `WriteMasks` follows, once the forward pass is queued.


class WriteMasks(msgspec.Struct, tag=True):
    rows: list[tuple[int, Sequence[NDArray[np.int32]]]]


class CheckAll(msgspec.Struct, tag=True):
    pass


Call = ExecuteModel | WriteMasks | CheckAll
CALLS = Codec[Call](Call)


class Driver:
    def __init__(self, runner: ModelRunner, group: RankGroup) -> None:
        self.backend = runner.backend
        self.capacity = runner.capacity
        self.requests = runner.requests
        self.graph_runners = runner.graph_runners
        self.draft_lookahead = runner.draft_lookahead
        self._runner = runner
        self._group = group
        self._masks: list[tuple[int, Sequence[NDArray[np.int32]]]] = []
        self._step_unfinished = False

    def execute_model(
        self, scheduler_output: SchedulerOutput, before_sampling: Callable[[], None] | None = None
    ) -> PendingStep:
        def send_masks() -> None:
            assert before_sampling is not None
            before_sampling()
            masks, self._masks = self._masks, []
            self._send(WriteMasks(masks))

        self._step_unfinished = True
        self._send(ExecuteModel(scheduler_output, masked=before_sampling is not None))
        pending = self._runner.execute_model(scheduler_output, before_sampling and send_masks)
        self._step_unfinished = False
        return pending

    def write_masks(self, row: int, masks: Sequence[NDArray[np.int32]]) -> None:
        self._masks.append((row, masks))
        self._runner.write_masks(row, masks)

    def check_all(self) -> None:
        self._send(CheckAll())
        self._runner.check_all()

    def report(self) -> dict[str, Any]:
        return self._runner.report()

    def drain(self) -> None:
        """The workers would wait for ever in a step that was cut short, so what is queued must run."""
        if self._step_unfinished:
            self._group.abort("a step was interrupted while it was being sent to the ranks.")
        try:
            self.backend.synchronize()
        except Exception as error:
            if not self._group.lost:
                _log.exception("a step failed")
            # Every client is told the cause, and the error's text may quote a request.
            self._group.abort(f"a step failed on rank 0 with a {type(error).__name__}.")

    def _send(self, call: Call) -> None:
        self._group.broadcast(CALLS.encode(call))


Executor = ModelRunner | Driver  # What the core runs its steps on.
