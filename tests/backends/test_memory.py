import pytest
import torch

from support.kernels import ints, step_layout
from support.resident import resident_bytes
from surefoot.errors import ConfigError
from surefoot.ops.paged_attention import KVCacheSpec


def test_a_cache_commits_only_the_blocks_that_are_written(cpu):
    heads, head_dim, blocks, block_size = 8, 128, 4096, 16
    cache = cpu.kv_cache(KVCacheSpec(heads, head_dim), blocks, block_size, torch.float32)
    assert resident_bytes(cache.keys) == resident_bytes(cache.values) == 0

    slots = (ints(0, 1000, blocks - 1)[:, None] * block_size + torch.arange(block_size)).flatten().int()
    step = step_layout(tokens=len(slots), slots=slots, live_tokens=ints(len(slots)))
    cpu.ops.rope_cache(torch.ones(len(slots), 3 * heads * head_dim), torch.ones(1, head_dim), cache, step)
    cpu.synchronize()
    assert resident_bytes(cache.keys) == resident_bytes(cache.values) == 3 * cache.keys[0].nbytes


def test_a_buffer_is_zero_and_uncommitted(cpu):
    buffer = cpu.zeros((1024, 1024), torch.int32)
    assert resident_bytes(buffer) == 0
    assert not buffer.any()


@pytest.mark.parametrize("size", [1 << 60, 1 << 70])
def test_more_memory_than_there_is_gives_advice(cpu, size):
    with pytest.raises(ConfigError, match=r"The system refused .* Lower max_model_len"):
        cpu.zeros((size,), torch.uint8)
