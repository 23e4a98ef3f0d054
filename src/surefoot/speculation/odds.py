"""How likely drafts are to be made and accepted, going by the latest steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from surefoot.speculation.costs import Floats

_DECAY = 0.95  # For each step.
_FIRST_GUESS = 0.6
_GUESS_WEIGHT = 3  # In verifications.


class Verification(NamedTuple):
    asked: int  # The drafts that it was meant to have. Prompt lookup may find fewer.
    drafted: int
    accepted: int


class _Chain:
    """For each position, the chance of getting past it, having got that far."""

    def __init__(self, length: int, first_guess: float) -> None:
        self._rates = np.full(length, first_guess)
        self._weights = np.zeros(length)

    def record(self, limits: Sequence[int], passed: Sequence[int]) -> None:
        """Each try got past `passed` positions, of at most `limits`."""
        self._weights *= _DECAY
        if not any(limits):
            return
        positions = np.arange(len(self._rates))
        tries = (np.minimum(np.add(passed, 1), limits)[:, None] > positions).sum(0)
        passes = (np.array(passed)[:, None] > positions).sum(0)
        self._weights += tries
        self._rates += (passes - tries * self._rates) / (self._weights + _GUESS_WEIGHT)

    def survival(self) -> Floats:
        rates, weights = self._rates.tolist(), self._weights.tolist()
        # A position that has seldom been reached is taken to be like the one before it.
        for position in range(1, len(rates)):
            trust = weights[position] / (weights[position] + _GUESS_WEIGHT)
            rates[position] = trust * rates[position] + (1 - trust) * rates[position - 1]
        return np.cumprod(rates)


class Odds:
    def __init__(self, num_drafts: int) -> None:
        self._made = _Chain(num_drafts, 1.0)
        self._accepted = _Chain(num_drafts, _FIRST_GUESS)

    def record(self, verifications: Sequence[Verification]) -> None:
        asked, drafted, accepted = zip(*verifications, strict=True)
        self._made.record(asked, drafted)
        self._accepted.record(asked, accepted)

    def made(self) -> Floats:
        """For each position, the chance that there is a draft."""
        return self._made.survival()

    def accepted(self) -> Floats:
        return self._accepted.survival()
