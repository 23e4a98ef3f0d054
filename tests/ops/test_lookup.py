import random
from collections import Counter

import pytest
from ops.test_input_batch import BLOCK_SIZE, ROWS, SLAB_ROWS, STATES, VOCAB, random_state, run_both

from support.kernels import REFERENCE, assert_same_buffers, ints, reply_cache, request_table, step_layout
from surefoot.backends.request_table import RowContents, RowOptions
from surefoot.ops.lookup import CERTAIN, LookupOrder


def cached_replies(backend, rng):
    """Replies of two owners, the later ones over the earlier."""
    cache = reply_cache(80, buckets=5)
    for start in (0, 21, 42, 0):
        backend.ops.cache_reply(cache, ints(*rng.choices(VOCAB, k=rng.randint(1, 20))), rng.randint(1, 2), start)
    backend.synchronize()
    return cache


def compare_with_the_reference(backend, lengths, states):
    rng, counts, spared = random.Random(3), Counter(), set()
    for seed in range(states):
        cache, expected = (cached_replies(each, random.Random(seed)) for each in (backend, REFERENCE))
        assert_same_buffers(cache, expected)
        table, step = random_state(backend, rng)
        table.reply_owner[:] = ints(*rng.choices(range(3), k=ROWS))
        REFERENCE.ops.prepare_inputs(table, step, BLOCK_SIZE, SLAB_ROWS, verify=True)
        table.num_looked_up[:] = -1
        order = ints(*LookupOrder(rng.choice([0, 5, 5, 5]), rng.choice([0, 0, 100]), 2, CERTAIN // 2))
        settings = (cache, order, *lengths, rng.choice([CERTAIN // 2, 9 * CERTAIN]))
        run_both(backend, lambda ops, *state, settings=settings: ops.lookup(*state, *settings), table, step)
        counts.update(table.num_looked_up.tolist())
        spared.update((table.draft_max_len == table.num_tokens)[table.num_looked_up > 0].tolist())
    assert counts[-1] and counts[0] and counts[1] and counts[5] and spared == {False, True}


@pytest.mark.parametrize("lengths", [(1, 1), (1, 24), (3, 5)], ids=str)
def test_the_kernels_equal_the_reference(cpu, lengths):
    compare_with_the_reference(cpu, lengths, STATES)


def look_up(cpu, history, order, replies=(), spec_factor=9 * CERTAIN):
    """As the owner 1. Returns the drafts, and the most that a model drafter may make."""
    table = request_table(cpu, [RowContents.of(history, RowOptions(prompt_len=1, max_len=64, reply_owner=1))], 99)
    step, cache = step_layout(1, 1, 1, 1), reply_cache(99, buckets=16)
    step.request_rows[0], step.logit_starts[:] = 0, ints(0, 1)
    for index, (owner, reply) in enumerate(replies):
        cpu.ops.cache_reply(cache, ints(*reply), owner, 20 * index)
    cpu.ops.lookup(table, step, cache, ints(*order), 1, 24, spec_factor)
    cpu.synchronize()
    room = max(0, int(table.draft_max_len[0]) - 1 - len(history))
    return table.tokens[0, len(history) :][: table.num_looked_up[0]].tolist(), room


@pytest.mark.parametrize(
    ("history", "replies", "drafts"),
    [
        pytest.param([1, 2, 7, 8, 2, 9, 1, 2], [], [7, 8, 2], id="the longer match"),
        pytest.param([1, 7, 1, 8, 4, 1, 8, 4, 5, 1], [], [8, 4, 1], id="the commonest"),
        pytest.param([5, 6, 5, 6], [], [5, 6, 5], id="a short cycle goes on"),
        pytest.param([1, 2, 3], [], [], id="no match"),
        pytest.param([1, 2, 3], [(1, [9, 2, 3, 4, 5]), (1, [6, 6, 6])], [4, 5], id="a reply, up to its end"),
        pytest.param([1, 2, 3], [(2, [1, 2, 3, 4, 5])], [], id="another owner's reply"),
    ],
)
def test_it_drafts_what_followed(cpu, history, replies, drafts):
    assert look_up(cpu, history, LookupOrder(3), replies)[0] == drafts


def test_a_longer_match_earns_more_drafts_and_spares_the_model_drafter(cpu):
    text, order = list(range(10, 40)), LookupOrder(7, CERTAIN // 4, model_drafts=3, spare_at=2 * CERTAIN)
    found = [look_up(cpu, text + text[:matched], order) for matched in (1, 2, 3, 12)]
    assert [(len(drafts), room) for drafts, room in found] == [(0, 3), (1, 3), (3, 3), (7, 0)]
    assert look_up(cpu, text + text[:12], order, spec_factor=CERTAIN // 4)[0] == text[12:15]
