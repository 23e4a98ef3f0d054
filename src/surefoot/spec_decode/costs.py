"""What a step costs, with drafts and without: a guess from start-up, calibrated by the real steps."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
import torch
from numpy.typing import NDArray

from surefoot.backends.interface import Backend
from surefoot.ops.needs import Needs
from surefoot.quantization.weight import Weight

Floats = NDArray[np.float64]
Counts = int | NDArray[np.int64]

# Of what the guess says that drafts add. Times that are lower still are put down to chance.
_LEAST_SHARE_OF_GUESS = 0.5

_PROFILED_ROWS = (1, 2, 4, 6, 8, 16, 32, 64, 128, 256)
_ROUGH_ROWS = (1, 32, 128, 512)
_PROFILE_REPEATS = 2  # In a row, and then all over again.
_STEADY_SECONDS = 0.005  # A matmul that takes longer runs only once the second time, as each delays the start.
# From this cost on a matmul is bound by arithmetic, and its time grows in step with its rows.
_COMPUTE_BOUND = 3

# All in timed steps.
_NEIGHBOURS = 6
_LIFETIME = 256  # A level that chance made look costly must get another try.
_FIRST_BASELINE_AFTER = 24

_KEPT_RATIOS = 31
_FEWEST_RATIOS = 3
# The ratios' mean deviation, times this over the root of their number, is about two standard errors of their median.
_DOUBT = 3
_LARGEST_DEVIATION = 0.7  # As a logarithm. One stall must not make all the rest doubtful.


@dataclass(frozen=True)
class DrafterCost:
    """The work of a drafter, beside the target's."""

    weight_ratio: float  # The bytes of weights that one token reads in a pass of it, over those in the target.
    draft_block_size: int | None = None  # For each request, if one pass makes all drafts. Otherwise each takes a pass.

    @classmethod
    def of(cls, drafter: Needs, target: Needs, draft_block_size: int | None = None) -> "DrafterCost":
        return cls(drafter.token_bytes / target.token_bytes, draft_block_size)


class StepCosts:
    """Guessed from the curve, and calibrated by the times of real steps, which hold all that the guess leaves out."""

    def __init__(self, curve: "RowCurve", drafter: DrafterCost) -> None:
        self.curve = curve
        self.drafter = drafter
        self._calibrations: defaultdict[int, CostCalibration] = defaultdict(CostCalibration)

    def relative(self, requests: int, drafting: int, most: int) -> Floats:
        """The cost with 0 to `most` drafts for each of the `drafting` requests, over that with none."""
        drafts = np.arange(most + 1)
        guess = self._guess(requests, drafting * drafts, drafting, drafts)
        guess /= guess[0]
        by_level = self._calibration_for(requests).factors(1 + most.bit_length())
        calibrated = guess * [by_level[count.bit_length()] for count in range(most + 1)]
        return np.maximum.accumulate(np.maximum(calibrated, 1 + _LEAST_SHARE_OF_GUESS * (guess - 1)))

    def record(self, requests: int, verified: int, drafting: int, drafts: int, seconds: float) -> None:
        """A step of decodes with `verified` drafts in all, after `drafts` were ordered for `drafting` of them."""
        pace = seconds / float(self._guess(requests, verified, drafting, drafts))
        self._calibration_for(requests).record(drafts.bit_length(), pace)

    def wants_baseline(self, requests: int) -> bool:
        return self._calibration_for(requests).wants_baseline()

    def of_catching_up(self, tokens: Counts) -> Floats:
        return self.drafter.weight_ratio * self.curve(tokens) * np.sign(tokens)

    def _calibration_for(self, requests: int) -> "CostCalibration":
        return self._calibrations[(requests - 1).bit_length()]

    def _guess(self, requests: int, verified: Counts, drafting: int, drafts: Counts) -> Floats:
        passes = drafts if self.drafter.draft_block_size is None else np.sign(drafts)
        each_pass = self.drafter.weight_ratio * self.curve(drafting * (self.drafter.draft_block_size or 1))
        costs: Floats = self.curve(np.add(requests, verified)) + each_pass * passes
        return costs


@dataclass(frozen=True)
class RowCurve:
    """A step is mostly matmuls, so the time of one of them gives a first guess at its cost for any number of rows."""

    rows: tuple[int, ...]
    costs: tuple[float, ...]

    @classmethod
    def profile(cls, backend: Backend, weight: Weight, roughly: bool = False) -> "RowCurve":
        """`roughly` finds only the cost of a row once arithmetic is the limit, in a quarter of the time."""
        all_rows, bound = (_ROUGH_ROWS, 2) if roughly else (_PROFILED_ROWS, _COMPUTE_BOUND)
        seconds: list[float] = []
        timers = []
        for rows in all_rows:
            timers.append(_matmul_timer(backend, weight, rows))
            seconds.append(timers[-1](_PROFILE_REPEATS))
            if rows >= 16 and seconds[-1] >= bound * seconds[0]:
                break
        profiled = all_rows[: len(seconds)]
        repeats = (1 if first > _STEADY_SECONDS else _PROFILE_REPEATS for first in seconds)
        best = np.minimum(seconds, [timer(count) for timer, count in zip(timers, repeats, strict=True)])
        # Chance only ever adds time, and fewer rows cannot take longer than more.
        best = np.minimum.accumulate(best[::-1])[::-1]
        return cls(profiled, tuple((best / best[0]).tolist()))

    def __call__(self, rows: Counts) -> Floats:
        past_the_last = np.maximum(1, np.divide(rows, self.rows[-1]))
        costs: Floats = np.interp(np.asarray(rows), self.rows, self.costs) * past_the_last
        return costs


def _matmul_timer(backend: Backend, weight: Weight, rows: int) -> Callable[[int], float]:
    inputs, out = (backend.zeros((rows, width), torch.float32) for width in (weight.inputs, weight.outputs))
    backend.upload(live := backend.zeros((1,), torch.int32), np.array([rows], np.int32))

    def seconds(repeats: int) -> float:
        best = math.inf
        for _ in range(repeats):
            began = time.perf_counter()
            backend.ops.linear(inputs, weight, None, out, live)
            backend.synchronize()
            best = min(best, time.perf_counter() - began)
        return best

    return seconds


class CostCalibration:
    """For one range of batch sizes, the factor by which the guess is off at each level of drafts.

    Level 0 is no drafts, and each level has twice as many as the one below. A step's pace is its time over its guessed
    cost. Contexts grow and other processes come and go, so a pace is compared only with that of steps without drafts
    just before or after it.
    """

    def __init__(self) -> None:
        self._clock = 0
        self._recent: deque[tuple[int, float]] = deque(maxlen=_NEIGHBOURS)  # Levels and paces.
        self._ratios: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT_RATIOS))
        self._factors: dict[int, float] = {}
        self._seen_at: dict[int, int] = {}
        self._baseline_due_at = _FIRST_BASELINE_AFTER

    def record(self, level: int, pace: float) -> None:
        self._clock += 1
        self._seen_at[level] = self._clock
        baselines = [each for its_level, each in self._recent if its_level == 0]
        if level == 0:
            self._baseline_due_at = self._clock + _LIFETIME
            for its_level, each in self._recent:
                if its_level and len(baselines) < 2:
                    self._compare(its_level, each / pace)
        elif baselines:
            self._compare(level, pace / median(baselines))
        self._recent.append((level, pace))

    def factors(self, levels: int) -> list[float]:
        """A level that has not been timed is taken to be like the nearest that has."""
        known = {
            level: factor
            for level, factor in self._factors.items()
            # Level 1 is tried again on purpose, so it stands until it is.
            if level == 1 or self._clock - self._seen_at[level] < _LIFETIME
        }
        nearest = (min(known, key=lambda timed: abs(timed - level), default=0) for level in range(1, levels))
        return [1.0, *(known.get(level, 1.0) for level in nearest)]

    def wants_baseline(self) -> bool:
        """True once in a long while, if every step has had drafts."""
        if self._clock < self._baseline_due_at:
            return False
        self._baseline_due_at = self._clock + _LIFETIME
        return True

    def _compare(self, level: int, ratio: float) -> None:
        (ratios := self._ratios[level]).append(math.log(ratio))
        if len(ratios) >= _FEWEST_RATIOS:
            self._factors[level] = math.exp(_beyond_doubt(ratios))


def _beyond_doubt(logarithms: Sequence[float]) -> float:
    """Their median, less what their scatter could explain. On a busy machine the guess thus stands."""
    middle = median(logarithms)
    scatter = fmean(min(abs(each - middle), _LARGEST_DEVIATION) for each in logarithms)
    return math.copysign(max(0, abs(middle) - _DOUBT * scatter / math.sqrt(len(logarithms))), middle)
