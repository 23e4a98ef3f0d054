"""Finds a token's request, its recent rows and its summaries."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.rowwise import within

_SEARCHED = tl.constexpr(128)
SIZES = ["requests", "table_rows", "table_blocks", "cache_blocks", "first_token", "rope_rows"]


@triton.jit
def locate(token, request_rows, request_rows_stride, query_starts, requests, positions, table_rows):
    """A live token's row in the table, its position, and the range of its request's positions in this step."""
    entry = requests + token * 0
    for first in range(0, requests, _SEARCHED):
        entries = first + tl.arange(0, _SEARCHED)
        ends = tl.load(query_starts + 1 + entries, mask=entries < requests, other=0)
        entry = tl.minimum(entry, tl.min(tl.where(ends > token, entries, requests - 1), axis=0))
    row, position = tl.load(request_rows + entry * request_rows_stride).to(tl.int64), tl.load(positions + token)
    start, stop = tl.load(query_starts + entry), tl.load(query_starts + entry + 1)
    # A wild row or position is made harmless here, and `known` then spoils the token's result.
    known = within(row, table_rows) & (position >= token - start)
    position = tl.where(known, position, token - start)
    return tl.where(known, row, 0), position, position - (token - start), position + (stop - token), known


@triton.jit
def history_rows(rows, rows_stride, ring, ring_rows, token, position, start, wanted, WIDTH: tl.constexpr):
    """Where the rows of the `wanted` positions begin."""
    fresh = rows + (token + wanted - position).to(tl.int64) * rows_stride
    return tl.where(wanted >= start, fresh, ring + wanted % ring_rows * WIDTH)


@triton.jit
def summary_places(groups, wanted, blocks, table_blocks, cache_blocks, RATIO: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """The places of these summaries in the cache, and which of those exist."""
    last = (groups + 1) * RATIO - 1
    block = tl.load(blocks + last // BLOCK_SIZE, mask=wanted & within(last, table_blocks * BLOCK_SIZE), other=-1)
    each: tl.constexpr = (BLOCK_SIZE + RATIO - 1) // RATIO
    return block.to(tl.int64) * each + last % BLOCK_SIZE // RATIO, within(block, cache_blocks)


@triton.jit
def summaries_seen(position, table_blocks, RATIO: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    return tl.minimum(position + 1, table_blocks * BLOCK_SIZE) // RATIO
