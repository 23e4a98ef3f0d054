"""How many drafts a step should verify in all, from the confidences of steps that have finished."""

import contextlib
import time
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.backends.buffers import Weight
from surefoot.backends.interface import Backend, Download

_PROFILED_ROWS = (1, 2, 4, 6, 8, 16, 32)
_PROFILE_REPEATS = 3


@dataclass(frozen=True)
class StepCosts:
    """A step is mostly matmuls, so its time is its weights times what one weight costs at that number of rows."""

    seconds: NDArray[np.float64]  # Of one matmul, for each of the profiled numbers of rows.
    drafter_share: float  # The weights that the drafter reads, over those of the target.
    block_rows: int

    @classmethod
    def profile(cls, backend: Backend, weight: Weight, drafter_share: float, block_rows: int) -> "StepCosts":
        inputs = backend.zeros((_PROFILED_ROWS[-1], weight.inputs), torch.float32)
        out, live = backend.zeros((len(inputs), weight.outputs), torch.float32), backend.zeros((1,), torch.int32)

        def seconds(rows: int) -> float:
            began = time.perf_counter()
            backend.upload(live, np.array([rows], np.int32))
            backend.ops.linear(inputs, weight, None, out, live)
            backend.synchronize()
            return time.perf_counter() - began

        best = np.min([[seconds(rows) for rows in _PROFILED_ROWS] for _ in range(_PROFILE_REPEATS)], axis=0)
        return cls(np.maximum.accumulate(best), drafter_share, block_rows)

    def of_step(self, requests: int, drafts: NDArray[np.int64]) -> NDArray[np.float64]:
        return self._at(requests + drafts) + self.drafter_share * self._at(np.array(requests * self.block_rows))

    def _at(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        # Past the profile, time grows in step with the rows.
        seconds: NDArray[np.float64] = np.interp(rows, _PROFILED_ROWS, self.seconds) * np.maximum(
            1, rows / _PROFILED_ROWS[-1]
        )
        return seconds


def best_total(survival: NDArray[np.float32], requests: int, costs: StepCosts) -> int:
    """The total that gives the most tokens a second, if the requests are like the rows of `survival`."""
    gains = np.concatenate([[0], np.sort(survival, axis=None)[::-1].cumsum()])
    totals = np.arange(requests * survival.shape[1] + 1)
    scale = requests / len(survival)
    tokens = requests + scale * np.interp(totals / scale, np.arange(len(gains)), gains)
    return int(np.argmax(tokens / costs.of_step(requests, totals)))


class DraftBudget:
    """It never waits for the device, so overlap goes on; the confidences that it uses are about two steps old."""

    def __init__(self, backend: Backend, survival: Tensor, costs: StepCosts) -> None:
        self._backend = backend
        self._survival = survival
        self._costs = costs
        self._pending: deque[tuple[NDArray[np.int32], Download]] = deque()
        self._latest: NDArray[np.float32] | None = None

    def watch(self, rows: NDArray[np.int32]) -> None:
        """Call once the drafts of these rows have been queued."""
        self._pending.append((rows, self._backend.download([self._survival])))

    def total(self, requests: int) -> int:
        while self._pending and self._pending[0][1].finished():
            rows, download = self._pending.popleft()
            # A failed step is reported by its own result.
            with contextlib.suppress(Exception):
                survival = download.wait()[0][rows]
                if (drafted := survival[:, 0] > 0).any():
                    self._latest = survival[drafted]
        if self._latest is None or requests == 0:
            return requests * self._survival.shape[1]
        return best_total(self._latest, requests, self._costs)
