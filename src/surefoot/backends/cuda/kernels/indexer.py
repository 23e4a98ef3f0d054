"""Scores each token's summaries, and lists the best. Axis 0 of the grid is the token."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.ranking import find_cut, make_cut
from surefoot.backends.cuda.kernels.summary_lookup import SIZES, locate, summaries_seen, summary_places


@triton.jit(do_not_specialize=SIZES)
def score_summaries(
    queries,
    queries_stride,
    queries_slice_stride,
    weights,
    weights_stride,
    scores,
    scores_stride,
    first_token,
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
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The programs of axis 1 take turns at the tiles."""
    token = first_token + tl.program_id(0)
    if token >= tl.load(query_starts + requests):
        return
    row, position, _, _, _ = locate(
        token, request_rows, request_rows_stride, query_starts, requests, positions, table_rows
    )
    seen = summaries_seen(position, table_blocks, RATIO, BLOCK_SIZE)
    if seen <= PICKS:
        return
    heads, lanes = tl.arange(0, TILE_HEADS), tl.arange(0, BLOCK)[None, :]
    cells = queries + token.to(tl.int64) * queries_stride + heads[:, None] * queries_slice_stride + lanes
    query = tl.load(cells, mask=(heads[:, None] < HEADS) & (lanes < WIDTH), other=0.0).to(keys.dtype.element_ty)
    weight = tl.load(weights + token.to(tl.int64) * weights_stride + heads, mask=heads < HEADS, other=0.0)
    for first in range(tl.program_id(1) * TILE_KEYS, seen, tl.num_programs(1) * TILE_KEYS):
        groups = first + tl.arange(0, TILE_KEYS)
        places, exists = summary_places(
            groups, groups < seen, block_table + row * block_table_stride, table_blocks, cache_blocks, RATIO, BLOCK_SIZE
        )
        tile = tl.load(keys + places[:, None] * WIDTH + lanes, mask=exists[:, None] & (lanes < WIDTH), other=0.0)
        products = tl.dot(query, tl.trans(tile), input_precision="ieee")
        sums = tl.sum(tl.where(products < 0.0, 0.0, products) * weight[:, None], axis=0)
        # NaN has no rank. It wins, so that it reaches the token's result.
        sums = tl.where(sums == sums, sums, float("inf"))
        tl.store(scores + tl.program_id(0).to(tl.int64) * scores_stride + groups, sums, mask=groups < seen)


@triton.jit(do_not_specialize=SIZES)
def pick_best(
    scores,
    scores_stride,
    picks,
    picks_stride,
    first_token,
    table_blocks,
    query_starts,
    requests,
    positions,
    RATIO: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = first_token + tl.program_id(0)
    if token >= tl.load(query_starts + requests):
        return
    seen = summaries_seen(tl.load(positions + token), table_blocks, RATIO, BLOCK_SIZE)
    own_scores = scores + tl.program_id(0).to(tl.int64) * scores_stride
    own_picks = picks + token.to(tl.int64) * picks_stride
    if seen <= PICKS:
        for offset in range(0, seen, BLOCK):
            every = offset + tl.arange(0, BLOCK)
            tl.store(own_picks + every, every, mask=every < seen)
        return
    cut, ties_left = find_cut(own_scores, PICKS, seen, BLOCK)
    listed = tl.full((), 0, tl.int32)
    for first in range(0, seen, BLOCK):
        groups = first + tl.arange(0, BLOCK)
        kept, ties_left = make_cut(
            tl.load(own_scores + groups, mask=groups < seen, other=float("-inf")), cut, ties_left
        )
        tl.store(own_picks + listed + tl.cumsum(kept.to(tl.int32), axis=0) - 1, groups, mask=kept)
        listed += tl.sum(kept.to(tl.int32), axis=0)
