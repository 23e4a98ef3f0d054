"""Rotates queries and keys by their positions, and writes the cache. Axis 0 of the grid is the token."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.rowwise import overwrite, within


@triton.jit
def _rotate(
    vector,
    rope_table,
    table_rows,
    position,
    PAIRS: tl.constexpr,
    START: tl.constexpr,
    ROTARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """If there is a table, rotates ROTARY of the vector's elements from START on, in place. Returns them all."""
    lanes = tl.arange(0, BLOCK)
    own = tl.load(vector + lanes, mask=lanes < WIDTH, other=0.0)
    if rope_table is not None:
        half: tl.constexpr = ROTARY // 2
        places = lanes - START
        turns = within(places, ROTARY)
        if PAIRS:
            leads, angles, distance = places % 2 == 0, places // 2, 1
        else:
            leads, angles, distance = places < half, places % half, half
        known = within(places, tl.where(within(position, table_rows), ROTARY, 0))
        cosines = tl.load(rope_table + position.to(tl.int64) * ROTARY + angles, mask=known, other=float("nan"))
        sines = tl.load(rope_table + position.to(tl.int64) * ROTARY + half + angles, mask=known, other=float("nan"))
        crossed = tl.load(vector + tl.where(leads, lanes + distance, lanes - distance), mask=turns, other=0.0) * sines
        own = tl.where(turns, tl.where(leads, own * cosines - crossed, own * cosines + crossed), own)
        overwrite(vector + lanes, own, turns)
    return lanes, own


@triton.jit(do_not_specialize=["table_rows", "cache_slots"])
def rope_cache(
    qkv,
    qkv_stride,
    rope_table,
    table_rows,
    keys,
    values,
    cache_slots,
    positions,
    slots,
    live_tokens,
    QUERY_HEADS: tl.constexpr,
    CACHED_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Axis 1 is a head of the queries or the keys. A key's program also writes the value."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(live_tokens):
        return
    source = qkv + row * qkv_stride + head * HEAD_DIM
    lanes, rotated = _rotate(
        source, rope_table, table_rows, tl.load(positions + row), False, 0, ROTARY, HEAD_DIM, BLOCK
    )
    slot = tl.load(slots + row).to(tl.int64)
    if (head >= QUERY_HEADS) & within(slot, cache_slots):
        place, mask = (slot * CACHED_HEADS + head - QUERY_HEADS) * HEAD_DIM + lanes, lanes < HEAD_DIM
        value = tl.load(source + CACHED_HEADS * HEAD_DIM + lanes, mask=mask, other=0.0)
        tl.store(keys + place, rotated.to(keys.dtype.element_ty), mask=mask)
        tl.store(values + place, value.to(values.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["table_rows", "cache_slots"])
def rope_latent(
    queries,
    queries_stride,
    queries_slice_stride,
    entries,
    entries_stride,
    rope_table,
    table_rows,
    keys,
    cache_slots,
    positions,
    slots,
    live_tokens,
    PAIRS: tl.constexpr,
    ROTARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTARY_BLOCK: tl.constexpr,
):
    """Axis 1 is a head of the queries, and after them the entry."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(live_tokens):
        return
    position = tl.load(positions + row)
    if head < tl.num_programs(1) - 1:
        query = queries + row * queries_stride + head * queries_slice_stride
        _rotate(query, rope_table, table_rows, position, PAIRS, 0, ROTARY, ROTARY, ROTARY_BLOCK)
    else:
        entry, slot = entries + row * entries_stride, tl.load(slots + row).to(tl.int64)
        lanes, rotated = _rotate(entry, rope_table, table_rows, position, PAIRS, WIDTH - ROTARY, ROTARY, WIDTH, BLOCK)
        if within(slot, cache_slots):
            tl.store(keys + slot * WIDTH + lanes, rotated.to(keys.dtype.element_ty), mask=lanes < WIDTH)
