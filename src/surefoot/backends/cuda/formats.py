"""Reads quantized weights, laid out as their files in quantization/ say. `rows` point at rows of their bytes."""

from typing import Any

import triton
import triton.language as tl

from surefoot.backends.cuda.launch import triton_dtype
from surefoot.quantization import block_scaled, integer
from surefoot.quantization.weight import WeightFormat

_GROUP = tl.constexpr(integer.GROUP)
_STRIP = tl.constexpr(integer.STRIP)
_LEAST_PEAK = tl.constexpr(integer.LEAST_PEAK)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it rounds a small float to an integer, ties to even.
_SCALED_STRIP = tl.constexpr(block_scaled.STRIP)


def format_constants(format: WeightFormat) -> dict[str, Any]:
    """What a kernel is compiled for."""
    constants = {"BITS": format.bits, "GROUP": format.group_size, "DTYPE": triton_dtype(format.activation_dtype)}
    if not isinstance(format, integer.IntegerFormat):
        return constants | {"SCALE": None, "ZEROS": 0}
    return constants | {"SCALE": triton_dtype(format.scale_dtype), "ZEROS": format.header_groups * format.has_zeros}


@triton.jit
def _quants(rows, first, places, mask, BITS: tl.constexpr):
    """Those at `places` in the group that begins with the input `first`. With 4 bits they are lowered by 8."""
    if BITS == 8:
        return tl.load(rows + first + places, mask=mask, other=0).to(tl.int8, bitcast=True)
    both = tl.load(rows + first // 2 + places % (_GROUP // 2), mask=mask, other=0).to(tl.int32)
    return (tl.where(places < _GROUP // 2, both & 15, both >> 4) - 8).to(tl.int8)


@triton.jit
def _header(rows, first, mask, inputs, BITS: tl.constexpr, SCALE: tl.constexpr, ZEROS: tl.constexpr):
    """That group's scale, and its zero point as `_quants` counts. A strip has `ZEROS` zero points."""
    count: tl.constexpr = ZEROS if ZEROS else _STRIP // _GROUP
    scale_bytes: tl.constexpr = count * SCALE.primitive_bitwidth // 8
    headers = rows + (inputs + _STRIP - 1) // _STRIP * (_STRIP * BITS // 8)
    header, own = headers + first // _STRIP * (scale_bytes + 2 * ZEROS), first // _GROUP % count
    if SCALE.is_bf16():
        bits = tl.load(header.to(tl.pointer_type(tl.uint16)) + own, mask=mask, other=0)
        scales = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        scales = tl.load(header.to(tl.pointer_type(SCALE)) + own, mask=mask, other=0.0).to(tl.float32)
    zeros = 0
    if ZEROS:
        zeros = tl.load((header + scale_bytes).to(tl.pointer_type(tl.int16)) + own, mask=mask, other=0).to(tl.int32)
        zeros -= 8 if BITS == 4 else 0
    return scales, zeros


@triton.jit
def dequantized_row(row, columns, mask, inputs, BITS: tl.constexpr, SCALE: tl.constexpr, ZEROS: tl.constexpr):
    first = columns // _GROUP * _GROUP
    scales, zeros = _header(row, first, mask, inputs, BITS, SCALE, ZEROS)
    return (_quants(row, first, columns - first, mask, BITS).to(tl.int32) - zeros).to(tl.float32) * scales


@triton.jit
def integer_product(
    input_rows, row_mask, rows, column_mask, first, inputs, BITS: tl.constexpr, SCALE: tl.constexpr, ZEROS: tl.constexpr
):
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
    dots = tl.dot(rounded.to(tl.int8), _quants(rows, first, places[:, None], column_mask, BITS), out_dtype=tl.int32)
    scales, zeros = _header(rows, first, column_mask, inputs, BITS, SCALE, ZEROS)
    if ZEROS:  # A byte less its zero point would not fit in a byte.
        dots -= tl.sum(rounded.to(tl.int8).to(tl.int32), axis=1)[:, None] * zeros
    return dots.to(tl.float32) * (scales * (peaks * (1 / 127)))


@triton.jit
def _values(rows, first, places, mask, BITS: tl.constexpr):
    """By way of float16, whose exponent has another bias. So it needs no GPU that knows these formats."""
    if BITS == 8:
        codes = tl.load(rows + first + places, mask=mask, other=0).to(tl.int32)
        halves, unit = (codes & 0x80) << 8 | (codes & 0x7F) << 7, 2.0**8
    else:
        both = tl.load(rows + first // 2 + places // 2, mask=mask, other=0).to(tl.int32)
        codes = both >> places % 2 * 4
        halves, unit = (codes & 8) << 12 | (codes & 7) << 9, 2.0**14
    return halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * unit


@triton.jit
def scaled_product(
    input_rows,
    row_mask,
    rows,
    column_mask,
    first,
    inputs,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """A tile of the product over `DEPTH` inputs of one group: a dot product with the codes, times their scale."""
    places = tl.arange(0, DEPTH)
    factors = tl.load(
        input_rows + first + places[None, :], mask=row_mask & (first + places < inputs)[None, :], other=0.0
    )
    # Past the end the factors are zero, so the last codes may be read again.
    first = tl.minimum(first, (inputs - 1) // DEPTH * DEPTH)
    values = _values(rows, first, places[:, None], column_mask, BITS)
    dots = tl.dot(factors.to(DTYPE), values.to(DTYPE), input_precision="ieee")
    own_scales = rows + (inputs + _SCALED_STRIP - 1) // _SCALED_STRIP * (_SCALED_STRIP * BITS // 8)
    if BITS == 8:
        scales = tl.load(own_scales.to(tl.pointer_type(tl.float32)) + first // GROUP, mask=column_mask, other=0.0)
    else:
        exponents = tl.load(own_scales + first // GROUP, mask=column_mask, other=0).to(tl.uint32)
        scales = (exponents << 23).to(tl.float32, bitcast=True)
    return dots * scales
