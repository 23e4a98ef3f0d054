import pytest
import torch

from support.kernels import REFERENCE, UNTOUCHED, assert_same_bits, every_dtype, ints, padded, step_layout
from surefoot.ops.input_batch import NO_SLOT
from surefoot.ops.paged_attention import KVCacheSpec


def rope_cache(backend, qkv, table, positions, slots, spec, block_size, dtype):
    """Returns the rows, padding included, and the whole cache."""
    cache = backend.kv_cache(spec, 14, block_size, dtype)
    cache.keys[:] = cache.values[:] = UNTOUCHED
    rows = torch.cat([qkv, torch.full_like(qkv[:1], UNTOUCHED)])
    step = step_layout(positions=padded(positions.int(), 1), slots=padded(slots.int(), 1), live_tokens=ints(len(qkv)))
    backend.ops.rope_cache(rows, table, cache, step)
    backend.synchronize()
    return rows, cache.keys, cache.values


@every_dtype
@pytest.mark.parametrize(
    ("heads", "group", "head_dim", "rotated", "block_size"),
    [(1, 1, 8, 8, 16), (2, 3, 24, 6, 48), (3, 8, 64, 64, 32), (1, 64, 80, 80, 16), (2, 2, 256, 64, 16)],
)
@pytest.mark.parametrize("tokens", [1, 7, 200])
def test_equals_the_reference(backends, dtype, heads, group, head_dim, rotated, block_size, tokens):
    """The reference rounds element by element, so equality with it is also row invariance."""
    slots = torch.randperm(14 * block_size)[:tokens]
    slots[3::5] = NO_SLOT
    qkv, table = torch.randn(tokens, (group + 2) * heads * head_dim), torch.randn(90, rotated)
    operands = (qkv, table, torch.randint(90, (tokens,)), slots, KVCacheSpec(heads, head_dim), block_size, dtype)
    expected = rope_cache(REFERENCE, *operands)
    for backend in backends:
        for actual_part, expected_part in zip(rope_cache(backend, *operands), expected, strict=True):
            assert_same_bits(actual_part, expected_part)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_cache_rounds_as_torch_does(backend, dtype):
    numbers = torch.arange(1 << 15).to(torch.int16).view(dtype).double()
    numbers = numbers[numbers.isfinite()]
    # Halfway to each number's successor; for the largest, that is where overflow begins.
    gaps = numbers.diff()
    ties = (numbers + torch.cat([gaps, gaps[-1:]]) / 2).float()
    values = torch.cat([numbers.float(), ties, ties.nextafter(0 * ties), ties.nextafter(2 * ties), torch.ones(1) / 0])
    values = torch.cat([values, -values, torch.zeros(-2 * len(values) % 32)]).view(16, -1)
    spec = KVCacheSpec(1, values.shape[1])
    operands = (values.repeat(1, 3), torch.ones(1, spec.head_dim), torch.zeros(16), torch.arange(16), spec, 16, dtype)
    _, _, cached = rope_cache(backend, *operands)
    assert_same_bits(cached[0, :, 0], values.to(dtype))
