"""Looks rows up: by token id, by index, or from the cache of multimodal embeddings."""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from surefoot.backends.cuda.common import overwrite, row_piece, within
from surefoot.backends.cuda.formats import dequantized_row, format_constants
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.paged_attention import KVCache
from surefoot.quantization.integer import IntegerFormat
from surefoot.quantization.weight import FloatFormat, Weight

_BLOCK = 256


@triton.jit(do_not_specialize=["source_rows", "indices", "indices_stride", "live"])
def gather(
    source,
    source_stride,
    source_rows,
    indices,
    indices_stride,
    out,
    out_stride,
    live,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    index = tl.load(indices + row * indices_stride).to(tl.int64)
    known = columns < tl.where(within(index, source_rows), WIDTH, 0)
    values = tl.load(source + index * source_stride + columns, mask=mask & known, other=float("nan"))
    tl.store(out + row * out_stride + columns, values.to(tl.float32), mask=mask)


@triton.jit(do_not_specialize=["table_rows", "token_ids", "live"])
def embed_quantized(
    table,
    table_stride,
    table_rows,
    token_ids,
    token_ids_stride,
    out,
    out_stride,
    live,
    BITS: tl.constexpr,
    SCALE: tl.constexpr,
    ZEROS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A wild id gives NaN."""
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    token = tl.load(token_ids + row * token_ids_stride).to(tl.int64)
    known = columns < tl.where(within(token, table_rows), WIDTH, 0)
    values = dequantized_row(table + token * table_stride, columns, known, WIDTH, BITS, SCALE, ZEROS)
    tl.store(out + row * out_stride + columns, tl.where(known, values, float("nan")), mask=mask)


@triton.jit(do_not_specialize=["cache_slots"])
def store_mm_embeddings(
    embeddings, embeddings_stride, slots, keys, cache_slots, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    if within(slot, cache_slots):
        values = tl.load(embeddings + row * embeddings_stride + columns, mask=columns < WIDTH, other=0.0)
        tl.store(keys + slot * WIDTH + columns, values.to(keys.dtype.element_ty), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["cache_slots", "table_rows", "placeholder"])
def merge_mm_embeddings(
    keys,
    cache_slots,
    request_rows,
    request_rows_stride,
    query_starts,
    token_ids,
    positions,
    slots,
    mm_ends,
    mm_ends_stride,
    table_rows,
    placeholder,
    out,
    out_stride,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Axis 0 is a request of the step, and axis 1 a piece of its rows."""
    entry, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(request_rows + entry * request_rows_stride)
    begin, end = tl.load(query_starts + entry).to(tl.int64), tl.load(query_starts + entry + 1)
    if (begin >= end) | ~within(row, table_rows):
        return
    before_end = tl.load(mm_ends + row * mm_ends_stride) - tl.load(positions + begin)
    for token in range(begin, tl.minimum(end, begin + before_end)):
        if tl.load(token_ids + token) == placeholder:
            slot = tl.load(slots + token).to(tl.int64)
            known = columns < tl.where(within(slot, cache_slots), WIDTH, 0)
            values = tl.load(keys + slot * WIDTH + columns, mask=known, other=float("nan")).to(tl.float32)
            cells = out + token * out_stride + columns
            if ADD:
                values += tl.load(cells, mask=columns < WIDTH, other=0.0)
            overwrite(cells, values, columns < WIDTH)


class EmbeddingOps(Launcher):
    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None:
        require_shape("out", out, len(token_ids), table.inputs)
        if isinstance(table.format, FloatFormat):
            self.gather(table.data, token_ids, out, live)
        elif isinstance(table.format, IntegerFormat):
            given = {"table": table.data, "table_rows": table.outputs, "token_ids": token_ids, "out": out, "live": live}
            self._launch_on_rows(embed_quantized, out, **given, **format_constants(table.format))
        else:
            raise ValueError("embed: table must not be FP8 or MXFP4")

    def gather(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
        require_shape("out", out, len(indices), source.shape[1])
        self._launch_on_rows(gather, out, source=source, source_rows=len(source), indices=indices, out=out, live=live)

    def store_mm_embeddings(self, embeddings: Tensor, slots: Tensor, cache: KVCache) -> None:
        blocks, block_size, _, width = cache.keys.shape
        require_shape("embeddings", embeddings, len(slots), width)
        self._launch_on_rows(
            store_mm_embeddings,
            embeddings,
            embeddings=embeddings,
            slots=slots,
            keys=cache.keys,
            cache_slots=blocks * block_size,
        )

    def merge_mm_embeddings(
        self, cache: KVCache, step: InputBatch, mm_ends: Tensor, placeholder: int, out: Tensor, add: bool = False
    ) -> None:
        blocks, block_size, _, width = cache.keys.shape
        require_shape("out", out, len(step.token_ids), width)
        grid = (len(step.request_rows), cdiv(width, _BLOCK))
        sizes = {"cache_slots": blocks * block_size, "table_rows": len(mm_ends), "WIDTH": width, "BLOCK": _BLOCK}
        given = {"mm_ends": mm_ends, "placeholder": placeholder, "out": out, "ADD": add}
        self._launch(merge_mm_embeddings, grid, cache, step, **given, **sizes)
