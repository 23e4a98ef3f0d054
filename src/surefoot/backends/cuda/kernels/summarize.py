"""Keeps a request's recent rows, and pools groups of them into summaries. Axis 0 of the grid is the token."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.rowwise import overwrite, within
from surefoot.backends.cuda.kernels.summary_lookup import SIZES, history_rows, locate, summary_places


@triton.jit
def _turned(vector, rope_table, rope_rows, position, direction, WIDTH: tl.constexpr, ROTARY: tl.constexpr):
    """With the pairs of its last ROTARY elements rotated."""
    pairs: tl.constexpr = vector.shape[0] // 2
    evens, odds = tl.split(tl.reshape(vector, (pairs, 2)))
    angles = tl.arange(0, pairs) - (WIDTH - ROTARY) // 2
    turns, cells = within(angles, ROTARY // 2), rope_table + position.to(tl.int64) * ROTARY + angles
    known = within(angles, tl.where(within(position, rope_rows), ROTARY // 2, 0))
    cosines = tl.where(turns, tl.load(cells, mask=known, other=float("nan")), 1.0)
    sines = tl.load(cells + ROTARY // 2, mask=known, other=0.0) * direction
    return tl.interleave(evens * cosines - odds * sines, odds * cosines + evens * sines)


@triton.jit(do_not_specialize=SIZES)
def rotate_pairs(
    heads,
    heads_stride,
    heads_slice_stride,
    rope_table,
    rope_rows,
    direction,
    positions,
    live_tokens,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Axis 1 is a head."""
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if token < tl.load(live_tokens):
        cells = heads + token * heads_stride + tl.program_id(1) * heads_slice_stride + lanes
        head, position = tl.load(cells, mask=lanes < WIDTH, other=0.0), tl.load(positions + token)
        overwrite(cells, _turned(head, rope_table, rope_rows, position, direction, WIDTH, WIDTH), lanes < WIDTH)


@triton.jit(do_not_specialize=SIZES)
def remember(
    rows,
    rows_stride,
    recent,
    recent_stride,
    ring_rows,
    request_rows,
    request_rows_stride,
    query_starts,
    requests,
    positions,
    table_rows,
    live_tokens,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0)
    if token >= tl.load(live_tokens):
        return
    row, position, _, stop, known = locate(
        token, request_rows, request_rows_stride, query_starts, requests, positions, table_rows
    )
    if known & (position >= stop - ring_rows):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(rows + token.to(tl.int64) * rows_stride + columns, mask=columns < WIDTH)
        tl.store(recent + row * recent_stride + position % ring_rows * WIDTH + columns, values, mask=columns < WIDTH)


@triton.jit(do_not_specialize=[*SIZES, "rows_stride", "recent_stride"])
def summarize(
    rows,
    rows_stride,
    recent,
    recent_stride,
    ring_rows,
    bias,
    norm,
    epsilon,
    rope_table,
    rope_rows,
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
    GATES: tl.constexpr,
    ROTARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0)
    if token >= tl.load(query_starts + requests):
        return
    row, position, start, _, known = locate(
        token, request_rows, request_rows_stride, query_starts, requests, positions, table_rows
    )
    if (position + 1) % RATIO != 0:
        return
    lanes, opening = tl.arange(0, BLOCK), position + 1 - RATIO
    real = lanes < WIDTH
    ring = recent + row * recent_stride
    peak = tl.full((BLOCK,), -1e30, tl.float32)
    total, sums = tl.zeros_like(peak), tl.zeros_like(peak)
    for member in range(tl.maximum(0, opening - (GATES // WIDTH - 1) * RATIO), position + 1):
        columns = tl.where(member < opening, 0, GATES - WIDTH) + lanes
        cells = history_rows(rows, rows_stride, ring, ring_rows, token, position, start, member, 2 * GATES) + columns
        gates = tl.load(cells + GATES, mask=real, other=0.0)
        gates += tl.load(bias + member % RATIO * GATES + columns, mask=real, other=0.0)
        highest = tl.maximum(peak, gates)
        decay, weight = tl.exp(peak - highest), tl.exp(gates - highest)
        sums = sums * decay + weight * tl.load(cells, mask=real, other=0.0)
        peak, total = highest, total * decay + weight
    pooled = sums / total
    pooled *= 1.0 / tl.sqrt_rn(tl.sum(pooled * pooled, axis=0) / WIDTH + epsilon)
    pooled *= tl.load(norm + lanes, mask=real, other=0.0)
    summary = _turned(pooled, rope_table, rope_rows, opening, 1.0, WIDTH, ROTARY)
    place, exists = summary_places(
        opening // RATIO, known, block_table + row * block_table_stride, table_blocks, cache_blocks, RATIO, BLOCK_SIZE
    )
    if exists:
        tl.store(keys + place * WIDTH + lanes, summary.to(keys.dtype.element_ty), mask=real)
