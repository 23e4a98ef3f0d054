"""Reading FP8 and MXFP4 weights, which lie as backends/scaled.py describes. `rows` point at rows of their bytes."""

import triton
import triton.language as tl

from surefoot.quantization import block_scaled

_STRIP = tl.constexpr(block_scaled.STRIP)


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
    own_scales = rows + (inputs + _STRIP - 1) // _STRIP * (_STRIP * BITS // 8)
    if BITS == 8:
        scales = tl.load(own_scales.to(tl.pointer_type(tl.float32)) + first // GROUP, mask=column_mask, other=0.0)
    else:
        exponents = tl.load(own_scales + first // GROUP, mask=column_mask, other=0).to(tl.uint32)
        scales = (exponents << 23).to(tl.float32, bitcast=True)
    return dots * scales
