"""Reading quantized weights, which lie as backends/quantization.py describes. `rows` point at rows of their bytes."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.rowwise import row_piece, within
from surefoot.quantization import integer

_GROUP = tl.constexpr(integer.GROUP)
_STRIP = tl.constexpr(integer.STRIP)
_LEAST_PEAK = tl.constexpr(integer.LEAST_PEAK)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it rounds a small float to an integer, ties to even.


@triton.jit
def _levels(rows, first, places, mask, BITS: tl.constexpr):
    """Those at `places` in the group that begins with the input `first`."""
    if BITS == 8:
        return tl.load(rows + first + places, mask=mask, other=0).to(tl.int8, bitcast=True)
    both = tl.load(rows + first // 2 + places % (_GROUP // 2), mask=mask, other=0).to(tl.int32)
    return (tl.where(places < _GROUP // 2, both & 15, both >> 4) - 8).to(tl.int8)


@triton.jit
def _scales(rows, first, mask, inputs, BITS: tl.constexpr):
    scales = (rows + (inputs + _STRIP - 1) // _STRIP * (_STRIP * BITS // 8)).to(tl.pointer_type(tl.uint16))
    return (tl.load(scales + first // _GROUP, mask=mask, other=0).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def group_product(input_rows, row_mask, rows, column_mask, first, inputs, BITS: tl.constexpr):
    """A tile of the product over one group: an exact dot product of integers, times the two scales."""
    places = tl.arange(0, _GROUP)
    factors = tl.load(
        input_rows + first + places[None, :], mask=row_mask & (first + places < inputs)[None, :], other=0.0
    )
    # Compared as integers, a NaN is the largest, and so reaches the outputs by way of the scale.
    peaks = tl.max(factors.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1).to(tl.float32, bitcast=True)[:, None]
    peaks = tl.where(peaks < _LEAST_PEAK, _LEAST_PEAK, peaks)
    rounded = (factors * tl.div_rn(tl.full(peaks.shape, 127, tl.float32), peaks) + _ROUNDER).to(tl.int32, bitcast=True)
    # Past the end the factors are zero, so the last group may be read again.
    first = tl.minimum(first, (inputs - 1) // _GROUP * _GROUP)
    dots = tl.dot(rounded.to(tl.int8), _levels(rows, first, places[:, None], column_mask, BITS), out_dtype=tl.int32)
    return dots.to(tl.float32) * (_scales(rows, first, column_mask, inputs, BITS) * (peaks * (1 / 127)))


@triton.jit(do_not_specialize=["table_rows"])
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
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A wild id gives NaN."""
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    token = tl.load(token_ids + row * token_ids_stride).to(tl.int64)
    known = columns < tl.where(within(token, table_rows), WIDTH, 0)
    own, first = table + token * table_stride, columns // _GROUP * _GROUP
    values = _levels(own, first, columns - first, known, BITS).to(tl.float32) * _scales(own, first, known, WIDTH, BITS)
    tl.store(out + row * out_stride + columns, tl.where(known, values, float("nan")), mask=mask)
