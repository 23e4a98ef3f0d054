"""Attention over the paged cache, with one formula for prefill, decode and verify.

Keys come in segments fixed by absolute position. Each segment's softmax starts afresh, and the segments are merged in
order. With few tokens the segments have programs of their own so that the GPU is full, and `merge_segments` merges
them. With many, or past the segments that the workspace has `room` for, one program does the same in a loop. A segment
that a query cannot see leaves its bits as they were.

Latent attention is the case in which all heads share one cached entry: its first part is both key and value, and the
rest is a key for the `rotated` part of the query.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.rowwise import within

SEGMENT_KEYS = tl.constexpr(256)
# Stands in for minus infinity, whose differences are NaN.
_NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def _find_tile(query_starts, entries, TILE_TOKENS: tl.constexpr):
    """This program's request, its first token, and the end of the request's tokens.

    Request r's tiles are numbered from query_starts[r] // TILE_TOKENS + r, which leaves room for each partial tile.
    """
    tile, low, high = tl.program_id(0), tl.program_id(0) * 0, entries
    while high - low > 1:
        middle = (low + high) // 2
        at_or_before = tl.load(query_starts + middle) // TILE_TOKENS + middle <= tile
        low, high = tl.where(at_or_before, middle, low), tl.where(at_or_before, high, middle)
    start = tl.load(query_starts + low)
    return low, start + (tile - start // TILE_TOKENS - low) * TILE_TOKENS, tl.load(query_starts + low + 1)


@triton.jit
def _tile_rows(
    positions,
    first,
    end,
    segments,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    """For each row, which is a token and one of `GROUP` query heads that share a cached head: the keys that it sees."""
    rows = tl.arange(0, TILE_ROWS)
    tokens, heads = first + rows // GROUP, tl.program_id(1) * GROUP + rows % GROUP
    real = (rows < TILE_TOKENS * GROUP) & (tokens < end)
    own = tl.load(positions + tl.minimum(tokens, tl.minimum(first + TILE_TOKENS, end) - 1))
    stops = own + 1
    if not CAUSAL:
        stops = tl.maximum(stops, tl.load(positions + end - 1) + 1)
    starts = tl.zeros_like(own)
    if WINDOW is not None:
        starts, stops = tl.maximum(0, own - WINDOW + 1), tl.minimum(stops, own + WINDOW)
    # A row at a wild position sees nothing, which makes it 0 / 0.
    known = within(own, segments * SEGMENT_KEYS) & (stops <= segments * SEGMENT_KEYS)
    return tokens.to(tl.int64), heads, real, tl.where(known, starts, 0), tl.where(known, stops, 0)


@triton.jit
def _has_room(stops, room):
    """Whether this tile's segments have programs of their own."""
    return tl.maximum(1, tl.max(stops, axis=0)) <= room * SEGMENT_KEYS


@triton.jit
def _biases(states, profiles, profiles_stride, column, lags, RANK, EXTENT, BAND: tl.constexpr, TILE_KEYS: tl.constexpr):
    """One product covers every distance in the tile, and each row then picks its own.

    `column` of the profiles is that of the newest query and the first key. A row's lag is how much older its query is.
    """
    ranks, columns = tl.arange(0, states.shape[1])[:, None], column + tl.arange(0, BAND)[None, :]
    band = tl.load(
        profiles + ranks * profiles_stride + columns, mask=(ranks < RANK) & within(columns, EXTENT), other=0.0
    )
    by_distance = tl.dot(states, band.to(states.dtype), input_precision="ieee")
    return tl.gather(by_distance, lags[:, None] + tl.arange(0, TILE_KEYS)[None, :], 1)


@triton.jit
def _merge(peak, total, sums, segment_peak, segment_total, segment_sums):
    new_peak = tl.maximum(peak, segment_peak)
    decay, segment_decay = tl.exp(peak - new_peak), tl.exp(segment_peak - new_peak)
    merged = sums * decay[:, None] + segment_sums * segment_decay[:, None]
    return new_peak, total * decay + segment_total * segment_decay, merged


@triton.jit
def _nothing_yet(TILE_ROWS: tl.constexpr, WIDTH: tl.constexpr):
    peak = tl.full((TILE_ROWS,), _NO_PEAK, tl.float32)
    return peak, tl.zeros((TILE_ROWS,), tl.float32), tl.zeros((TILE_ROWS, WIDTH), tl.float32)


@triton.jit
def _partial_rows(partials, tokens, heads, segment, room, GROUP: tl.constexpr, WIDTH: tl.constexpr):
    """[tokens, heads, room, the sums and then the peak and the total]"""
    return partials + ((tokens * tl.num_programs(1) * GROUP + heads) * room + segment) * (WIDTH + 2)


@triton.jit(
    do_not_specialize=["cache_blocks", "cached_heads", "entries", "table_rows", "table_blocks", "segments", "room"]
)
def attend(
    queries,
    queries_stride,
    rotated,
    rotated_stride,
    rotated_slice_stride,
    keys,
    values,
    cache_blocks,
    cached_heads,
    request_rows,
    request_rows_stride,
    query_starts,
    entries,
    positions,
    block_table,
    block_table_stride,
    table_rows,
    table_blocks,
    scale,
    states,
    states_stride,
    profiles,
    profiles_stride,
    log_floor,
    log_alpha,
    out,
    out_stride,
    partials,
    segments,
    room,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANK_WIDTH: tl.constexpr,
    EXTENT: tl.constexpr,
    BAND: tl.constexpr,
):
    """The grid is tiles of queries, groups of heads, and programs that take turns at the segments."""
    entry, first, end = _find_tile(query_starts, entries, TILE_TOKENS)
    if first >= end:
        return
    tokens, heads, real, starts, stops = _tile_rows(
        positions, first, end, segments, CAUSAL, WINDOW, GROUP, TILE_TOKENS, TILE_ROWS
    )
    if _has_room(stops, room) == (partials is None):
        return
    first_key, end_key = tl.min(starts, axis=0), tl.max(stops, axis=0)
    lanes = tl.arange(0, WIDTH)[None, :]
    cells, mask = heads[:, None] * HEAD_DIM + lanes, real[:, None] & (lanes < HEAD_DIM)
    query = tl.load(queries + tokens[:, None] * queries_stride + cells, mask=mask, other=0.0).to(keys.dtype.element_ty)
    if rotated is not None:
        rotary_lanes = tl.arange(0, ROTARY_WIDTH)[None, :]
        rotated_rows = rotated + tokens[:, None] * rotated_stride + heads[:, None] * rotated_slice_stride
        rotated_query = tl.load(rotated_rows + rotary_lanes, mask=real[:, None] & (rotary_lanes < ROTARY), other=0.0)
        rotated_query = rotated_query.to(keys.dtype.element_ty)
    if states is not None:
        ranks = tl.arange(0, RANK_WIDTH)[None, :]
        state_rows = states + tokens[:, None] * states_stride + heads[:, None] * RANK
        state = tl.load(state_rows + ranks, mask=real[:, None] & (ranks < RANK), other=0.0).to(keys.dtype.element_ty)
        newest = tl.load(positions + first) + TILE_TOKENS - 1  # A request's positions are consecutive.
        lags = tl.maximum(0, TILE_TOKENS - 1 - tl.arange(0, TILE_ROWS) // GROUP)
        gains = 1 + log_alpha * tl.log(tl.maximum(1.0, (newest - lags + 1).to(tl.float32) / log_floor))
    row = tl.load(request_rows + entry * request_rows_stride).to(tl.int64)
    listed_end = tl.minimum(end_key, tl.where(within(row, table_rows), table_blocks * BLOCK_SIZE, 0))
    cached_head = tl.program_id(1) * cached_heads // tl.num_programs(1)

    peak, total, sums = _nothing_yet(TILE_ROWS, WIDTH)
    for segment in range(
        first_key // SEGMENT_KEYS + tl.program_id(2), tl.cdiv(end_key, SEGMENT_KEYS), tl.num_programs(2)
    ):
        own_peak, own_total, own_sums = _nothing_yet(TILE_ROWS, WIDTH)
        begin = segment * SEGMENT_KEYS
        if WINDOW is not None:
            begin = tl.maximum(begin, first_key // TILE_KEYS * TILE_KEYS)
        for offset in range(begin, tl.minimum((segment + 1) * SEGMENT_KEYS, end_key), TILE_KEYS):
            places = offset + tl.arange(0, TILE_KEYS)
            listed = (places >= first_key) & (places < listed_end)
            blocks = tl.load(block_table + row * block_table_stride + places // BLOCK_SIZE, mask=listed, other=-1)
            known, slots = within(blocks, cache_blocks), blocks.to(tl.int64) * BLOCK_SIZE + places % BLOCK_SIZE
            cached = (slots[:, None] * cached_heads + cached_head) * (HEAD_DIM + ROTARY)
            cached_mask = known[:, None] & (lanes < HEAD_DIM)
            key_tile = tl.load(keys + cached + lanes, mask=cached_mask, other=0.0)
            scores = tl.dot(query, tl.trans(key_tile), input_precision="ieee")
            if rotated is None:
                value_tile = tl.load(values + cached + lanes, mask=cached_mask, other=0.0)
            else:
                value_tile, rotary_mask = key_tile, known[:, None] & (rotary_lanes < ROTARY)
                rotated_keys = tl.load(keys + cached + HEAD_DIM + rotary_lanes, mask=rotary_mask, other=0.0)
                scores = tl.dot(rotated_query, tl.trans(rotated_keys), scores, input_precision="ieee")
            scores *= scale
            if states is not None:
                column = EXTENT - 1 - newest + offset
                if column + BAND > 0:
                    scores += _biases(state, profiles, profiles_stride, column, lags, RANK, EXTENT, BAND, TILE_KEYS)
                scores *= gains[:, None]
            seen = (places[None, :] >= starts[:, None]) & (places[None, :] < stops[:, None])
            scores = tl.where(seen, tl.where(known[None, :], scores, float("nan")), float("-inf"))
            new_peak = tl.maximum(own_peak, tl.max(scores, axis=1))
            weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(own_peak - new_peak)
            own_sums = tl.dot(
                weights.to(value_tile.dtype), value_tile, own_sums * decay[:, None], input_precision="ieee"
            )
            own_peak, own_total = new_peak, own_total * decay + tl.sum(weights, axis=1)
        if partials is None:
            peak, total, sums = _merge(peak, total, sums, own_peak, own_total, own_sums)
        else:
            partial = _partial_rows(partials, tokens, heads, segment, room, GROUP, WIDTH)
            tl.store(partial[:, None] + lanes, own_sums, mask=real[:, None])
            tl.store(partial + WIDTH, own_peak, mask=real)
            tl.store(partial + WIDTH + 1, own_total, mask=real)
    if partials is None:
        tl.store(out + tokens[:, None] * out_stride + cells, sums / total[:, None], mask=mask)


@triton.jit(do_not_specialize=["entries", "segments", "room"])
def merge_segments(
    query_starts,
    entries,
    positions,
    out,
    out_stride,
    partials,
    segments,
    room,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    _, first, end = _find_tile(query_starts, entries, TILE_TOKENS)
    if first >= end:
        return
    tokens, heads, real, starts, stops = _tile_rows(
        positions, first, end, segments, CAUSAL, WINDOW, GROUP, TILE_TOKENS, TILE_ROWS
    )
    if ~_has_room(stops, room):
        return
    lanes = tl.arange(0, WIDTH)[None, :]
    peak, total, sums = _nothing_yet(TILE_ROWS, WIDTH)
    for segment in range(tl.min(starts, axis=0) // SEGMENT_KEYS, tl.cdiv(tl.max(stops, axis=0), SEGMENT_KEYS)):
        partial = _partial_rows(partials, tokens, heads, segment, room, GROUP, WIDTH)
        own_sums = tl.load(partial[:, None] + lanes, mask=real[:, None], other=0.0)
        own_peak = tl.load(partial + WIDTH, mask=real, other=0.0)
        own_total = tl.load(partial + WIDTH + 1, mask=real, other=1.0)
        peak, total, sums = _merge(peak, total, sums, own_peak, own_total, own_sums)
    cells = tokens[:, None] * out_stride + heads[:, None] * HEAD_DIM + lanes
    tl.store(out + cells, sums / total[:, None], mask=real[:, None] & (lanes < HEAD_DIM))
