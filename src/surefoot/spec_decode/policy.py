"""Chooses the number of drafts that promises the most tokens a second.

Two things cost time before they can save any: trying a drafter again that did not pay, and running a draft model
over the tokens that it has missed. Both are paid from an account, which gets what drafts have saved and a small share
of every step. That share bounds what a useless drafter can cost.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from surefoot.spec_decode.costs import Floats, StepCosts

_log = logging.getLogger(__name__)

_DECAY = 0.95  # For each step.
_FIRST_GUESS = 0.6
_GUESS_WEIGHT = 3  # In verifications.
_LEAST_SPEEDUP = 1.03
_ALLOWANCE = 0.02  # Of every step.
# In steps, so that the first request need not wait for the account to fill. It is risked only for a large gain.
_OVERDRAFT = 4.0
_OVERDRAFT_SPEEDUP = 1.3
_TRIAL_STEPS = 4
_TRIAL_MARGIN = 1.5  # Starting and stopping a drafter costs more than its steps show.
_BASELINE_STEPS = 2
# Choosing takes the host's time too, which on a CPU is the model's. A choice of no drafts stands for these steps.
_SKIPPED_STEPS = 4


class Verification(NamedTuple):
    asked: int  # The drafts that it was meant to have. A lookup may find fewer.
    drafted: int
    accepted: int


class Backlog(NamedTuple):
    """Of a request that a draft model must catch up with, before it can draft for it."""

    tokens: int
    reply_left: int  # At most.


class Choice(NamedTuple):
    drafts: int = 0
    caught_up: int = 0  # How many of the backlogs, from the first on.


class DraftPolicy:
    def __init__(self, costs: StepCosts, choices: Sequence[int]) -> None:
        """`choices` are the numbers of drafts for which the target has its fastest graphs, ascending from 0."""
        self._costs = costs
        self._choices = np.array(choices)
        self._estimator = AcceptanceEstimator(choices[-1])
        self._balance = 0.0
        self._allowance = 0.0  # Since the last drafts.
        self._trial_steps = 0
        self._baseline_steps = 0
        self._steps_to_skip = 0
        self._requests_when_chosen = 0

    def choose(self, step_tokens: int, ready: int, backlogs: Sequence[Backlog], most: int) -> Choice:
        """For the requests that sample in a step: `ready` of them have no backlog. The shortest backlogs come first."""
        income = _ALLOWANCE * float(self._costs.curve(step_tokens))
        self._balance += income
        self._allowance += income
        if (requests := ready + len(backlogs)) == 0 or most == 0:
            return Choice()
        if self._steps_to_skip and requests == self._requests_when_chosen:
            self._steps_to_skip -= 1
            return Choice()
        drafts, speedup = self._best(requests, requests, most)
        choice = (
            self._choose_when_paying(ready, backlogs, most, drafts, speedup)
            if drafts
            else self._choose_trial(ready, backlogs, most)
        )
        if choice.drafts:
            self._allowance = 0
        self._steps_to_skip, self._requests_when_chosen = (0 if drafts or choice.drafts else _SKIPPED_STEPS), requests
        return choice

    def could_pay(self, requests: int, most: int) -> bool:
        """If every draft were accepted."""
        return bool(self._speedups(requests, requests, np.ones(most), np.ones(most)).max() >= _LEAST_SPEEDUP)

    def warn_if_futile(self, most: int) -> None:
        if (ratio := self._costs.drafter.weight_ratio) and not self.could_pay(1, most):
            _log.warning(
                "drafter: a pass of it reads %.0f%% of what the target does, so its drafts cannot pay and none will be "
                "made. Use a smaller one, or set enable_adaptive_verification to false.",
                100 * ratio,
            )

    def charge_catching_up(self, tokens: int) -> None:
        self._balance -= float(self._costs.of_catching_up(tokens))

    def record(self, verifications: Sequence[Verification], drafting: int, drafts: int, seconds: float | None) -> None:
        """The decodes of a step, for `drafting` of which `drafts` were ordered. `seconds` if it did nothing else."""
        requests = len(verifications)
        verified = sum(each.drafted for each in verifications)
        self._estimator.record(verifications)
        if seconds is not None:
            self._costs.record(requests, verified, drafting, drafts, seconds)
        if drafts:
            costs = self._costs.relative(requests, drafting, drafts)
            spent = (
                costs[-1]
                if self._costs.drafter.weight_ratio
                else np.interp(verified / drafting, range(drafts + 1), costs)
            )
            gained = 1 + sum(each.accepted for each in verifications) / requests
            self._balance += float(self._costs.curve(requests) * (gained - spent))

    def _best(self, requests: int, drafting: int, most: int) -> tuple[int, float]:
        """The number of drafts, and the speed that it promises over that of none."""
        speedups = self._speedups(requests, drafting, self._estimator.made()[:most], self._estimator.accepted()[:most])
        choices = self._choices[self._choices <= most]
        best = int(choices[speedups[choices].argmax()])
        return (best, float(speedups[best])) if speedups[best] >= _LEAST_SPEEDUP else (0, 1.0)

    def _speedups(self, requests: int, drafting: int, made: Floats, accepted: Floats) -> Floats:
        costs = 1 + (made * np.diff(self._costs.relative(requests, drafting, len(made)))).cumsum()
        return np.concatenate([[1], (1 + accepted.cumsum() * drafting / requests) / costs])

    def _choose_when_paying(
        self, ready: int, backlogs: Sequence[Backlog], most: int, drafts: int, speedup: float
    ) -> Choice:
        """Drafts pay. Catches up with the backlogs whose replies will save more time than that takes."""
        requests = ready + len(backlogs)
        if self._costs.wants_baseline(requests):
            self._baseline_steps = _BASELINE_STEPS
        if self._baseline_steps:
            self._baseline_steps -= 1
            return Choice()
        if not backlogs:
            return Choice(drafts)
        tokens, reply_left = np.transpose(backlogs).cumsum(1)
        prices = self._costs.of_catching_up(tokens)
        savings = reply_left * (1 - 1 / speedup) * self._costs.curve(requests) / requests
        funds = self._balance + _OVERDRAFT * (speedup >= _OVERDRAFT_SPEEDUP)
        profits = np.where(prices <= funds, savings - prices, 0)
        caught_up = int(np.concatenate([[0], profits]).argmax())
        if caught_up < len(backlogs):
            drafts = self._best(requests, ready + caught_up, most)[0]
        return Choice(drafts, caught_up if drafts else 0)

    def _choose_trial(self, ready: int, backlogs: Sequence[Backlog], most: int) -> Choice:
        """A few steps of one draft, whenever the allowance has paid for them. The text may have changed."""
        requests, drafting = ready + len(backlogs), ready or 1
        if self._trial_steps == 0:
            price = float(self._costs.of_catching_up(0 if ready else backlogs[0].tokens))
            extra = (self._costs.relative(requests, drafting, 1)[1] - 1) * self._estimator.made()[0]
            price += _TRIAL_STEPS * extra * float(self._costs.curve(requests))
            if _TRIAL_MARGIN * price > min(self._allowance, self._balance) or not self.could_pay(requests, most):
                return Choice()
            self._trial_steps = _TRIAL_STEPS
        elif not ready and self._costs.of_catching_up(backlogs[0].tokens) > self._balance:
            self._trial_steps = 0  # Its request has ended.
            return Choice()
        self._trial_steps -= 1
        return Choice(1, 0 if ready else 1)


class AcceptanceEstimator:
    """Moving averages over recent verifications, for each position of a draft."""

    def __init__(self, num_drafts: int) -> None:
        self._made = _PassRates(num_drafts, 1.0)
        self._accepted = _PassRates(num_drafts, _FIRST_GUESS)

    def record(self, verifications: Sequence[Verification]) -> None:
        asked, drafted, accepted = zip(*verifications, strict=True)
        self._made.record(asked, drafted)
        self._accepted.record(asked, accepted)

    def made(self) -> Floats:
        """For each position, the chance that there is a draft."""
        return self._made.survival()

    def accepted(self) -> Floats:
        """For each position, the chance that its draft is accepted."""
        return self._accepted.survival()


class _PassRates:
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
