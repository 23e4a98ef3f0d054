import pytest

from surefoot.scheduler.block_pool import BlockPool


def cache_and_release(pool, *hashes):
    blocks = pool.allocate(len(hashes))
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.cache_block(block, block_hash)
    pool.release(blocks)
    return blocks


def test_used_memory_is_preferred_to_untouched():
    pool = BlockPool(100, idle_limit=100)
    pool.release(pool.allocate(3))
    assert sorted(pool.allocate(4)) == [0, 1, 2, 3]


def test_eviction_takes_the_tail_of_the_oldest_prefix():
    pool = BlockPool(4, idle_limit=4)
    old, new = cache_and_release(pool, b"a", b"b"), cache_and_release(pool, b"c", b"d")
    assert pool.allocate(1) == old[1:]
    assert pool.find_prefix([b"a", b"b"]) == old[:1]
    assert pool.find_prefix([b"c", b"d"]) == new


def test_idle_prefixes_commit_no_more_than_their_limit():
    pool = BlockPool(1000, idle_limit=5)
    touched = {block for name in range(100) for block in cache_and_release(pool, bytes([name]))}
    assert len(touched) == 6
    assert len(pool.allocate(1000)) == pool.used == 1000


def test_a_shared_block_is_free_once_all_have_released_it():
    pool = BlockPool(2, idle_limit=2)
    blocks = cache_and_release(pool, b"a")
    assert pool.num_idle(blocks) == 1
    pool.hold(blocks)
    pool.hold(blocks)
    pool.release(blocks)
    with pytest.raises(AssertionError, match="held or lost"):
        pool.check_nothing_held()
    pool.release(blocks)
    assert pool.free == 2
