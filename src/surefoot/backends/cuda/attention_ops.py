"""Launches the kernels that write and read the paged cache. No tile's size depends on the batch."""

from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.kernels import attention, rope
from surefoot.backends.cuda.launch import SMALLEST_TILE, Launcher, require_shape, tile_side
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.paged_attention import CAUSAL, AttentionMask, KVCache, RelativeBias

_ATTENTION_ROWS = 32
_KEY_TILE_BYTES = 16384
_FEW_TOKENS = 64
_SEGMENT_PROGRAMS = 16


class AttentionOps(Launcher):
    def rope_cache(self, qkv: Tensor, rope_table: Tensor | None, cache: KVCache, step: InputBatch) -> None:
        _, _, cached_heads, head_dim = cache.keys.shape
        query_heads = qkv.shape[1] // head_dim - 2 * cached_heads
        self._launch(
            rope.rope_cache,
            (len(qkv), query_heads + cached_heads),
            cache,
            step,
            qkv=qkv,
            QUERY_HEADS=query_heads,
            CACHED_HEADS=cached_heads,
            HEAD_DIM=head_dim,
            **_rotation(rope_table, cache),
        )

    def mla_rope_cache(
        self,
        queries: Tensor,
        entries: Tensor,
        rope_table: Tensor | None,
        pairs: bool,
        cache: KVCache,
        step: InputBatch,
    ) -> None:
        require_shape("entries", entries, len(queries), cache.keys.shape[3])
        if rope_table is not None:
            require_shape("rope_table", rope_table, len(rope_table), queries.shape[2])
        self._launch(
            rope.rope_latent,
            (len(queries), 1 if rope_table is None else queries.shape[1] + 1),
            cache,
            step,
            queries=queries,
            entries=entries,
            PAIRS=pairs,
            WIDTH=entries.shape[1],
            ROTARY_BLOCK=next_power_of_2(queries.shape[2]),
            **_rotation(rope_table, cache),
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
    ) -> None:
        require_shape("out", out, *queries.shape)
        _, _, cached_heads, head_dim = cache.keys.shape
        heads = queries.shape[1] // head_dim
        # A tile's height decides the order of its sums, so it must not follow the number of heads that a rank has.
        group = _largest_divisor(heads // cached_heads, _ATTENTION_ROWS)
        tile = {
            "GROUP": group,
            "HEAD_DIM": head_dim,
            "TILE_TOKENS": _ATTENTION_ROWS // group,
            "TILE_ROWS": _ATTENTION_ROWS,
        }
        if bias:
            require_shape("states", bias.states, len(queries), heads * len(bias.profiles))
        self._attend(queries, None, cache, step, block_table, scale, mask, out, tile, bias)

    def mla_attention(
        self,
        folded: Tensor,
        rotated: Tensor,
        cache: KVCache,
        step: InputBatch,
        block_table: Tensor,
        scale: float,
        out: Tensor,
    ) -> None:
        tokens, heads, rank = folded.shape
        require_shape("rotated", rotated, tokens, heads, cache.keys.shape[3] - rank)
        require_shape("out", out, tokens, heads, rank)
        # The sums of a latent's width fill the registers, so a tile is as low as it can be: some heads of one token.
        group = _largest_divisor(heads, SMALLEST_TILE)
        tile = {"GROUP": group, "HEAD_DIM": rank, "TILE_TOKENS": 1, "TILE_ROWS": SMALLEST_TILE}
        queries, out = folded.view(tokens, heads * rank), out.view(tokens, heads * rank)
        self._attend(queries, rotated, cache, step, block_table, scale, CAUSAL, out, tile)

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
    ) -> None:
        cache_blocks, block_size, cached_heads, key_width = cache.keys.shape
        heads, entries = queries.shape[1] // tile["HEAD_DIM"], len(step.request_rows)
        width, rotary = tile_side(tile["HEAD_DIM"]), key_width - tile["HEAD_DIM"]
        segments = cdiv(block_table.shape[1] * block_size, attention.SEGMENT_KEYS.value)
        # The segments whose sums the workspace can hold for every token. A long context may have more.
        room = min(segments, len(self._workspace) // (len(queries) * heads * (width + 2)))
        if room < 2 or len(queries) > _FEW_TOKENS:
            room = 0
        tile_keys = max(SMALLEST_TILE, min(64, _KEY_TILE_BYTES // (width * cache.keys.element_size())))
        grid = (len(queries) // tile["TILE_TOKENS"] + entries, heads // tile["GROUP"])
        shared = {"entries": entries, "out": out, "segments": segments, "room": room, **tile}
        shared |= {"CAUSAL": mask.causal, "WINDOW": mask.window, "WIDTH": width}

        def attend(programs: int, partials: Tensor | None) -> None:
            self._launch(
                attention.attend,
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
            attend(min(room, _SEGMENT_PROGRAMS), self._workspace)
            self._launch(attention.merge_segments, grid, step, partials=self._workspace, **shared)
        if room < segments:
            attend(1, None)


def _largest_divisor(number: int, most: int) -> int:
    return max(size for size in range(1, most + 1) if number % size == 0)


def _relative(bias: RelativeBias | None, distances: int) -> dict[str, Any]:
    """`distances` is how many there can be between a tile of queries and one of keys."""
    if bias is None:
        return dict.fromkeys((*RelativeBias._fields, "RANK", "RANK_WIDTH", "EXTENT", "BAND"))
    rank, extent = bias.profiles.shape
    sizes = {"RANK": rank, "RANK_WIDTH": tile_side(rank), "EXTENT": extent, "BAND": tile_side(distances)}
    return bias._asdict() | sizes


def _rotation(rope_table: Tensor | None, cache: KVCache) -> dict[str, Any]:
    blocks, block_size, _, width = cache.keys.shape
    rows, rotary = (0, 0) if rope_table is None else rope_table.shape
    if rotary % 2 or rotary > width:
        raise ValueError("rope_table must have an even width, at most that of a head")
    sizes = {"table_rows": rows, "cache_slots": blocks * block_size, "ROTARY": rotary}
    return {"rope_table": rope_table, **sizes, "BLOCK": next_power_of_2(width), "warps": 1}
