"""By how much steps with drafts are dearer than was guessed, for one size of batch.

A step's pace is its time over its guessed cost. Contexts grow and other processes come and go, so a pace is compared
only with that of steps without drafts just before or after it. Level 0 is no drafts, and each level has twice as many
as the one below.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import fmean, median

# All in timed steps.
_NEIGHBOURS = 6
_LIFE = 256  # A level that chance made look dear must get another try.
_FIRST_BASELINE_AFTER = 24

_KEPT_RATIOS = 31
_FEWEST_RATIOS = 3
# The ratios' mean deviation, times this over the root of their number, is about two standard errors of their median.
_DOUBT = 3
_LARGEST_DEVIATION = 0.7  # As a logarithm. One stall must not make all the rest doubtful.


class Corrections:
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
            self._baseline_due_at = self._clock + _LIFE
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
            if level == 1 or self._clock - self._seen_at[level] < _LIFE
        }
        nearest = (min(known, key=lambda timed: abs(timed - level), default=0) for level in range(1, levels))
        return [1.0, *(known.get(level, 1.0) for level in nearest)]

    def wants_baseline(self) -> bool:
        """True once in a long while, if every step has had drafts."""
        if self._clock < self._baseline_due_at:
            return False
        self._baseline_due_at = self._clock + _LIFE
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
