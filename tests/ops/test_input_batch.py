import random
from collections import Counter

import pytest
import torch

from support.kernels import (
    REFERENCE,
    assert_same_buffers,
    cloned,
    ints,
    request_table,
    step_layout,
    untouched,
)
from surefoot.backends.request_table import RowContents, RowOptions
from surefoot.ops.input_batch import NO_REQUEST, NO_TOKEN, OutcomeColumn

# So few tokens that samples often equal drafts and stops, and histories repeat themselves.
VOCAB = range(3)
ROWS, ENTRIES, TOKENS, MAX_LEN, BLOCK_SIZE, SLAB_ROWS, SLABS = 6, 5, 64, 48, 16, 4, 5
STATES = 200


def random_request(rng):
    tokens = rng.choices(VOCAB, k=rng.randint(1, 40))
    options = RowOptions(prompt_len=1, max_len=len(tokens) + rng.choice([0, 1, 2, 3, 8, 8, 8]))
    stop_ids = rng.sample(VOCAB, rng.randint(0, 1))
    return RowContents.of(tokens, options, stop_ids=stop_ids, drafts=rng.choices(VOCAB, k=rng.randint(0, 3)))


def random_state(backend, rng):
    table = request_table(backend, [random_request(rng) for _ in range(ROWS)], len(VOCAB), MAX_LEN)
    table.block_table.random_(100)
    table.num_looked_up[:] = ints(*rng.choices([0, 0, 2], k=ROWS))
    step = step_layout(ENTRIES, TOKENS, ROWS, SLABS)
    for stale in vars(step).values():
        stale.random_(100)
    step.request_rows[:] = ints(*rng.sample([*range(ROWS), NO_REQUEST, NO_REQUEST], ENTRIES))
    step.planned_lens[:] = ints(*rng.choices([0, 1, 2, 4, 4, 12], k=ENTRIES))
    step.slot_limits[:] = ints(*rng.choices([16, 32, 48, 48, 48], k=ENTRIES))
    # In prefill, in decode, or past the newest token as a drafter is after a rejection.
    step.computed[:] = (table.num_tokens + ints(*rng.choices([-30, -5, -1, -1, -1, 2], k=ROWS))).clamp(min=0)
    return table, step


def run_both(backend, op, table, step):
    """Calls `op(ops, table, step)` on the backend, and on copies for the reference. Returns both results."""
    expected_table, expected_step = cloned(table), cloned(step)
    results = op(backend.ops, table, step), op(REFERENCE.ops, expected_table, expected_step)
    backend.synchronize()
    assert_same_buffers(table, expected_table)
    assert_same_buffers(step, expected_step)
    return results


def random_samples(rng):
    return ints(*rng.choices([*VOCAB, NO_TOKEN], [10, 10, 10, 1], k=TOKENS))


@pytest.mark.parametrize("verify", [False, True])
def test_prepare_inputs_equals_the_reference(cpu, verify):
    rng, logit_counts = random.Random(0), set()
    for _ in range(STATES):
        table, step = random_state(cpu, rng)
        run_both(cpu, lambda ops, *state: ops.prepare_inputs(*state, BLOCK_SIZE, SLAB_ROWS, verify), table, step)
        logit_counts.update(step.logit_starts.diff().tolist())
    assert logit_counts == set(range(5 if verify else 2))


def test_accept_equals_the_reference(cpu):
    def accept(ops, table, step):
        outcomes = untouched(ENTRIES, len(OutcomeColumn), dtype=torch.int32)
        ops.accept(table, step, sampled, outcomes)
        return outcomes

    rng, accepted = random.Random(1), Counter()
    for _ in range(STATES):
        (table, step), sampled = random_state(cpu, rng), random_samples(rng)
        REFERENCE.ops.prepare_inputs(table, step, BLOCK_SIZE, SLAB_ROWS, verify=True)
        actual, expected = run_both(cpu, accept, table, step)
        assert actual.tolist() == expected.tolist()
        accepted.update(actual[:, OutcomeColumn.ACCEPTED].tolist())
    assert accepted[0] and accepted[1] and accepted[2]
