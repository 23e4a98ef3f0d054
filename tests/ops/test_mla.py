import pytest
import torch

from support.kernels import (
    REFERENCE,
    UNTOUCHED,
    WILD_INDEX,
    assert_only_spoilt,
    assert_same_bits,
    attention_step,
    fill_with_nan,
    ints,
    padded,
    run_on_rows,
    step_layout,
)
from surefoot.ops.input_batch import NO_SLOT
from surefoot.ops.paged_attention import KVCacheSpec


def mla_rope_cache(backend, rows, table, positions, slots, heads, pairs, dtype, rotates=True):
    """A row is the heads, each with 3 columns that are not rotated, and then the entry. Returns them and the cache."""
    query_width = heads * (3 + table.shape[1])
    cache = backend.kv_cache(KVCacheSpec(1, rows.shape[1] - query_width, latent=True), 2, 16, dtype)
    cache.keys[:] = UNTOUCHED
    step = step_layout(positions=padded(positions, 1), slots=padded(slots, 1), live_tokens=ints(len(rows)))
    rows = torch.cat([rows, torch.full_like(rows[:1], UNTOUCHED)])
    queries = rows[:, :query_width].unflatten(1, (heads, -1))[..., 3:]
    backend.ops.mla_rope_cache(queries, rows[:, query_width:], table if rotates else None, pairs, cache, step)
    backend.synchronize()
    return rows, cache.keys


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize(("heads", "rank", "rotary"), [(1, 5, 2), (3, 21, 38), (2, 512, 64)])
def test_mla_rope_cache_equals_the_reference(backends, dtype, heads, rank, rotary, pairs):
    """The reference rounds element by element, so equality with it is also batch invariance."""
    rows, table = torch.randn(4, heads * (3 + rotary) + rank + rotary), torch.randn(9, rotary)
    operands = (rows, table, ints(8, 0, 3, 3), ints(31, NO_SLOT, 0, 17), heads, pairs, dtype)
    expected = mla_rope_cache(REFERENCE, *operands)
    for backend in backends:
        for found_part, expected_part in zip(mla_rope_cache(backend, *operands), expected, strict=True):
            assert_same_bits(found_part, expected_part)


def test_mla_rope_cache_without_a_table_only_writes_the_cache(backends, dtype):
    rows = torch.randn(2, 2 * (3 + 4) + 21)
    for backend in (*backends, REFERENCE):
        after, keys = mla_rope_cache(
            backend, rows, torch.empty(0, 4), ints(5, 6), ints(NO_SLOT, 17), 2, False, dtype, False
        )
        expected = torch.full_like(keys, UNTOUCHED)
        expected.view(32, 21)[17] = rows[1, -21:]
        assert_same_bits(after[:2], rows)
        assert_same_bits(keys, expected)


class MLARequests:
    """The entries of some requests, and the queries of the last four tokens of each."""

    def __init__(self, heads, rank, rotary, lengths, dtype):
        self.rank, self.dtype = rank, dtype
        self.entries = [torch.randn(length, rank + rotary) for length in lengths]
        self.spans = [(row, range(length)[-4:]) for row, length in enumerate(lengths)]
        self.queries = [torch.randn(len(span), heads, rank + rotary) for _, span in self.spans]

    def attend(self, backend, spans, block_size=16, padding=0, spoil=None):
        """From blocks at random places. Slots past the step's tokens are NaN, and blocks past them are wild."""
        width, most_blocks = self.entries[0].shape[1], -(-max(map(len, self.entries)) // block_size)
        blocks = len(self.entries) * most_blocks
        cache = backend.kv_cache(KVCacheSpec(1, width, latent=True), blocks, block_size, self.dtype)
        fill_with_nan(cache)
        places = torch.randperm(blocks, dtype=torch.int32).view(len(self.entries), -1)
        block_table, step = torch.full_like(places, WILD_INDEX), attention_step(spans)
        for row, span in spans:
            positions = torch.arange(span.stop)
            block_table[row, positions // block_size] = used = places[row, positions // block_size]
            cache.write((used, positions % block_size), self.entries[row][: span.stop, None])
        if spoil:
            spoil(step, block_table)
        queries = torch.cat([self.queries[row][[p - self.spans[row][1].start for p in span]] for row, span in spans])
        live, heads = queries.shape[:2]
        step = step_layout(
            request_rows=step.request_rows, query_starts=step.query_starts, positions=padded(step.positions, padding)
        )

        def issue(rows, out, _):
            absorbed, rotated = rows[..., : self.rank].contiguous(), rows[..., self.rank :]
            out = out.unflatten(1, (heads, -1))
            backend.ops.mla_attention(absorbed, rotated, cache, step, block_table, width**-0.5, out)

        found = run_on_rows(backend, issue, padded(queries, padding), heads * self.rank)
        assert (found[live:] == UNTOUCHED).all()
        return found[:live]


# The lengths end on both sides of a page of 16 keys, and of a segment of 256.
@pytest.mark.parametrize(
    ("heads", "rank", "rotary", "lengths"), [(1, 5, 2, [1, 258]), (18, 21, 6, [2]), (20, 512, 64, [18])], ids=str
)
def test_mla_attention(backends, dtype, attention_tolerance, heads, rank, rotary, lengths):
    requests = MLARequests(heads, rank, rotary, lengths, dtype)
    whole = requests.attend(backends[0], requests.spans)
    torch.testing.assert_close(whole, requests.attend(REFERENCE, requests.spans), rtol=0, atol=attention_tolerance)
    tokens = [(row, range(position, position + 1)) for row, span in requests.spans for position in span]
    for backend in backends:
        assert_same_bits(torch.cat([requests.attend(backend, [token], 48) for token in tokens]), whole)
    # So many rows that a GPU takes the segments in a loop.
    assert_same_bits(requests.attend(backends[-1], requests.spans, 32, padding=62), whole)


def test_a_query_or_a_later_entry_that_is_nan_spoils_no_other_token(backends):
    requests = MLARequests(3, 21, 6, [5, 7], torch.float32)
    clean = requests.attend(backends[-1], requests.spans)
    requests.queries[0][1, 0, 0] = requests.entries[1][-1, 0] = torch.nan
    assert_only_spoilt(requests.attend(backends[-1], requests.spans), clean, [1, 7])
