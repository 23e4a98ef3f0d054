"""What a step costs with and without drafts. The unit is a step of the target on one row."""

import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median_low

import numpy as np
import torch
from numpy.typing import NDArray

from surefoot.backends.buffers import Weight
from surefoot.backends.interface import Backend

Floats = NDArray[np.float64]
Counts = int | NDArray[np.int64]

_PROFILED_ROWS = (1, 2, 4, 6, 8, 16, 32, 64, 128, 256)
_PROFILE_REPEATS = 3
# From this cost on a matmul is bound by arithmetic, and its time grows in step with its rows.
_COMPUTE_BOUND = 3
_KEPT_TIMINGS = 7
_FEWEST_TIMINGS = 2
# In timed steps. The context grows, and a cost that chance made look high must get another try.
_TIMING_LIFE = 256
_STEPS_BEFORE_BASELINE = 24


@dataclass(frozen=True)
class RowCurve:
    """A step is mostly matmuls, so the time of one of them gives a first guess at its cost for any number of rows."""

    rows: tuple[int, ...]
    costs: tuple[float, ...]

    @classmethod
    def profile(cls, backend: Backend, weight: Weight) -> "RowCurve":
        seconds: list[float] = []
        for rows in _PROFILED_ROWS:
            seconds.append(max([_matmul_seconds(backend, weight, rows), *seconds]))
            if rows >= 16 and seconds[-1] >= _COMPUTE_BOUND * seconds[0]:
                break
        return cls(_PROFILED_ROWS[: len(seconds)], tuple(each / seconds[0] for each in seconds))

    def __call__(self, rows: Counts) -> Floats:
        costs: Floats = np.interp(np.asarray(rows), self.rows, self.costs) * np.maximum(
            1, np.divide(rows, self.rows[-1])
        )
        return costs


def _matmul_seconds(backend: Backend, weight: Weight, rows: int) -> float:
    inputs, out = (backend.zeros((rows, width), torch.float32) for width in (weight.inputs, weight.outputs))
    backend.upload(live := backend.zeros((1,), torch.int32), np.array([rows], np.int32))
    best = math.inf
    for _ in range(_PROFILE_REPEATS):
        began = time.perf_counter()
        backend.ops.linear(inputs, weight, None, out, live)
        backend.synchronize()
        best = min(best, time.perf_counter() - began)
    return best


@dataclass(frozen=True)
class Effort:
    """The work of a drafter."""

    share: float = 0.0  # The weights that one of its passes reads, over those of the target.
    block_rows: int | None = None  # For each request, if one pass makes all drafts. Otherwise each takes a pass.


@dataclass
class _Timings:
    """Of the steps of one size of batch: their times over their guessed costs, by their level of drafts."""

    clock: int = 0
    baseline_asked_at: int = _STEPS_BEFORE_BASELINE - _TIMING_LIFE
    by_level: defaultdict[int, deque[tuple[int, float]]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_KEPT_TIMINGS))
    )

    def known(self) -> dict[int, float]:
        paces = {}
        for level, timings in self.by_level.items():
            # Those of no draft and of one are renewed on purpose, and stand until they are.
            usable = self.young(level) or [pace for _, pace in timings if level <= 1]
            if len(usable) >= _FEWEST_TIMINGS:
                paces[level] = median_low(usable)
        return paces

    def young(self, level: int) -> list[float]:
        paces = [pace for taken_at, pace in self.by_level[level] if self.clock - taken_at < _TIMING_LIFE]
        return paces if len(paces) >= _FEWEST_TIMINGS else []


class StepCosts:
    """Guessed from the curve, and corrected by the times of real steps, which hold all that the guess leaves out."""

    def __init__(self, curve: RowCurve, effort: Effort) -> None:
        self.curve = curve
        self.effort = effort
        self._timings: defaultdict[int, _Timings] = defaultdict(_Timings)

    def relative(self, requests: int, drafting: int, most: int) -> Floats:
        """The cost with 0 to `most` drafts for each of the `drafting` requests, over that with none."""
        drafts = np.arange(most + 1)
        costs = self._guess(requests, drafting * drafts, drafting, drafts)
        if known := self._timings_of(requests).known():
            # A level that has not been timed is taken to be like the nearest that has.
            paces = [known[min(known, key=lambda timed: abs(timed - level))] for level in range(1 + most.bit_length())]
            costs *= [paces[count.bit_length()] for count in range(most + 1)]
        relative: Floats = np.maximum.accumulate(costs) / costs[0]
        return relative

    def record(self, requests: int, verified: int, drafting: int, drafts: int, seconds: float) -> None:
        """A step of decodes with `verified` drafts in all, after `drafts` were ordered for `drafting` of them."""
        timings = self._timings_of(requests)
        timings.clock += 1
        level = (drafts if self.effort.share else -(-verified // requests)).bit_length()
        pace = seconds / float(self._guess(requests, verified, drafting, drafts))
        timings.by_level[level].append((timings.clock, pace))

    def wants_baseline(self, requests: int) -> bool:
        """True once in a long while, if no step without drafts has been timed to compare the others with."""
        timings = self._timings_of(requests)
        if timings.clock - timings.baseline_asked_at < _TIMING_LIFE or timings.young(0):
            return False
        timings.baseline_asked_at = timings.clock
        return True

    def of_catching_up(self, tokens: Counts) -> Floats:
        return self.effort.share * self.curve(tokens) * np.sign(tokens)

    def _timings_of(self, requests: int) -> _Timings:
        return self._timings[(requests - 1).bit_length()]

    def _guess(self, requests: int, verified: Counts, drafting: int, drafts: Counts) -> Floats:
        passes = drafts if self.effort.block_rows is None else np.sign(drafts)
        each_pass = self.effort.share * self.curve(drafting * (self.effort.block_rows or 1))
        costs: Floats = self.curve(np.add(requests, verified)) + each_pass * passes
        return costs
