import pytest
import torch

from support.kernels import REFERENCE, UNTOUCHED, assert_same_bits, attention_step, ints, untouched
from surefoot.ops.image_positions import ImageSpans
from surefoot.ops.paged_attention import AttentionMask, KVCacheSpec

# Row 2 has an image of 2 x 3 tokens, and one of 3 x 1. Row 0 has none, whatever an earlier request has left.
IMAGES = ImageSpans(
    ints(0, 1, 2),
    torch.stack([ints(1, 5, 2, 1, 0, 0, 0, 0), ints(0, 4, 2, 0, 0, 9, 9, 9), ints(2, 8, 3, 2, 9, 12, 1, 6)]),
)
STEP = attention_step([(2, range(1, 14)), (0, [2, 3]), (1, [1, 2])])


def test_mrope(backends):
    times = [1, 2, 2, 2, 2, 2, 2, 5, 6, 6, 6, 9, 10, 2, 3, 0, 0]
    heights = [1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 8, 9, 10, 2, 3, 0, 1]
    widths = [1, 2, 3, 4, 2, 3, 4, 5, 6, 6, 6, 9, 10, 2, 3, 1, 0]
    table, axes, tokens = torch.randn(11, 10), ints(0, 1, 2, 0, 1), len(times)
    expected = untouched(len(STEP.positions), 10)
    expected[:tokens] = table.gather(0, torch.tensor([times, heights, widths]).T[:, axes.repeat(2)])
    for backend in (REFERENCE, *backends):
        out, rows = untouched(*expected.shape), torch.full_like(STEP.positions, -1)
        backend.ops.mrope(STEP, IMAGES, table, axes, out, rows)
        backend.synchronize()
        assert_same_bits(out, expected)
        assert rows.tolist() == [*range(tokens), *[-1] * (len(rows) - tokens)]


def test_a_token_sees_to_the_end_of_its_image_or_of_its_step(backends):
    for backend in (REFERENCE, *backends):
        backend.ops.image_last_keys(STEP, IMAGES, out := torch.full_like(STEP.positions, -1))
        backend.synchronize()
        assert out[:18].tolist() == [1, *[7] * 6, 8, 11, 11, 11, 12, 13, 2, 3, 2, 2, -1]


@pytest.mark.parametrize("window", [None, 5])
def test_attention_up_to_the_last_keys(backends, attention_tolerance, window):
    """They reach into the next KV split, and past the window."""
    positions, last_keys = range(120, 140), ints(120, 121, *[136] * 15, 137, 138, 139)
    queries, (keys, values) = torch.randn(20, 2 * 16), torch.randn(2, 140, 1, 16)
    expected = torch.empty(20, 2, 16)
    for token, (position, last) in enumerate(zip(positions, last_keys.tolist(), strict=True)):
        seen = slice(position - window + 1 if window else 0, last + 1)
        expected[token] = (queries[token].view(2, 16) @ keys[seen, 0].T / 4).softmax(1) @ values[seen, 0]
    step = attention_step([(0, positions)])
    padding = len(step.positions) - 20
    mask = AttentionMask(True, window, torch.cat([last_keys, last_keys.new_zeros(padding)]))
    for backend in (REFERENCE, *backends):
        cache = backend.kv_cache(KVCacheSpec(1, 16), 9, 16, torch.float32)
        cache.write((torch.arange(140) // 16, torch.arange(140) % 16), keys, values)
        out, table = untouched(20 + padding, 32), torch.arange(9, dtype=torch.int32)[None]
        backend.ops.paged_attention(torch.cat([queries, out[20:]]), cache, step, table, 0.25, mask, out)
        backend.synchronize()
        torch.testing.assert_close(out[:20], expected.flatten(1), atol=attention_tolerance, rtol=attention_tolerance)
        assert (out[20:] == UNTOUCHED).all()
