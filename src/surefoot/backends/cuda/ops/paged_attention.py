"""Attention over the paged KV cache, with one formula for prefill, decode and verify.

Keys come in segments fixed by absolute position. Each segment's softmax starts afresh, and the segments are merged in
order. With few tokens the segments have programs of their own so that the GPU is full, and `merge_segments` merges
them. With many, or past the segments that the workspace has `room` for, one program does the same in a loop. A segment
that a query cannot see leaves its bits as they were.

MLA is the case in which all heads share one cached entry: its first part is both key and value, and the rest is a key
for the `rotated` part of the query.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.common import overwrite, within
from surefoot.backends.cuda.launch import SMALLEST_TILE, Launcher, require_rows_for_gemm, require_shape, tile_side
from surefoot.backends.cuda.ops.norm import norm_head
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.paged_attention import AttentionMask, HeadNorms, KVCache, RelativeBias

_SEGMENT_KEYS = tl.constexpr(256)
# Stands in for minus infinity, whose differences are NaN.
_NO_PEAK = tl.constexpr(-1e30)
_CODE_OFFSET = tl.constexpr((127 - 7) << 3)  # From the exponent of e4m3 to that of float32.
_LEAST_SCALE_BITS = tl.constexpr((127 - 48) << 23)
_NAN_BITS = tl.constexpr(0x7FC00000)
_ATTENTION_ROWS = 32
_KEY_TILE_BYTES = 16384
_FEW_TOKENS = 64
_SEGMENT_PROGRAMS = 16


@triton.jit
def rotate(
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
        rotates = within(places, ROTARY)
        if PAIRS:
            leads, angles, distance = places % 2 == 0, places // 2, 1
        else:
            leads, angles, distance = places < half, places % half, half
        known = within(places, tl.where(within(position, table_rows), ROTARY, 0))
        cosines = tl.load(rope_table + position.to(tl.int64) * ROTARY + angles, mask=known, other=float("nan"))
        sines = tl.load(rope_table + position.to(tl.int64) * ROTARY + half + angles, mask=known, other=float("nan"))
        crossed = tl.load(vector + tl.where(leads, lanes + distance, lanes - distance), mask=rotates, other=0.0) * sines
        own = tl.where(rotates, tl.where(leads, own * cosines - crossed, own * cosines + crossed), own)
        overwrite(vector + lanes, own, rotates)
    return lanes, own


@triton.jit
def store_head(places, head, mask, scales, scale_index):
    """With `scales` it follows `to_fp8`, in integers, as older GPUs have no e4m3. The head is zero outside the mask."""
    if scales is None:
        tl.store(places, head.to(places.dtype.element_ty), mask=mask)
    else:
        bits = head.to(tl.int32, bitcast=True)
        peak = tl.max(bits & 0x7FFFFFFF, axis=0).to(tl.float32, bitcast=True)  # NaN has the highest bits.
        scale = (peak * (1 / 448)).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        scale = _rounded(tl.minimum(tl.maximum(scale, _LEAST_SCALE_BITS), _NAN_BITS), 16)
        ratios = tl.div_rn(tl.abs(head), (scale << 16).to(tl.float32, bitcast=True))
        ratios = tl.minimum(tl.where(ratios > 2.0**-6, ratios, 2.0**-6), 448.0)
        codes = (_rounded(ratios.to(tl.int32, bitcast=True), 20) - _CODE_OFFSET) | (bits >> 24 & 0x80)
        tl.store(places, codes.to(tl.uint8), mask=mask)
        tl.store(scales + scale_index, scale.to(tl.int16).to(tl.bfloat16, bitcast=True))


@triton.jit
def _rounded(bits, PLACES: tl.constexpr):
    """Shifts right, with ties to even."""
    return (bits + ((1 << PLACES - 1) - 1) + (bits >> PLACES & 1)) >> PLACES


@triton.jit
def _load_heads(places, mask, scales, scale_indexes, known):
    """A tile of keys or values. FP8 is widened to float16."""
    if scales is None:
        tile = tl.load(places, mask=mask, other=0.0)
    else:
        codes = tl.load(places, mask=mask, other=0).to(tl.int32)
        floats = (((codes & 0x7F) + _CODE_OFFSET) << 20 | (codes >> 7) << 31).to(tl.float32, bitcast=True)
        own = tl.load(scales + scale_indexes, mask=known, other=0.0).to(tl.float32)
        tile = tl.where(mask, floats * own[:, None], 0.0).to(tl.float16)
    return tile


@triton.jit(do_not_specialize=["table_rows"])
def rope(
    heads,
    heads_stride,
    heads_slice_stride,
    rope_table,
    table_rows,
    positions,
    live_tokens,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Axis 1 is a head."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live_tokens):
        head = heads + row * heads_stride + tl.program_id(1) * heads_slice_stride
        rotate(head, rope_table, table_rows, tl.load(positions + row), False, 0, ROTARY, ROTARY, BLOCK)


@triton.jit
def _norm_with_any(head, weight, epsilon, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr):
    if weight is not None:
        norm_head(head, weight, epsilon, HEAD_DIM, BLOCK)
        tl.debug_barrier()  # Other threads read what this one wrote.


@triton.jit(do_not_specialize=["qkv_stride", "table_rows", "cache_slots", "query_heads", "cached_heads"])
def rope_cache(
    qkv,
    qkv_stride,
    query_weight,
    key_weight,
    value_weight,
    epsilon,
    rope_table,
    table_rows,
    keys,
    values,
    scales,
    cache_slots,
    positions,
    slots,
    live_tokens,
    query_heads,
    cached_heads,
    HEAD_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Axis 1 is a head of the queries or the keys. A key's program also writes the value."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(live_tokens):
        return
    source = qkv + row * qkv_stride + head * HEAD_DIM
    if head < query_heads:
        _norm_with_any(source, query_weight, epsilon, HEAD_DIM, BLOCK)
    else:
        _norm_with_any(source, key_weight, epsilon, HEAD_DIM, BLOCK)
        _norm_with_any(source + cached_heads * HEAD_DIM, value_weight, epsilon, HEAD_DIM, BLOCK)
    lanes, rotated = rotate(source, rope_table, table_rows, tl.load(positions + row), False, 0, ROTARY, HEAD_DIM, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    if (head >= query_heads) & within(slot, cache_slots):
        entry = slot * cached_heads + head - query_heads
        place, mask = entry * HEAD_DIM + lanes, lanes < HEAD_DIM
        value = tl.load(source + cached_heads * HEAD_DIM + lanes, mask=mask, other=0.0)
        store_head(keys + place, rotated, mask, scales, 2 * entry)
        store_head(values + place, value, mask, scales, 2 * entry + 1)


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
    last_keys,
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
    nearest = tl.minimum(tokens, tl.minimum(first + TILE_TOKENS, end) - 1)
    own = tl.load(positions + nearest)
    stops = own + 1
    if not CAUSAL:
        stops = tl.maximum(stops, tl.load(positions + end - 1) + 1)
    starts = tl.zeros_like(own)
    if WINDOW is not None:
        starts, stops = tl.maximum(0, own - WINDOW + 1), tl.minimum(stops, own + WINDOW)
    if last_keys is not None:
        stops = tl.load(last_keys + nearest) + 1
    # A row at a wild position sees nothing, which makes it 0 / 0.
    known = within(own, segments * _SEGMENT_KEYS) & (stops <= segments * _SEGMENT_KEYS)
    return tokens.to(tl.int64), heads, real, tl.where(known, starts, 0), tl.where(known, stops, 0)


@triton.jit
def _has_room(stops, room):
    """Whether this tile's segments have programs of their own."""
    return tl.maximum(1, tl.max(stops, axis=0)) <= room * _SEGMENT_KEYS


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
def _normalized(peak, total, sums, sinks, heads):
    if sinks is not None:  # A row that has seen nothing stays 0 / 0.
        total = tl.where(total > 0, total + tl.exp(tl.load(sinks + heads) - peak), total)
    return sums / total[:, None]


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
def paged_attention(
    queries,
    queries_stride,
    rotated,
    rotated_stride,
    rotated_slice_stride,
    keys,
    values,
    scales,
    cache_blocks,
    cached_heads,
    request_rows,
    request_rows_stride,
    query_starts,
    entries,
    positions,
    last_keys,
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
    sinks,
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
        positions, last_keys, first, end, segments, CAUSAL, WINDOW, GROUP, TILE_TOKENS, TILE_ROWS
    )
    if _has_room(stops, room) == (partials is None):
        return
    first_key, end_key = tl.min(starts, axis=0), tl.max(stops, axis=0)
    factor: tl.constexpr = keys.dtype.element_ty if scales is None else tl.float16
    lanes = tl.arange(0, WIDTH)[None, :]
    cells, mask = heads[:, None] * HEAD_DIM + lanes, real[:, None] & (lanes < HEAD_DIM)
    query = tl.load(queries + tokens[:, None] * queries_stride + cells, mask=mask, other=0.0).to(factor)
    if rotated is not None:
        rotary_lanes = tl.arange(0, ROTARY_WIDTH)[None, :]
        rotated_rows = rotated + tokens[:, None] * rotated_stride + heads[:, None] * rotated_slice_stride
        rotated_query = tl.load(rotated_rows + rotary_lanes, mask=real[:, None] & (rotary_lanes < ROTARY), other=0.0)
        rotated_query = rotated_query.to(factor)
    if states is not None:
        ranks = tl.arange(0, RANK_WIDTH)[None, :]
        state_rows = states + tokens[:, None] * states_stride + heads[:, None] * RANK
        state = tl.load(state_rows + ranks, mask=real[:, None] & (ranks < RANK), other=0.0).to(factor)
        newest = tl.load(positions + first) + TILE_TOKENS - 1  # A request's positions are consecutive.
        lags = tl.maximum(0, TILE_TOKENS - 1 - tl.arange(0, TILE_ROWS) // GROUP)
        gains = 1 + log_alpha * tl.log(tl.maximum(1.0, (newest - lags + 1).to(tl.float32) / log_floor))
    row = tl.load(request_rows + entry * request_rows_stride).to(tl.int64)
    listed_end = tl.minimum(end_key, tl.where(within(row, table_rows), table_blocks * BLOCK_SIZE, 0))
    cached_head = tl.program_id(1) * cached_heads // tl.num_programs(1)

    peak, total, sums = _nothing_yet(TILE_ROWS, WIDTH)
    for segment in range(
        first_key // _SEGMENT_KEYS + tl.program_id(2), tl.cdiv(end_key, _SEGMENT_KEYS), tl.num_programs(2)
    ):
        own_peak, own_total, own_sums = _nothing_yet(TILE_ROWS, WIDTH)
        begin = segment * _SEGMENT_KEYS
        if WINDOW is not None:
            begin = tl.maximum(begin, first_key // TILE_KEYS * TILE_KEYS)
        for offset in range(begin, tl.minimum((segment + 1) * _SEGMENT_KEYS, end_key), TILE_KEYS):
            places = offset + tl.arange(0, TILE_KEYS)
            listed = (places >= first_key) & (places < listed_end)
            blocks = tl.load(block_table + row * block_table_stride + places // BLOCK_SIZE, mask=listed, other=-1)
            known, slots = within(blocks, cache_blocks), blocks.to(tl.int64) * BLOCK_SIZE + places % BLOCK_SIZE
            held = slots * cached_heads + cached_head
            cached, key_scales = held[:, None] * (HEAD_DIM + ROTARY), held * (2 if rotated is None else 1)
            cached_mask = known[:, None] & (lanes < HEAD_DIM)
            key_tile = _load_heads(keys + cached + lanes, cached_mask, scales, key_scales, known)
            scores = tl.dot(query, tl.trans(key_tile), input_precision="ieee")
            if rotated is None:
                value_tile = _load_heads(values + cached + lanes, cached_mask, scales, key_scales + 1, known)
            else:
                value_tile, rotary_mask = key_tile, known[:, None] & (rotary_lanes < ROTARY)
                rotated_keys = _load_heads(
                    keys + cached + HEAD_DIM + rotary_lanes, rotary_mask, scales, key_scales, known
                )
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
        tl.store(out + tokens[:, None] * out_stride + cells, _normalized(peak, total, sums, sinks, heads), mask=mask)


@triton.jit(do_not_specialize=["entries", "segments", "room"])
def merge_segments(
    query_starts,
    entries,
    positions,
    last_keys,
    sinks,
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
        positions, last_keys, first, end, segments, CAUSAL, WINDOW, GROUP, TILE_TOKENS, TILE_ROWS
    )
    if ~_has_room(stops, room):
        return
    lanes = tl.arange(0, WIDTH)[None, :]
    peak, total, sums = _nothing_yet(TILE_ROWS, WIDTH)
    for segment in range(tl.min(starts, axis=0) // _SEGMENT_KEYS, tl.cdiv(tl.max(stops, axis=0), _SEGMENT_KEYS)):
        partial = _partial_rows(partials, tokens, heads, segment, room, GROUP, WIDTH)
        own_sums = tl.load(partial[:, None] + lanes, mask=real[:, None], other=0.0)
        own_peak = tl.load(partial + WIDTH, mask=real, other=0.0)
        own_total = tl.load(partial + WIDTH + 1, mask=real, other=1.0)
        peak, total, sums = _merge(peak, total, sums, own_peak, own_total, own_sums)
    cells = tokens[:, None] * out_stride + heads[:, None] * HEAD_DIM + lanes
    tl.store(out + cells, _normalized(peak, total, sums, sinks, heads), mask=real[:, None] & (lanes < HEAD_DIM))


class AttentionLauncher(Launcher):
    def _attend(
        self,
        queries: Tensor,
        rotated: Tensor | None,
        cache: KVCache,
        step: InputBatch,
        block_table: Tensor,
        scale: float,
        mask: AttentionMask,
        out: Tensor,
        tile: dict[str, int],
        bias: RelativeBias | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        cache_blocks, block_size, cached_heads, key_width = cache.keys.shape
        heads, entries = queries.shape[1] // tile["HEAD_DIM"], len(step.request_rows)
        width, rotary = tile_side(tile["HEAD_DIM"]), key_width - tile["HEAD_DIM"]
        segments = cdiv(block_table.shape[1] * block_size, _SEGMENT_KEYS.value)
        # The segments whose sums the workspace can hold for every token. A long context may have more.
        room = min(segments, len(self._workspace) // (len(queries) * heads * (width + 2)))
        if room < 2 or len(queries) > _FEW_TOKENS:
            room = 0
        tile_keys = max(SMALLEST_TILE, min(64, _KEY_TILE_BYTES // (width * max(2, cache.keys.element_size()))))
        grid = (len(queries) // tile["TILE_TOKENS"] + entries, heads // tile["GROUP"])
        shared = {"entries": entries, "out": out, "segments": segments, "room": room, **tile}
        shared |= {"CAUSAL": mask.causal, "WINDOW": mask.window, "WIDTH": width, "sinks": sinks}
        shared["last_keys"] = mask.last_keys

        def launch(programs: int, partials: Tensor | None) -> None:
            self._launch(
                paged_attention,
                (*grid, programs),
                cache,
                step,
                queries=queries,
                rotated=rotated,
                cache_blocks=cache_blocks,
                cached_heads=cached_heads,
                block_table=block_table,
                table_rows=len(block_table),
                table_blocks=block_table.shape[1],
                scale=scale,
                partials=partials,
                BLOCK_SIZE=block_size,
                TILE_KEYS=tile_keys,
                ROTARY=rotary,
                ROTARY_WIDTH=tile_side(rotary),
                warps=8 if width > 128 else 4,
                stages=2,
                **_relative(bias, tile_keys + tile["TILE_TOKENS"] - 1),
                **shared,
            )

        if room:
            launch(min(room, _SEGMENT_PROGRAMS), self._workspace)
            self._launch(merge_segments, grid, step, partials=self._workspace, **shared)
        if room < segments:
            launch(1, None)


class PagedAttentionOps(AttentionLauncher):
    def rope(self, heads: Tensor, rope_table: Tensor, step: InputBatch) -> None:
        self._launch(rope, heads.shape[:2], step, heads=heads, **_angles(rope_table, heads.shape[2]))

    def rope_cache(
        self, qkv: Tensor, rope_table: Tensor | None, cache: KVCache, step: InputBatch, norms: HeadNorms | None = None
    ) -> None:
        _, _, cached_heads, head_dim = cache.keys.shape
        norms = norms or HeadNorms(0.0)
        for name, weight in zip(norms._fields[1:], norms[1:], strict=True):
            require_shape(name, weight, head_dim)
        query_heads = qkv.shape[1] // head_dim - 2 * cached_heads
        self._launch(
            rope_cache,
            (len(qkv), query_heads + cached_heads),
            cache,
            step,
            qkv=qkv,
            query_heads=query_heads,
            cached_heads=cached_heads,
            HEAD_DIM=head_dim,
            **norms._asdict(),
            **rotation(rope_table, cache),
        )

    def paged_attention(
        self,
        queries: Tensor,
        cache: KVCache,
        step: InputBatch,
        block_table: Tensor,
        scale: float,
        mask: AttentionMask,
        out: Tensor,
        bias: RelativeBias | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        require_rows_for_gemm(out, *queries.shape)
        _, _, cached_heads, head_dim = cache.keys.shape
        heads = queries.shape[1] // head_dim
        # A tile's height decides the order of its sums, so it must not follow the number of heads that a rank has.
        group = largest_divisor(heads // cached_heads, _ATTENTION_ROWS)
        tile = {
            "GROUP": group,
            "HEAD_DIM": head_dim,
            "TILE_TOKENS": _ATTENTION_ROWS // group,
            "TILE_ROWS": _ATTENTION_ROWS,
        }
        if bias:
            require_shape("states", bias.states, len(queries), heads * len(bias.profiles))
        require_shape("sinks", sinks, heads)
        self._attend(queries, None, cache, step, block_table, scale, mask, out, tile, bias, sinks)


def largest_divisor(number: int, most: int) -> int:
    return max(size for size in range(1, most + 1) if number % size == 0)


def _relative(bias: RelativeBias | None, distances: int) -> dict[str, Any]:
    """`distances` is how many there can be between a tile of queries and one of keys."""
    if bias is None:
        return dict.fromkeys((*RelativeBias._fields, "RANK", "RANK_WIDTH", "EXTENT", "BAND"))
    rank, extent = bias.profiles.shape
    sizes = {"RANK": rank, "RANK_WIDTH": tile_side(rank), "EXTENT": extent, "BAND": tile_side(distances)}
    return bias._asdict() | sizes


def rotation(rope_table: Tensor | None, cache: KVCache) -> dict[str, Any]:
    blocks, block_size, _, width = cache.keys.shape
    return {"cache_slots": blocks * block_size, **_angles(rope_table, width)}


def _angles(rope_table: Tensor | None, width: int) -> dict[str, Any]:
    rows, rotary = (0, 0) if rope_table is None else rope_table.shape
    if rotary % 2 or rotary > width:
        raise ValueError("rope_table must have an even width, at most that of a head")
    return {"rope_table": rope_table, "table_rows": rows, "ROTARY": rotary, "BLOCK": next_power_of_2(width), "warps": 1}
