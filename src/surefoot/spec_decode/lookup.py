"""Chooses how likely a lookup's draft must be to be worth the row that verifies it.

The lookup itself is an op at the end of the target's step, which estimates each draft's chance. This runs for every
step of every engine, so it is a few operations on plain floats.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.ops.lookup import CERTAIN, NO_LOOKUP, LookupOrder
from surefoot.spec_decode.costs import RowCurve

_BEST_CHANCE = 0.96  # That the longest match gives each further draft.
_HIGHEST_BAR = 0.9  # Above it, too few drafts would pass to gain anything.
_BESIDE_GEMMS = 0.03  # A first guess at a draft's attention and sampling, as a share of its request's step.
# An accepted draft always saves a later row. It saves a share of a step only if its request is not waiting for a slower
# one of the same batch, so that gain counts this much.
_SURE_SHARE = 0.35

_DECAY = 0.98  # Of the moving averages, for each step.
_GUESS_WEIGHT = 0.15  # Against the squared shares of drafts in the times of the steps that are compared.
_LARGEST_SURPRISE = 0.7  # As a logarithm. A stall of the machine must not pass for the cost of drafts.
_RARE = 0.01  # Drafts for each request in a step.
_DRIFT = 0.002  # Back to the guess, in each step while drafts are rare. So a bar that chance has raised comes down.
_CAUTION_STEP = 1.1


@dataclass
class _Load:
    """What is known for one range of batch sizes. Costs are shares of a step without drafts."""

    guess: float
    draft_cost: float  # Of one more draft for every request.
    weight: float = 0
    caution: float = 1  # Raises the bar while the drafts that pass it lose time.
    drafted: float = 0  # For each request in a step, as is the next.
    accepted: float = 0
    steps: int = 0

    @property
    def speedup(self) -> float:
        return (1 + self.accepted) / (1 + self.draft_cost * self.drafted)


class LookupPolicy:
    def __init__(self, curve: RowCurve, choices: Sequence[int], least_chance: float) -> None:
        """`choices` are the numbers of drafts for which the target has its fastest graphs, ascending from 0."""
        self.speedup: float | None = None  # Over recent steps.
        # Chance only ever adds time, so this is the part of the curve that a busy start disturbs least.
        self._row_cost = min(cost / rows for rows, cost in zip(curve.rows, curve.costs, strict=True))
        self._choices = choices
        self._least_chance = least_chance
        self._loads: dict[int, _Load] = {}
        self._timed: tuple[int, float, float] | None = None  # The last step's requests, drafts for each and seconds.

    def choose(self, requests: int, most: int) -> LookupOrder:
        load = self._load(requests)
        # A row pays if its tokens for the time that it takes exceed those of the steps as they are.
        cost = min(1, load.draft_cost * load.caution)
        if requests > 1:
            cost /= cost + _SURE_SHARE * (1 - cost)
        if cost >= _HIGHEST_BAR:
            return NO_LOOKUP
        bar = max(self._least_chance, min(cost * max(1, load.speedup), _HIGHEST_BAR))
        reach = min(most, 1 + math.log(max(bar, 1 / CERTAIN), _BEST_CHANCE))
        return LookupOrder(max(each for each in self._choices if each <= reach), int(bar * CERTAIN))

    def record(self, requests: int, drafted: int, accepted: int, seconds: float | None) -> None:
        """The decodes of a step. `seconds` if it did nothing else."""
        load, each = self._load(requests), drafted / requests
        load.steps += 1
        share = max(1 - _DECAY, 1 / load.steps)
        load.drafted += share * (each - load.drafted)
        load.accepted += share * (accepted / requests - load.accepted)
        self.speedup = load.speedup
        if drafted:
            load.caution = load.caution * _CAUTION_STEP if load.speedup < 1 else max(1, load.caution / _CAUTION_STEP)
        elif load.drafted < _RARE:
            load.caution **= 1 - _DRIFT
            load.draft_cost *= (load.guess / load.draft_cost) ** _DRIFT
        load.weight *= _DECAY
        before, self._timed = self._timed, None if seconds is None else (requests, each, seconds)
        if seconds is not None and before is not None and before[0] == requests and before[1] != each:
            self._compare(load, before[1], each, seconds / before[2])

    def _compare(self, load: _Load, drafts: float, then: float, ratio: float) -> None:
        """Least squares in logarithms, over pairs of steps in a row: contexts grow, and other processes come and go."""
        first, second = 1 + load.draft_cost * drafts, 1 + load.draft_cost * then
        surprise = max(-_LARGEST_SURPRISE, min(math.log(ratio * first / second), _LARGEST_SURPRISE))
        slope = 1 / first - 1 / second
        load.weight += slope * slope
        change = math.exp(slope * surprise / (load.weight + _GUESS_WEIGHT))
        load.draft_cost = min(max(load.guess / 2, load.draft_cost * change), 1.5)

    def _load(self, requests: int) -> _Load:
        if (level := (requests - 1).bit_length()) not in self._loads:
            rows = max(4, requests // 4)
            # A GEMM's time passes smoothly from that of reading its weights to that of its arithmetic.
            fewer, more = (math.hypot(1, self._row_cost * each) for each in (requests, requests + rows))
            guess = (more / fewer - 1) * requests / rows
            guess += _BESIDE_GEMMS * (1 - guess)
            self._loads[level] = _Load(guess, guess)
        return self._loads[level]
