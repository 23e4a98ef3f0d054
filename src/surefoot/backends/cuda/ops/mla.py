"""Multi-head latent attention. It writes the cache with a kernel of its own, and attends with paged attention's."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from surefoot.backends.cuda.common import within
from surefoot.backends.cuda.launch import SMALLEST_TILE, require_shape
from surefoot.backends.cuda.ops.paged_attention import AttentionLauncher, largest_divisor, rotate, rotation, store_head
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.paged_attention import CAUSAL, KVCache


@triton.jit(do_not_specialize=["table_rows", "cache_slots"])
def mla_rope_cache(
    queries,
    queries_stride,
    queries_slice_stride,
    entries,
    entries_stride,
    rope_table,
    table_rows,
    keys,
    scales,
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
        rotate(query, rope_table, table_rows, position, PAIRS, 0, ROTARY, ROTARY, ROTARY_BLOCK)
    else:
        entry, slot = entries + row * entries_stride, tl.load(slots + row).to(tl.int64)
        lanes, rotated = rotate(entry, rope_table, table_rows, position, PAIRS, WIDTH - ROTARY, ROTARY, WIDTH, BLOCK)
        if within(slot, cache_slots):
            store_head(keys + slot * WIDTH + lanes, rotated, lanes < WIDTH, scales, slot)


class MLAOps(AttentionLauncher):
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
            mla_rope_cache,
            (len(queries), 1 if rope_table is None else queries.shape[1] + 1),
            cache,
            step,
            queries=queries,
            entries=entries,
            PAIRS=pairs,
            WIDTH=entries.shape[1],
            ROTARY_BLOCK=next_power_of_2(queries.shape[2]),
            **rotation(rope_table, cache),
        )

    def mla_attention(
        self,
        absorbed: Tensor,
        rotated: Tensor,
        cache: KVCache,
        step: InputBatch,
        block_table: Tensor,
        scale: float,
        out: Tensor,
    ) -> None:
        tokens, heads, rank = absorbed.shape
        require_shape("rotated", rotated, tokens, heads, cache.keys.shape[3] - rank)
        require_shape("out", out, tokens, heads, rank)
        # The sums of a latent's width fill the registers, so a tile is as low as it can be: some heads of one token.
        group = largest_divisor(heads, SMALLEST_TILE)
        tile = {"GROUP": group, "HEAD_DIM": rank, "TILE_TOKENS": 1, "TILE_ROWS": SMALLEST_TILE}
        queries, out = absorbed.view(tokens, heads * rank), out.view(tokens, heads * rank)
        self._attend(queries, rotated, cache, step, block_table, scale, CAUSAL, out, tile)
