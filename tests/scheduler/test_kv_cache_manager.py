"""The manager alone, with lists in place of a device: each slot and each state holds the prefix that wrote it."""

import random
from collections import Counter

import numpy as np
import pytest

from surefoot.graphs.limits import Capacity
from surefoot.multimodal.inputs import MultiModalFeature
from surefoot.scheduler.kv_cache_manager import KVCacheManager, extend_block_hashes

BLOCK, ROWS, CONTEXT = 4, 4, 48


class Tokens:
    """All that the manager reads of a request."""

    lora, mm_features, missing_prompt_logprobs, max_len = None, (), range(0), CONTEXT

    def __init__(self, prompt, cache_salt=""):
        self.prompt_token_ids, self.token_ids, self.cache_salt = list(prompt), list(prompt), cache_salt
        self.prompt_hashes, self.block_hashes = [], []

    def prefix(self, length):
        return self.cache_salt, *self.token_ids[:length]


def manager_of(num_blocks, num_snapshots=0, **drafter):
    capacity = Capacity(ROWS, 16, CONTEXT, 8, BLOCK, num_blocks, 0, num_snapshots)
    return KVCacheManager(capacity, num_blocks, True, **drafter)


def compute(manager, request, drafter_lag=0):
    """Prefills it and lets it go. Returns its hit."""
    hit, length = manager.get_computed_blocks(request), len(request.token_ids)
    assert manager.admit(request, 0, hit)
    computed = hit.length
    while computed < length:
        end = manager.max_chunk_end(request, length)
        assert manager.allocate_slots(request, computed + 1, end)
        manager.take_updates()
        manager.cache_blocks(request, computed := end, end - drafter_lag)
    manager.free(request)
    return hit


def test_hashes_cover_full_blocks_and_all_before_them():
    first, second, grown = [], [], []
    extend_block_hashes(first, [1, 2, 3, 4, 5], 2)
    extend_block_hashes(second, [9, 2, 3, 4], 2)
    extend_block_hashes(grown, [1, 2, 3], 2)
    extend_block_hashes(grown, [1, 2, 3, 4], 2)
    assert len(first) == 2
    assert grown == first
    assert not set(first) & set(second)


def test_a_hit_ends_at_the_block_in_which_a_feature_differs():
    def with_feature(name):
        request = Tokens(range(17))
        request.mm_features = [MultiModalFeature("image", range(9, 14), np.zeros(1, np.float32), name)]
        return request

    manager = manager_of(20)
    assert [compute(manager, with_feature(name)).length for name in (b"a", b"b", b"a")] == [0, 8, 16]


def test_a_hit_leaves_out_the_last_token_and_those_that_owe_prompt_logprobs():
    manager, owing = manager_of(20), Tokens(range(16))
    owing.missing_prompt_logprobs = range(6, 15)
    assert [compute(manager, each).length for each in (Tokens(range(16)), Tokens(range(16)), owing)] == [0, 12, 4]
    manager.reset_prefix_cache()
    assert compute(manager, Tokens(range(16))).length == 0


def test_a_hit_is_the_longest_that_every_group_can_serve():
    manager = manager_of(20, num_snapshots=4)
    hits = [compute(manager, Tokens([*range(8), *[last] * 9])) for last in (20, 21, 22, 22)]
    assert [(hit.length, hit.common_length) for hit in hits] == [(0, 0), (0, 8), (8, 8), (16, 16)]


@pytest.mark.parametrize(("starts_cold", "expected"), [(False, 8), (True, 0)])
def test_a_drafter_starts_from_the_blocks_that_it_filled(starts_cold, expected):
    manager = manager_of(20, drafter_starts_cold=starts_cold)
    compute(manager, Tokens(range(17)), drafter_lag=6)
    assert manager.get_computed_blocks(Tokens(range(17)))[:2] == (16, expected)


def test_only_the_needed_slots_can_be_refused():
    manager, request = manager_of(3, draft_lookahead=2), Tokens(range(4))
    assert manager.admit(request, 0, manager.get_computed_blocks(request))
    assert [manager.allocate_slots(request, *each) for each in ((1, 4), (5, 20), (12, 20), (13, 13))] == [
        8,
        12,
        12,
        None,
    ]
    late = Tokens([7])
    assert not manager.admit(late, 1, manager.get_computed_blocks(late))


class Device:
    def __init__(self):
        self.tables = [[] for _ in range(ROWS)]
        self.kv, self.drafter_kv, self.states = {}, {}, {}

    def slot(self, row, position):
        return self.tables[row][position // BLOCK] * BLOCK + position % BLOCK

    def write(self, cache, request, row, positions):
        """Past the request's tokens lie drafts, which will be rejected."""
        for position in positions:
            settled = position < len(request.token_ids)
            cache[self.slot(row, position)] = request.prefix(position + 1) if settled else "draft"

    def holds(self, cache, request, row, length):
        return all(cache[self.slot(row, position)] == request.prefix(position + 1) for position in range(length))

    def copy_states(self, copies):
        for destination, source in copies:
            self.states[destination] = self.states[source]


@pytest.mark.parametrize("num_snapshots", [0, 8])
@pytest.mark.parametrize("seed", range(6))
def test_under_random_traffic_every_request_reads_what_its_own_tokens_wrote(seed, num_snapshots):
    rng, device, seen = random.Random(seed), Device(), Counter()
    manager = manager_of(rng.randrange(14, 24), num_snapshots, draft_lookahead=rng.choice([0, 3]))
    waiting, rows, computed, drafted = [], {}, {}, {}

    def leave(request):
        manager.free(request)
        del rows[request]

    def plan(request):
        start, length = computed[request], len(request.token_ids)
        end = min(manager.max_chunk_end(request, length), start + rng.randrange(1, 12))
        drafts = rng.randrange(6) * (start == length - 1)
        while (num_slots := manager.allocate_slots(request, start + 1, end + drafts)) is None:
            leave(victim := next(reversed(rows)))
            waiting.insert(0, victim)
            seen["preemptions"] += 1
            if victim is request:
                return []
        assert num_slots >= end
        return [(request, end, min(end + drafts, num_slots))]

    for _ in range(400):
        if len(waiting) < 2:
            stem = [rng.randrange(2)] * rng.choice([0, 9, 9, 18])
            waiting.append(Tokens(stem + rng.choices(range(8), k=rng.randrange(1, 9)), rng.choice(["", "", "", "x"])))
        step = [each for request in list(rows) if request in rows for each in plan(request)]
        while waiting and (free_rows := set(range(ROWS)) - set(rows.values())):
            request, row = waiting[0], min(free_rows)
            if not manager.admit(request, row, hit := manager.get_computed_blocks(request)):
                break
            rows[waiting.pop(0)], computed[request], drafted[request] = row, hit.length, hit.drafter_length
            device.states[row] = None if hit.length else request.prefix(0)
            seen.update(hits=hit.length > 0, drafter_hits=hit.drafter_length > 0, lags=hit.drafter_length < hit.length)
            step += plan(request)

        updates = manager.take_updates()
        for row, first, blocks in updates.new_blocks:
            device.tables[row][first:] = blocks.tolist()
        device.copy_states(updates.restores)
        for request, end, written in step:
            row = rows[request]
            assert not num_snapshots or device.states[row] == request.prefix(computed[request])
            device.states[row] = request.prefix(end)
            device.write(device.kv, request, row, range(computed[request], written))
            if row % 2 and rng.random() < 0.5:  # In the other rows the drafter never catches up.
                device.write(device.drafter_kv, request, row, range(drafted[request], end))
                drafted[request] = end
            computed[request] = end
        device.copy_states(updates.saves)

        assert manager.block_pool.used == len({block for row in rows.values() for block in device.tables[row]})
        for request, row in list(rows.items()):
            assert device.holds(device.kv, request, row, computed[request])
            assert device.holds(device.drafter_kv, request, row, drafted[request])
            positions = range(computed[request])
            assert manager.slots(request, positions).tolist() == [device.slot(row, each) for each in positions]
            if computed[request] == len(request.token_ids):
                request.token_ids.append(rng.randrange(8))
            manager.cache_blocks(request, computed[request], drafted[request])
            if len(request.token_ids) == CONTEXT or rng.random() < 0.06:
                leave(request)

    for request in list(rows):
        leave(request)
    assert manager.block_pool.used == 0
    assert set(+seen) == {"preemptions", "hits", "drafter_hits", "lags"}
