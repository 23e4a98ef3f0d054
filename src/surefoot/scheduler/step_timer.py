"""Predicts how long a step will take from the times of earlier ones, so that prefill chunks can be cut to fit."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Work(NamedTuple):
    """What a step's time is taken to be a weighted sum of."""

    tokens: float = 0
    pairs: float = 0  # Of a query and a key.
    keys: float = 0  # Read from the KV cache.
    logit_rows: float = 0
    drafter_tokens: float = 0  # That a draft model catches up on.
    encoder_tokens: float = 0  # The prompt tokens that have as many multiply-adds as an encoder's slices.

    @classmethod
    def of(cls, start: int, tokens: float, logit_rows: float = 0) -> "Work":
        """One request's tokens, from this position on."""
        return cls(tokens, tokens * (start + tokens / 2), start + tokens, logit_rows)

    @classmethod
    def total(cls, parts: Iterable["Work"]) -> "Work":
        return cls(*map(sum, zip(*parts, strict=True)))


# In tokens, for a model of a billion weights or so. The times correct it.
_FIRST_GUESS = Work(tokens=1, pairs=1 / 4096, keys=1 / 1024, logit_rows=0.2, drafter_tokens=0.3, encoder_tokens=1.2)
# Variances of logarithms: of that guess, of a measurement, and of a step's change in all weights together and in each.
_GUESS_VARIANCE, _NOISE, _DRIFT, _WANDER = 0.5, 0.02, 0.01, 1e-4
_LARGEST_SURPRISE = 1.0  # One stall must not unlearn the rest.


class StepTimer:
    """A Kalman filter on the logarithms of the weights.

    A step has no fixed cost here, though reading the model is one. Small steps thus make large ones look too slow and
    never too fast, and chunks grow to their size from below.
    """

    def __init__(self, target_seconds: float) -> None:
        self._target = target_seconds
        self._shortest = math.inf
        self._weights = _FIRST_GUESS
        self._covariance = np.diag([0.0, *[_GUESS_VARIANCE] * (len(_FIRST_GUESS) - 1)])
        self.is_calibrated = False

    @property
    def limit(self) -> float:
        """The target, unless the model is so large that a step would have little time left for a prompt."""
        return max(self._target, 2 * self._shortest if self._shortest < math.inf else 0)

    def seconds(self, work: Work) -> float:
        return sum(weight * amount for weight, amount in zip(self._weights, work, strict=True))

    def tokens_within(self, seconds: float, start: int, with_logits: bool) -> int:
        """The longest chunk from this position."""
        weights = self._weights
        each = weights.tokens + weights.pairs * start + weights.keys + weights.logit_rows * with_logits
        left = max(0, seconds - weights.keys * start)
        return int(2 * left / (each + math.sqrt(each * each + 2 * weights.pairs * left)))

    def record_decodes(self, seconds: float) -> None:
        self._shortest = min(self._shortest, seconds)

    def record(self, work: Work, seconds: float, exact: bool) -> None:
        """A time that is not exact is an upper bound."""
        weights = np.array(self._weights, float)
        parts = weights * work
        surprise = math.log(max(seconds, 1e-9) / parts.sum())
        if not self.is_calibrated or not exact or seconds < self.limit / 2:
            # The fixed cost may be most of a short step, so that too tells only that nothing is slower.
            weights *= math.exp(min(surprise, 0) if self.is_calibrated else surprise)
        else:
            shares = parts / parts.sum()
            covariance = self._covariance + _DRIFT + _WANDER * np.eye(len(shares))
            gain = covariance @ shares / (shares @ covariance @ shares + _NOISE)
            weights *= np.exp(gain * min(max(surprise, -_LARGEST_SURPRISE), _LARGEST_SURPRISE))
            covariance -= np.outer(gain, shares @ covariance)
            # The doubt about a weight that no step exercises must not grow for ever.
            shrink = np.sqrt(np.minimum(1, 2 * _GUESS_VARIANCE / covariance.diagonal()))
            self._covariance = covariance * np.outer(shrink, shrink)
        self._weights, self.is_calibrated = Work(*weights.tolist()), True
