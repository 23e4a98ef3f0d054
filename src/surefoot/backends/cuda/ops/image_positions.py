"""Where a step's tokens lie in their prompts' images. Axis 0 of the grid is the token."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from surefoot.backends.cuda.common import within
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.ops.image_positions import ImageSpan, ImageSpans
from surefoot.ops.input_batch import InputBatch

_FIELDS = tl.constexpr(len(ImageSpan._fields))


@triton.jit
def _find_entry(query_starts, entries, token):
    """The last request of the step that starts at or before the token."""
    low, high = token * 0, entries
    while high - low > 1:
        middle = (low + high) // 2
        at_or_before = tl.load(query_starts + middle) <= token
        low, high = tl.where(at_or_before, middle, low), tl.where(at_or_before, high, middle)
    return low


@triton.jit
def _find_span(row, position, counts, counts_stride, spans, spans_stride, table_rows, room, IMAGES: tl.constexpr):
    """The last image that starts at or before the position. With none, all four fields are 0."""
    count = tl.minimum(room, tl.load(counts + row * counts_stride, mask=within(row, table_rows), other=0))
    own, numbers = spans + row.to(tl.int64) * spans_stride, tl.arange(0, IMAGES)
    starts = tl.load(own + numbers * _FIELDS, mask=numbers < count, other=0)
    found = tl.max(tl.where((numbers < count) & (starts <= position), numbers, -1), axis=0)
    span, any_found = own + found * _FIELDS, found >= 0
    start, end = tl.load(span, mask=any_found, other=0), tl.load(span + 1, mask=any_found, other=0)
    return start, end, tl.load(span + 2, mask=any_found, other=0), tl.load(span + 3, mask=any_found, other=0)


@triton.jit(do_not_specialize=["entries", "table_rows", "room", "rope_rows"])
def mrope(
    request_rows,
    request_rows_stride,
    query_starts,
    entries,
    positions,
    counts,
    counts_stride,
    spans,
    spans_stride,
    table_rows,
    room,
    rope_table,
    rope_rows,
    axes,
    out,
    out_stride,
    rows,
    rows_stride,
    IMAGES: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0)
    if token >= tl.load(query_starts + entries):
        return
    row = tl.load(request_rows + _find_entry(query_starts, entries, token) * request_rows_stride)
    position = tl.load(positions + token)
    start, end, width, first = _find_span(
        row, position, counts, counts_stride, spans, spans_stride, table_rows, room, IMAGES
    )
    divisor, columns = tl.maximum(1, width), tl.arange(0, BLOCK)
    axis = tl.load(axes + columns % (ROTARY // 2))
    offsets = tl.where(axis == 1, (position - start) // divisor, tl.where(axis == 2, (position - start) % divisor, 0))
    own = first + tl.where(position < end, offsets, tl.maximum(width, (end - start) // divisor) + position - end)
    known = within(own, rope_rows) & (columns < ROTARY)
    angles = tl.load(rope_table + own.to(tl.int64) * ROTARY + columns, mask=known, other=float("nan"))
    tl.store(out + token.to(tl.int64) * out_stride + columns, angles, mask=columns < ROTARY)
    tl.store(rows + token * rows_stride, token)


@triton.jit(do_not_specialize=["entries", "table_rows", "room"])
def image_last_keys(
    request_rows,
    request_rows_stride,
    query_starts,
    entries,
    positions,
    counts,
    counts_stride,
    spans,
    spans_stride,
    table_rows,
    room,
    out,
    out_stride,
    IMAGES: tl.constexpr,
):
    token = tl.program_id(0)
    if token >= tl.load(query_starts + entries):
        return
    entry, position = _find_entry(query_starts, entries, token), tl.load(positions + token)
    row = tl.load(request_rows + entry * request_rows_stride)
    _, end, _, _ = _find_span(row, position, counts, counts_stride, spans, spans_stride, table_rows, room, IMAGES)
    last = tl.load(positions + tl.load(query_starts + entry + 1) - 1)
    tl.store(out + token * out_stride, tl.where(position < end, tl.minimum(end - 1, last), position))


class ImagePositionOps(Launcher):
    def mrope(
        self, step: InputBatch, images: ImageSpans, rope_table: Tensor, axes: Tensor, out: Tensor, rows: Tensor
    ) -> None:
        require_shape("rope_table", rope_table, len(rope_table), width := 2 * len(axes))
        require_shape("out", out, len(step.positions), width)
        given = {"rope_table": rope_table, "rope_rows": len(rope_table), "axes": axes, "out": out, "rows": rows}
        sizes = {"ROTARY": width, "BLOCK": next_power_of_2(width), **_sizes(step, images)}
        self._launch(mrope, (len(out),), step, images, **given, **sizes)

    def image_last_keys(self, step: InputBatch, images: ImageSpans, out: Tensor) -> None:
        self._launch(image_last_keys, (len(out),), step, images, out=out, **_sizes(step, images))


def _sizes(step: InputBatch, images: ImageSpans) -> dict[str, int]:
    room = images.spans.shape[1] // _FIELDS.value
    sizes = {"entries": len(step.request_rows), "table_rows": len(images.counts), "room": room}
    return sizes | {"IMAGES": next_power_of_2(room), "warps": 1}
