"""Launches the kernels of attention over a window and summaries. No tile's size depends on the batch."""

from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.kernels import indexer, sparse_attention, summarize
from surefoot.backends.cuda.launch import SMALLEST_TILE, Launcher, require_shape, tile_side, triton_dtype
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.linear_attention import State
from surefoot.ops.sparse_attention import CompressedKV, Pooling, Window

_SCORED_KEYS = 64
_FULL_GRID = 256
_BLOCK = 1024


class SummaryOps(Launcher):
    def rotate_pairs(self, heads: Tensor, rope_table: Tensor, backwards: bool, step: InputBatch) -> None:
        tokens, count, width = heads.shape
        require_shape("rope_table", rope_table, len(rope_table), width)
        given = {"heads": heads, "rope_table": rope_table, "rope_rows": len(rope_table)}
        given["direction"] = -1.0 if backwards else 1.0
        self._launch(
            summarize.rotate_pairs, (tokens, count), step, **given, WIDTH=width, BLOCK=next_power_of_2(width), warps=1
        )

    def cache_window(self, rows: Tensor, recent: State, step: InputBatch) -> None:
        grid = (len(rows), cdiv(rows.shape[1], _BLOCK))
        self._launch(
            summarize.remember, grid, step, **_history(rows, recent, step, 0), WIDTH=rows.shape[1], BLOCK=_BLOCK
        )

    def compress_kv(
        self, inputs: Tensor, recent: State, pooling: Pooling, summaries: CompressedKV, step: InputBatch
    ) -> None:
        width, gates = summaries.cache.keys.shape[3], pooling.bias.shape[1]
        require_shape("bias", pooling.bias, summaries.cache.ratio, gates if gates == width else 2 * width)
        require_shape("inputs", inputs, len(inputs), 2 * gates)
        require_shape("norm", pooling.norm, width)
        self._launch(
            summarize.summarize,
            (len(inputs),),
            step,
            **_cached(summaries) | _history(inputs, recent, step, gates // width * summaries.cache.ratio - 1),
            **pooling._asdict(),
            rope_rows=len(pooling.rope_table),
            GATES=gates,
            ROTARY=pooling.rope_table.shape[1],
            WIDTH=width,
            BLOCK=next_power_of_2(width),
        )

    def indexer_topk(
        self, queries: Tensor, weights: Tensor, summaries: CompressedKV, step: InputBatch, picks: Tensor
    ) -> None:
        """As many tokens at a time as the workspace has room to score."""
        tokens, heads, width = len(queries), queries.shape[1], summaries.cache.keys.shape[3]
        require_shape("queries", queries, len(picks), heads, width)
        require_shape("weights", weights, tokens, heads)
        context = summaries.block_table.shape[1] * summaries.cache.block_size
        most = SMALLEST_TILE * cdiv(context, summaries.cache.ratio * SMALLEST_TILE)
        room = self._room_for(most, "A context's list of summaries")
        scores = room[: len(room) // most * most].view(-1, most)
        shared = _cached(summaries) | {"requests": len(step.request_rows), "table_rows": len(summaries.block_table)}
        shared |= {"scores": scores, "PICKS": picks.shape[1]}
        for first in range(0, tokens, len(scores)):
            count = min(len(scores), tokens - first)
            self._launch(
                indexer.score_summaries,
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
            self._launch(indexer.pick_best, (count,), step, picks=picks, first_token=first, BLOCK=_BLOCK, **shared)

    def sparse_attention(
        self,
        queries: Tensor,
        window: Window,
        summaries: CompressedKV | None,
        picks: Tensor | None,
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
            sparse_attention.sparse_attention,
            (tokens, cdiv(heads, SMALLEST_TILE)),
            step,
            **_cached(summaries) | _history(window.entries, window.recent, step, window.size - window.causal),
            queries=queries,
            picks=picks,
            sinks=sinks,
            scale=scale,
            out=out,
            PICKS=None if picks is None else picks.shape[1],
            WINDOW=window.size,
            CAUSAL=window.causal,
            PRECISION=triton_dtype(window.precision),
            HEADS=heads,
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


def _cached(summaries: CompressedKV | None) -> dict[str, Any]:
    if summaries is None:
        return dict.fromkeys(("keys", "block_table", "RATIO", "BLOCK_SIZE")) | {"cache_blocks": 0, "table_blocks": 0}
    keys, table = summaries.cache.keys, summaries.block_table
    sizes = {"cache_blocks": len(keys), "table_blocks": table.shape[1]}
    return {
        "keys": keys,
        "block_table": table,
        **sizes,
        "RATIO": summaries.cache.ratio,
        "BLOCK_SIZE": summaries.cache.block_size,
    }
