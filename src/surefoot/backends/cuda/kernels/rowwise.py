"""The kernels that make each row from that row alone. Axis 0 of the grid is the row."""

import triton
import triton.language as tl


@triton.jit
def overwrite(pointers, values, mask):
    """For memory that this program has read. Several threads may each load one element, so all must be done first."""
    tl.debug_barrier()
    tl.store(pointers, values, mask=mask)


@triton.jit
def within(index, size):
    """A wild index gives NaN, which fails its request. A wild read would take the whole process with it."""
    return (index >= 0) & (index < size)


@triton.jit
def _one_plus_exp(values):
    """Finite, unless it is NaN."""
    return 1.0 + tl.exp(tl.where(values > 88.0, 88.0, values))


@triton.jit
def sigmoid(values):
    return 1.0 / _one_plus_exp(-values)


@triton.jit
def silu(values):
    return values / _one_plus_exp(-values)


@triton.jit
def soft_bound(values, BOUND: tl.constexpr):
    return (1.0 - 2.0 / _one_plus_exp(values * (2.0 / BOUND))) * BOUND


@triton.jit
def softplus(values):
    """log(1 + e) loses a small e, so that takes its series."""
    small = tl.exp(-tl.abs(values))
    series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)))
    return tl.where(values < 0.0, 0.0, values) + tl.where(small < 0.03, series, tl.log(1.0 + small))


@triton.jit
def row_piece(live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """This program's row, its columns, and which of them are real. None are in a padding row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return row, columns, columns < tl.where(row < tl.load(live), WIDTH, 0)


@triton.jit(do_not_specialize=["source_rows"])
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


@triton.jit
def _rms_norm(values, weight, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    scale = 1.0 / tl.sqrt_rn(tl.sum(values * values, axis=0) / WIDTH + epsilon)
    return values * scale * tl.load(weight + columns, mask=columns < WIDTH, other=0.0)


@triton.jit(do_not_specialize=["hidden_stride", "residual_stride", "out_stride"])
def add_norm(
    hidden,
    hidden_stride,
    residual,
    residual_stride,
    weight,
    bias,
    epsilon,
    out,
    out_stride,
    live,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    values = tl.load(residual + row * residual_stride + columns, mask=mask, other=0.0)
    if hidden is not None:
        values += tl.load(hidden + row * hidden_stride + columns, mask=mask, other=0.0)
        overwrite(residual + row * residual_stride + columns, values, mask)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values, axis=0) / WIDTH, 0.0)
    normed = _rms_norm(values, weight, epsilon, WIDTH, BLOCK)
    if bias is not None:
        normed += tl.load(bias + columns, mask=mask, other=0.0)
    tl.store(out + row * out_stride + columns, normed, mask=mask)


@triton.jit(do_not_specialize=["heads_stride"])
def head_norm(heads, heads_stride, weight, epsilon, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask = columns < tl.where(row < tl.load(live), WIDTH, 0)
    head = heads + row * heads_stride + tl.program_id(1) * WIDTH + columns
    overwrite(head, _rms_norm(tl.load(head, mask=mask, other=0.0), weight, epsilon, WIDTH, BLOCK), mask)


@triton.jit
def add(
    first, first_stride, second, second_stride, scale, out, out_stride, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    values = tl.load(second + row * second_stride + columns, mask=mask, other=0.0)
    if first is not None:
        values += tl.load(first + row * first_stride + columns, mask=mask, other=0.0)
    overwrite(out + row * out_stride + columns, values * scale, mask)


@triton.jit
def gated_silu(
    gate_up,
    gate_up_stride,
    out,
    out_stride,
    live,
    GATE_BOUND: tl.constexpr,
    UP_BOUND: tl.constexpr,
    SOFT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    gates = tl.load(gate_up + row * gate_up_stride + columns, mask=mask, other=0.0)
    up = tl.load(gate_up + row * gate_up_stride + WIDTH + columns, mask=mask, other=0.0)
    if SOFT:
        result = soft_bound(gates, GATE_BOUND) * sigmoid(gates) * soft_bound(up, UP_BOUND)
    else:
        if GATE_BOUND is not None:
            gates = tl.where(gates > GATE_BOUND, GATE_BOUND, gates)
            up = tl.where(up > UP_BOUND, UP_BOUND, tl.where(up < -UP_BOUND, -UP_BOUND, up))
        result = silu(gates) * up
    tl.store(out + row * out_stride + columns, result, mask=mask)


@triton.jit
def gate(
    values,
    values_stride,
    gates,
    gates_stride,
    live,
    SILU: tl.constexpr,
    ONE_GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    logits = tl.load(gates + row * gates_stride + columns * (0 if ONE_GATE else 1), mask=mask, other=0.0)
    cells = values + row * values_stride + columns
    overwrite(cells, tl.load(cells, mask=mask, other=0.0) * (silu(logits) if SILU else sigmoid(logits)), mask)


@triton.jit
def gelu(values, values_stride, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    cells = values + row * values_stride + columns
    inputs = tl.load(cells, mask=mask, other=0.0)
    overwrite(cells, inputs * (0.5 + 0.5 * tl.erf(inputs * 0.7071067811865476)), mask)
