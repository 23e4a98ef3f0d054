"""The policy against a simulated machine, whose speed with each fixed number of drafts is known."""

import random
from dataclasses import dataclass, replace
from itertools import count

import pytest

from surefoot.spec_decode.costs import DrafterCost, RowCurve, StepCosts
from surefoot.spec_decode.policy import Backlog, Choice, DraftPolicy, Verification

CURVE = RowCurve((1, 4, 8), (1.0, 1.1, 1.5))
MOST = 7
DRAFT_MODEL, BLOCK = DrafterCost(0.08), DrafterCost(0.2, draft_block_size=8)


@dataclass
class Machine:
    drafter: DrafterCost
    acceptance: float
    requests: int = 1
    prompt: int = 40
    reply: int = 128
    hidden_cost: float = 0.0  # Of each draft, and unknown to the curve.
    scatter: float = 0.05  # Of the logarithm of a step's time.
    slowdown: float = 1.0  # From another process, which runs for 50 steps in every 100.

    def speedup(self, policy, rounds=3):
        """`policy` may be a fixed number of drafts."""
        return self._seconds(0, rounds) / self._seconds(policy, rounds)

    def _seconds(self, policy, rounds):
        rng, adaptive, total, steps = random.Random(0), isinstance(policy, DraftPolicy), 0, count()
        lags = self.drafter.draft_block_size is None
        for _ in range(rounds):
            total += CURVE(self.requests * self.prompt)
            length, lag, rows = 1, self.prompt * lags, self.requests * self.prompt
            while length < self.reply:
                backlogs = [Backlog(lag, self.reply - length)] * self.requests if lag > 4 else []
                ready = self.requests - len(backlogs)
                drafts, caught_up = (
                    policy.choose(rows, ready, backlogs, MOST)
                    if adaptive
                    else Choice(policy, len(backlogs) * (policy > 0))
                )
                drafting = (ready + caught_up) * (drafts > 0)
                if caught_up:
                    total += self.drafter.weight_ratio * CURVE(caught_up * lag)
                    if adaptive:
                        policy.charge_catching_up(caught_up * lag)
                lag = 0 if drafting == self.requests else lag + lags
                verifications = [self._verify(rng, drafts * (index < drafting)) for index in range(self.requests)]
                rows = self.requests + drafting * drafts
                passes = drafts if self.drafter.draft_block_size is None else drafts > 0
                seconds = CURVE(rows) + passes * self.drafter.weight_ratio * CURVE(
                    drafting * (self.drafter.draft_block_size or 1)
                )
                total += (seconds := seconds + self.hidden_cost * drafts)
                length += 1 + sum(each.accepted for each in verifications) / self.requests
                if adaptive:
                    policy.record(
                        self.requests,
                        0,
                        verifications[:drafting],
                        drafts,
                        seconds * rng.lognormvariate(0, self.scatter) * self.slowdown ** (next(steps) // 50 % 2),
                    )
        return total

    def _verify(self, rng, drafts):
        return Verification(drafts, next((i for i in range(drafts) if rng.random() > self.acceptance), drafts))


def policy_for(machine, choices=range(MOST + 1)):
    return DraftPolicy(StepCosts(CURVE, machine.drafter), choices)


@pytest.mark.parametrize("drafter", [DRAFT_MODEL, BLOCK], ids=["draft model", "block"])
@pytest.mark.parametrize(
    "load", [{}, {"requests": 8}, {"requests": 32}, {"prompt": 2000, "reply": 8}, {"prompt": 500}], ids=str
)
def test_a_useless_drafter_costs_less_than_a_twentieth(drafter, load):
    machine = Machine(drafter, acceptance=0.0, **load)
    assert machine.speedup(MOST) < 0.95 or machine.reply == 8
    assert machine.speedup(policy_for(machine)) > 0.95


@pytest.mark.parametrize("drafter", [DRAFT_MODEL, BLOCK], ids=["draft model", "block"])
@pytest.mark.parametrize("acceptance", [0.5, 0.9])
def test_a_good_drafter_comes_near_the_best_fixed_number(drafter, acceptance):
    machine = Machine(drafter, acceptance, reply=300)
    best = max(machine.speedup(drafts) for drafts in (2, 3, 5, MOST))
    assert machine.speedup(policy_for(machine)) > 0.92 * best > 1.1


def test_a_cost_that_only_real_steps_show_is_learnt():
    machine = Machine(DRAFT_MODEL, acceptance=0.8, hidden_cost=1.5)
    policy = policy_for(machine)
    assert machine.speedup(1) < 0.75
    machine.speedup(policy, rounds=1)
    assert machine.speedup(policy, rounds=10) > 0.95


@pytest.mark.parametrize(("acceptance", "least"), [(0.0, 0.95), (0.6, 1.4)])
def test_another_process_does_not_mislead_it(acceptance, least):
    machine = Machine(DRAFT_MODEL, acceptance, scatter=0.4, slowdown=2)
    assert machine.speedup(policy_for(machine), rounds=8) > least


def test_a_drafter_is_taken_up_again_when_the_text_changes():
    machine = Machine(DRAFT_MODEL, acceptance=0.0)
    policy = policy_for(machine)
    machine.speedup(policy)
    assert replace(machine, acceptance=0.9).speedup(policy) > 1.7


def test_only_the_numbers_that_have_graphs_are_chosen():
    policy = policy_for(Machine(DrafterCost(0.001), 0), choices=[0, 1, 3, 7])
    assert [policy.choose(1, 1, [], most).drafts for most in (0, 2, 6)] == [0, 1, 3]
