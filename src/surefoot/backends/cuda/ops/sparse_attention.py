"""Attention over a sliding window and compressed KV.

Axis 0 of the grid is the token, whose position alone fixes its tiles.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.common import find_cut, make_cut, overwrite, within
from surefoot.backends.cuda.launch import SMALLEST_TILE, Launcher, require_shape, tile_side, triton_dtype
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.linear_attention import State
from surefoot.ops.sparse_attention import CompressedKV, Pooling, Window

_SEARCHED = tl.constexpr(128)
_SIZES = ["requests", "table_rows", "table_blocks", "cache_blocks", "first_token", "rope_rows"]
_SCORED_KEYS = 64
_FULL_GRID = 256
_BLOCK = 1024


@triton.jit
def _locate(token, request_rows, request_rows_stride, query_starts, requests, positions, table_rows):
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
def _history_rows(rows, rows_stride, ring, ring_rows, token, position, wanted, WIDTH: tl.constexpr):
    """Where the rows of the `wanted` positions begin if they are of this step, and where if they are older."""
    return rows + (token + wanted - position).to(tl.int64) * rows_stride, ring + wanted % ring_rows * WIDTH


@triton.jit
def _entry_places(groups, wanted, blocks, table_blocks, cache_blocks, RATIO: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """The places of these compressed entries in the cache, and which of those exist."""
    last = (groups + 1) * RATIO - 1
    block = tl.load(blocks + last // BLOCK_SIZE, mask=wanted & within(last, table_blocks * BLOCK_SIZE), other=-1)
    each: tl.constexpr = (BLOCK_SIZE + RATIO - 1) // RATIO
    return block.to(tl.int64) * each + last % BLOCK_SIZE // RATIO, within(block, cache_blocks)


@triton.jit
def _entries_seen(position, table_blocks, RATIO: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    return tl.minimum(position + 1, table_blocks * BLOCK_SIZE) // RATIO


@triton.jit
def _rotated(vector, rope_table, rope_rows, position, direction, WIDTH: tl.constexpr, ROTARY: tl.constexpr):
    """With the pairs of its last ROTARY elements rotated."""
    pairs: tl.constexpr = vector.shape[0] // 2
    evens, odds = tl.split(tl.reshape(vector, (pairs, 2)))
    angles = tl.arange(0, pairs) - (WIDTH - ROTARY) // 2
    rotates, cells = within(angles, ROTARY // 2), rope_table + position.to(tl.int64) * ROTARY + angles
    known = within(angles, tl.where(within(position, rope_rows), ROTARY // 2, 0))
    cosines = tl.where(rotates, tl.load(cells, mask=known, other=float("nan")), 1.0)
    sines = tl.load(cells + ROTARY // 2, mask=known, other=0.0) * direction
    return tl.interleave(evens * cosines - odds * sines, odds * cosines + evens * sines)


@triton.jit(do_not_specialize=_SIZES)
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
        overwrite(cells, _rotated(head, rope_table, rope_rows, position, direction, WIDTH, WIDTH), lanes < WIDTH)


@triton.jit(do_not_specialize=_SIZES)
def cache_window(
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
    row, position, _, stop, known = _locate(
        token, request_rows, request_rows_stride, query_starts, requests, positions, table_rows
    )
    if known & (position >= stop - ring_rows):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(rows + token.to(tl.int64) * rows_stride + columns, mask=columns < WIDTH)
        tl.store(recent + row * recent_stride + position % ring_rows * WIDTH + columns, values, mask=columns < WIDTH)


@triton.jit(do_not_specialize=[*_SIZES, "rows_stride", "recent_stride", "ring_rows"])
def compress_kv(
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
    row, position, start, _, known = _locate(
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
        fresh, older = _history_rows(rows, rows_stride, ring, ring_rows, token, position, member, 2 * GATES)
        cells = tl.where(member >= start, fresh, older) + columns
        gates = tl.load(cells + GATES, mask=real, other=0.0)
        gates += tl.load(bias + member % RATIO * GATES + columns, mask=real, other=0.0)
        highest = tl.maximum(peak, gates)
        decay, weight = tl.exp(peak - highest), tl.exp(gates - highest)
        sums = sums * decay + weight * tl.load(cells, mask=real, other=0.0)
        peak, total = highest, total * decay + weight
    pooled = sums / total
    pooled *= 1.0 / tl.sqrt_rn(tl.sum(pooled * pooled, axis=0) / WIDTH + epsilon)
    pooled *= tl.load(norm + lanes, mask=real, other=0.0)
    entry = _rotated(pooled, rope_table, rope_rows, opening, 1.0, WIDTH, ROTARY)
    place, exists = _entry_places(
        opening // RATIO, known, block_table + row * block_table_stride, table_blocks, cache_blocks, RATIO, BLOCK_SIZE
    )
    if exists:
        tl.store(keys + place * WIDTH + lanes, entry.to(keys.dtype.element_ty), mask=real)


@triton.jit(do_not_specialize=_SIZES)
def indexer_scores(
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
    TOP_K: tl.constexpr,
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
    row, position, _, _, _ = _locate(
        token, request_rows, request_rows_stride, query_starts, requests, positions, table_rows
    )
    seen = _entries_seen(position, table_blocks, RATIO, BLOCK_SIZE)
    if seen <= TOP_K:
        return
    heads, lanes = tl.arange(0, TILE_HEADS), tl.arange(0, BLOCK)[None, :]
    cells = queries + token.to(tl.int64) * queries_stride + heads[:, None] * queries_slice_stride + lanes
    query = tl.load(cells, mask=(heads[:, None] < HEADS) & (lanes < WIDTH), other=0.0).to(keys.dtype.element_ty)
    weight = tl.load(weights + token.to(tl.int64) * weights_stride + heads, mask=heads < HEADS, other=0.0)
    for first in range(tl.program_id(1) * TILE_KEYS, seen, tl.num_programs(1) * TILE_KEYS):
        groups = first + tl.arange(0, TILE_KEYS)
        places, exists = _entry_places(
            groups, groups < seen, block_table + row * block_table_stride, table_blocks, cache_blocks, RATIO, BLOCK_SIZE
        )
        tile = tl.load(keys + places[:, None] * WIDTH + lanes, mask=exists[:, None] & (lanes < WIDTH), other=0.0)
        products = tl.dot(query, tl.trans(tile), input_precision="ieee")
        sums = tl.sum(tl.where(products < 0.0, 0.0, products) * weight[:, None], axis=0)
        # NaN has no rank. It wins, so that it reaches the token's result.
        sums = tl.where(sums == sums, sums, float("inf"))
        tl.store(scores + tl.program_id(0).to(tl.int64) * scores_stride + groups, sums, mask=groups < seen)


@triton.jit(do_not_specialize=_SIZES)
def indexer_topk(
    scores,
    scores_stride,
    topk_indices,
    topk_indices_stride,
    first_token,
    table_blocks,
    query_starts,
    requests,
    positions,
    RATIO: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = first_token + tl.program_id(0)
    if token >= tl.load(query_starts + requests):
        return
    seen = _entries_seen(tl.load(positions + token), table_blocks, RATIO, BLOCK_SIZE)
    own_scores = scores + tl.program_id(0).to(tl.int64) * scores_stride
    own_indices = topk_indices + token.to(tl.int64) * topk_indices_stride
    if seen <= TOP_K:
        for offset in range(0, seen, BLOCK):
            every = offset + tl.arange(0, BLOCK)
            tl.store(own_indices + every, every, mask=every < seen)
        return
    cut, ties_left = find_cut(own_scores, TOP_K, seen, BLOCK)
    listed = tl.full((), 0, tl.int32)
    for first in range(0, seen, BLOCK):
        groups = first + tl.arange(0, BLOCK)
        kept, ties_left = make_cut(
            tl.load(own_scores + groups, mask=groups < seen, other=float("-inf")), cut, ties_left
        )
        tl.store(own_indices + listed + tl.cumsum(kept.to(tl.int32), axis=0) - 1, groups, mask=kept)
        listed += tl.sum(kept.to(tl.int32), axis=0)


@triton.jit
def _take_in(query, tile, wanted, exists, scale, peak, total, sums):
    scores = tl.dot(query, tl.trans(tile), input_precision="ieee") * scale
    scores = tl.where(wanted[None, :], tl.where(exists[None, :], scores, float("nan")), float("-inf"))
    highest = tl.maximum(peak, tl.max(scores, axis=1))
    weights, decay = tl.exp(scores - highest[:, None]), tl.exp(peak - highest)
    sums = tl.dot(weights.to(tile.dtype), tile, sums * decay[:, None], input_precision="ieee")
    return highest, total * decay + tl.sum(weights, axis=1), sums


@triton.jit(do_not_specialize=[*_SIZES, "ring_rows", "head_count"])
def sparse_attention(
    queries,
    queries_stride,
    queries_slice_stride,
    rows,
    rows_stride,
    recent,
    recent_stride,
    ring_rows,
    topk_indices,
    topk_indices_stride,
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
    head_count,
    RATIO: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Axis 1 is a tile of heads."""
    token = tl.program_id(0)
    if token >= tl.load(query_starts + requests):
        return
    row, position, start, stop, known = _locate(
        token, request_rows, request_rows_stride, query_starts, requests, positions, table_rows
    )
    heads, lanes = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS), tl.arange(0, BLOCK)[None, :]
    mask = (heads[:, None] < head_count) & (lanes < WIDTH)
    cells = queries + token.to(tl.int64) * queries_stride + heads[:, None] * queries_slice_stride + lanes
    query = tl.load(cells, mask=mask, other=0.0).to(PRECISION)
    peak, total = tl.load(sinks + heads, mask=heads < head_count, other=0.0), tl.full((TILE_HEADS,), 1.0, tl.float32)
    sums = tl.zeros((TILE_HEADS, BLOCK), tl.float32)

    end = position + 1 if CAUSAL else stop
    for first in range(tl.maximum(0, (end if CAUSAL else start) - WINDOW), end, TILE_KEYS):
        members = first + tl.arange(0, TILE_KEYS)
        fresh, older = _history_rows(
            rows, rows_stride, recent + row * recent_stride, ring_rows, token, position, members, WIDTH
        )
        # Two loads, as Triton 3.6 fails for AMD's GPUs on a tile of pointers into two buffers.
        is_fresh, held = members[:, None] >= start, (members[:, None] < end) & (lanes < WIDTH)
        recents = tl.load(older[:, None] + lanes, mask=held & ~is_fresh, other=0.0)
        recents = tl.where(is_fresh, tl.load(fresh[:, None] + lanes, mask=held & is_fresh, other=0.0), recents)
        peak, total, sums = _take_in(
            query, recents.to(PRECISION), members < end, members < end, scale, peak, total, sums
        )
    if keys is not None:
        seen = _entries_seen(position, table_blocks, RATIO, BLOCK_SIZE)
        count = seen if topk_indices is None else tl.minimum(seen, TOP_K)
        for offset in range(0, count, TILE_KEYS):
            groups = offset + tl.arange(0, TILE_KEYS)
            wanted = groups < count
            if topk_indices is not None:
                groups = tl.load(
                    topk_indices + token.to(tl.int64) * topk_indices_stride + groups, mask=wanted, other=-1
                )
            places, exists = _entry_places(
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


class SparseAttentionOps(Launcher):
    def rotate_pairs(self, heads: Tensor, rope_table: Tensor, backwards: bool, step: InputBatch) -> None:
        tokens, count, width = heads.shape
        require_shape("rope_table", rope_table, len(rope_table), width)
        given = {"heads": heads, "rope_table": rope_table, "rope_rows": len(rope_table)}
        given["direction"] = -1.0 if backwards else 1.0
        self._launch(rotate_pairs, (tokens, count), step, **given, WIDTH=width, BLOCK=next_power_of_2(width), warps=1)

    def cache_window(self, rows: Tensor, recent: State, step: InputBatch) -> None:
        grid = (len(rows), cdiv(rows.shape[1], _BLOCK))
        self._launch(cache_window, grid, step, **_history(rows, recent, step, 0), WIDTH=rows.shape[1], BLOCK=_BLOCK)

    def compress_kv(
        self, inputs: Tensor, recent: State, pooling: Pooling, compressed: CompressedKV, step: InputBatch
    ) -> None:
        width, gates = compressed.cache.keys.shape[3], pooling.bias.shape[1]
        ratio = compressed.cache.tokens_per_entry
        require_shape("bias", pooling.bias, ratio, gates if gates == width else 2 * width)
        require_shape("inputs", inputs, len(inputs), 2 * gates)
        require_shape("norm", pooling.norm, width)
        self._launch(
            compress_kv,
            (len(inputs),),
            step,
            **_cached(compressed) | _history(inputs, recent, step, gates // width * ratio - 1),
            **pooling._asdict(),
            rope_rows=len(pooling.rope_table),
            GATES=gates,
            ROTARY=pooling.rope_table.shape[1],
            WIDTH=width,
            BLOCK=next_power_of_2(width),
        )

    def indexer_topk(
        self, queries: Tensor, weights: Tensor, compressed: CompressedKV, step: InputBatch, topk_indices: Tensor
    ) -> None:
        """As many tokens at a time as the workspace has room to score."""
        tokens, heads, width = len(queries), queries.shape[1], compressed.cache.keys.shape[3]
        require_shape("queries", queries, len(topk_indices), heads, width)
        require_shape("weights", weights, tokens, heads)
        context = compressed.block_table.shape[1] * compressed.cache.block_size
        most = SMALLEST_TILE * cdiv(context, compressed.cache.tokens_per_entry * SMALLEST_TILE)
        room = self._room_for(most, "The scores of a context's compressed KV")
        scores = room[: len(room) // most * most].view(-1, most)
        shared = _cached(compressed) | {"requests": len(step.request_rows), "table_rows": len(compressed.block_table)}
        shared |= {"scores": scores, "TOP_K": topk_indices.shape[1]}
        for first in range(0, tokens, len(scores)):
            count = min(len(scores), tokens - first)
            self._launch(
                indexer_scores,
                (count, min(cdiv(most, _SCORED_KEYS), cdiv(_FULL_GRID, count))),
                step,
                queries=queries,
                weights=weights,
                first_token=first,
                HEADS=heads,
                WIDTH=width,
                TILE_HEADS=tile_side(heads),
                TILE_KEYS=_SCORED_KEYS,
                BLOCK=tile_side(width),
                **shared,
            )
            self._launch(
                indexer_topk, (count,), step, topk_indices=topk_indices, first_token=first, BLOCK=_BLOCK, **shared
            )

    def sparse_attention(
        self,
        queries: Tensor,
        window: Window,
        compressed: CompressedKV | None,
        topk_indices: Tensor | None,
        sinks: Tensor,
        scale: float,
        step: InputBatch,
        out: Tensor,
    ) -> None:
        tokens, heads, width = queries.shape
        require_shape("entries", window.entries, tokens, width)
        require_shape("sinks", sinks, heads)
        require_shape("out", out, *queries.shape)
        self._launch(
            sparse_attention,
            (tokens, cdiv(heads, SMALLEST_TILE)),
            step,
            **_cached(compressed) | _history(window.entries, window.recent, step, window.size - window.causal),
            queries=queries,
            topk_indices=topk_indices,
            sinks=sinks,
            scale=scale,
            out=out,
            TOP_K=None if topk_indices is None else topk_indices.shape[1],
            WINDOW=window.size,
            CAUSAL=window.causal,
            PRECISION=triton_dtype(window.precision),
            head_count=heads,
            WIDTH=width,
            TILE_HEADS=SMALLEST_TILE,
            TILE_KEYS=SMALLEST_TILE,
            BLOCK=tile_side(width),
            warps=8 if width > 128 else 4,
        )


def _history(rows: Tensor, recent: State, step: InputBatch, reach: int) -> dict[str, Any]:
    """`reach` is how many positions before the step a kernel may read."""
    ring_rows = recent.slots.shape[2] // rows.shape[1]
    if ring_rows < max(1, reach):
        raise ValueError("recent must hold every row that is read")
    sizes = {"ring_rows": ring_rows, "requests": len(step.request_rows), "table_rows": len(recent.marks.held)}
    return {"rows": rows, "recent": recent.slots, **sizes}


def _cached(compressed: CompressedKV | None) -> dict[str, Any]:
    if compressed is None:
        return dict.fromkeys(("keys", "block_table", "RATIO", "BLOCK_SIZE")) | {"cache_blocks": 0, "table_blocks": 0}
    keys, table = compressed.cache.keys, compressed.block_table
    sizes = {"cache_blocks": len(keys), "table_blocks": table.shape[1]}
    return {
        "keys": keys,
        "block_table": table,
        **sizes,
        "RATIO": compressed.cache.tokens_per_entry,
        "BLOCK_SIZE": compressed.cache.block_size,
    }
