"""out = inputs × weightᵀ + bias, with the inputs cut into splits that the weight's shape fixes.

Each split is summed from zero and the splits are added in order. With few rows, each split has a program of its own so
that the GPU is full, and `add_splits` adds them. With many, one program does the same in a loop. The bits are equal.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.quantized import group_product
from surefoot.backends.cuda.kernels.scaled import scaled_product


@triton.jit
def _store_with_bias(total, bias, out, out_stride, rows, columns, mask, OUTPUTS: tl.constexpr):
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < OUTPUTS, other=0.0)[None, :]
    tl.store(out + rows[:, None].to(tl.int64) * out_stride + columns[None, :], total, mask=mask)


@triton.jit
def sum_splits(
    input_rows,
    row_mask,
    weight_columns,
    column_mask,
    inputs,
    splits,
    split_depth,
    TILE_DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """A tile of the product, over `splits` splits from the one that axis 2 of the grid names."""
    total = tl.zeros((input_rows.shape[0], weight_columns.shape[1]), tl.float32)
    for split in range(splits):
        sums = tl.zeros_like(total)
        for offset in range(0, split_depth, TILE_DEPTH):
            first = (tl.program_id(2) + split) * split_depth + offset
            if BITS is None:
                depth = first + tl.arange(0, TILE_DEPTH)
                weights = tl.load(
                    weight_columns + depth[:, None], mask=(depth < inputs)[:, None] & column_mask, other=0.0
                )
                factors = tl.load(input_rows + depth[None, :], mask=row_mask & (depth < inputs)[None, :], other=0.0)
                sums = tl.dot(factors.to(weights.dtype), weights, sums, input_precision="ieee")
                # This changes no real row, but reading the sums makes the loop wait for them. Without that, Triton 3.6
                # and 3.7 load the next factors into the registers that Hopper's `wgmma` is still reading.
                sums = tl.where(row_mask, sums, 0.0)
            elif GROUP is not None:
                sums += scaled_product(
                    input_rows, row_mask, weight_columns, column_mask, first, inputs, TILE_DEPTH, BITS, GROUP, DTYPE
                )
            else:
                sums += group_product(input_rows, row_mask, weight_columns, column_mask, first, inputs, BITS)
        total += sums
    return total


@triton.jit
def matmul(
    inputs,
    inputs_stride,
    weight,
    weight_stride,
    bias,
    out,
    out_stride,
    partials,
    live,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_DEPTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
):
    live_rows = tl.load(live)
    if tl.program_id(0) * TILE_ROWS >= live_rows:
        return
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    row_mask, column_mask = (rows < live_rows)[:, None], (columns < OUTPUTS)[None, :]
    input_rows = inputs + rows[:, None].to(tl.int64) * inputs_stride
    weight_columns = weight + columns[None, :].to(tl.int64) * weight_stride
    own_splits: tl.constexpr = SPLITS if partials is None else 1
    total = sum_splits(
        input_rows,
        row_mask,
        weight_columns,
        column_mask,
        INPUTS,
        own_splits,
        SPLIT_DEPTH,
        TILE_DEPTH,
        BITS,
        GROUP,
        DTYPE,
    )
    if partials is None:
        _store_with_bias(total, bias, out, out_stride, rows, columns, row_mask & column_mask, OUTPUTS)
    else:
        places = (tl.program_id(2) * TILE_ROWS + rows[:, None]) * OUTPUTS + columns[None, :]
        tl.store(partials + places, total, mask=row_mask & column_mask)


@triton.jit
def add_splits(
    partials,
    bias,
    out,
    out_stride,
    live,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    if tl.program_id(0) >= tl.load(live):
        return
    rows = tl.program_id(0) + tl.arange(0, 1)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = (columns < OUTPUTS)[None, :]
    total = tl.zeros((1, BLOCK), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(
            partials + (split * TILE_ROWS + rows[:, None]) * OUTPUTS + columns[None, :], mask=mask, other=0.0
        )
    _store_with_bias(total, bias, out, out_stride, rows, columns, mask, OUTPUTS)
