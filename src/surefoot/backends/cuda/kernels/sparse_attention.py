"""Attention over a window and summaries. Axis 0 of the grid is the token, whose position alone fixes its tiles."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.rowwise import within
from surefoot.backends.cuda.kernels.summary_lookup import SIZES, history_rows, locate, summaries_seen, summary_places


@triton.jit
def _take_in(query, tile, wanted, exists, scale, peak, total, sums):
    scores = tl.dot(query, tl.trans(tile), input_precision="ieee") * scale
    scores = tl.where(wanted[None, :], tl.where(exists[None, :], scores, float("nan")), float("-inf"))
    highest = tl.maximum(peak, tl.max(scores, axis=1))
    weights, decay = tl.exp(scores - highest[:, None]), tl.exp(peak - highest)
    sums = tl.dot(weights.to(tile.dtype), tile, sums * decay[:, None], input_precision="ieee")
    return highest, total * decay + tl.sum(weights, axis=1), sums


@triton.jit(do_not_specialize=SIZES)
def sparse_attention(
    queries,
    queries_stride,
    queries_slice_stride,
    rows,
    rows_stride,
    recent,
    recent_stride,
    ring_rows,
    picks,
    picks_stride,
    sinks,
    scale,
    out,
    out_stride,
    out_slice_stride,
    keys,
    cache_blocks,
    block_table,
    block_table_stride,
    table_blocks,
    request_rows,
    request_rows_stride,
    query_starts,
    requests,
    positions,
    table_rows,
    RATIO: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PICKS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Axis 1 is a tile of heads."""
    token = tl.program_id(0)
    if token >= tl.load(query_starts + requests):
        return
    row, position, start, stop, known = locate(
        token, request_rows, request_rows_stride, query_starts, requests, positions, table_rows
    )
    heads, lanes = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS), tl.arange(0, BLOCK)[None, :]
    mask = (heads[:, None] < HEADS) & (lanes < WIDTH)
    cells = queries + token.to(tl.int64) * queries_stride + heads[:, None] * queries_slice_stride + lanes
    query = tl.load(cells, mask=mask, other=0.0).to(PRECISION)
    peak, total = tl.load(sinks + heads, mask=heads < HEADS, other=0.0), tl.full((TILE_HEADS,), 1.0, tl.float32)
    sums = tl.zeros((TILE_HEADS, BLOCK), tl.float32)

    end = position + 1 if CAUSAL else stop
    for first in range(tl.maximum(0, (end if CAUSAL else start) - WINDOW), end, TILE_KEYS):
        members = first + tl.arange(0, TILE_KEYS)
        sources = history_rows(
            rows, rows_stride, recent + row * recent_stride, ring_rows, token, position, start, members, WIDTH
        )
        recents = tl.load(sources[:, None] + lanes, mask=(members[:, None] < end) & (lanes < WIDTH), other=0.0)
        peak, total, sums = _take_in(
            query, recents.to(PRECISION), members < end, members < end, scale, peak, total, sums
        )
    if keys is not None:
        seen = summaries_seen(position, table_blocks, RATIO, BLOCK_SIZE)
        count = seen if picks is None else tl.minimum(seen, PICKS)
        for offset in range(0, count, TILE_KEYS):
            groups = offset + tl.arange(0, TILE_KEYS)
            wanted = groups < count
            if picks is not None:
                groups = tl.load(picks + token.to(tl.int64) * picks_stride + groups, mask=wanted, other=-1)
            places, exists = summary_places(
                groups,
                wanted & within(groups, seen),
                block_table + row * block_table_stride,
                table_blocks,
                cache_blocks,
                RATIO,
                BLOCK_SIZE,
            )
            tile = tl.load(keys + places[:, None] * WIDTH + lanes, mask=exists[:, None] & (lanes < WIDTH), other=0.0)
            peak, total, sums = _take_in(query, tile.to(PRECISION), wanted, exists, scale, peak, total, sums)
    results = sums / tl.where(known, total, float("nan"))[:, None]
    tl.store(out + token.to(tl.int64) * out_stride + heads[:, None] * out_slice_stride + lanes, results, mask=mask)
