"""The kernels that make each row from that row alone. Axis 0 of the grid is the row."""

import triton
import triton.language as tl


@triton.jit
def overwrite(pointers, values, mask):
    """For memory that this program has read. Several threads may each load one element, so all must be done first."""
    tl.debug_barrier()
    tl.store(pointers, values, mask=mask)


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
    # A wild index gives NaN, which fails its request. A wild read would take the whole process with it.
    known = columns < tl.where((index >= 0) & (index < source_rows), WIDTH, 0)
    values = tl.load(source + index * source_stride + columns, mask=mask & known, other=float("nan"))
    tl.store(out + row * out_stride + columns, values.to(tl.float32), mask=mask)


@triton.jit
def _rms_norm(values, weight, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    scale = 1.0 / tl.sqrt_rn(tl.sum(values * values, axis=0) / WIDTH + epsilon)
    return values * scale * tl.load(weight + columns, mask=columns < WIDTH, other=0.0)


@triton.jit
def add_norm(
    hidden,
    hidden_stride,
    residual,
    residual_stride,
    weight,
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
    tl.store(out + row * out_stride + columns, _rms_norm(values, weight, epsilon, WIDTH, BLOCK), mask=mask)


@triton.jit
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
def gated_silu(gate_up, gate_up_stride, out, out_stride, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    gate = tl.load(gate_up + row * gate_up_stride + columns, mask=mask, other=0.0)
    up = tl.load(gate_up + row * gate_up_stride + WIDTH + columns, mask=mask, other=0.0)
    tl.store(out + row * out_stride + columns, gate / (1.0 + tl.exp(tl.minimum(-gate, 88.0))) * up, mask=mask)


@triton.jit
def rope_cache(
    qkv,
    qkv_stride,
    rope_table,
    keys,
    values,
    positions,
    slots,
    live_tokens,
    QUERY_HEADS: tl.constexpr,
    CACHED_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Axis 1 is a head of the queries or the keys. A key's program also writes the value."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(live_tokens):
        return
    half: tl.constexpr = HEAD_DIM // 2
    lanes = tl.arange(0, BLOCK)
    mask = lanes < half
    angles = rope_table + tl.load(positions + row).to(tl.int64) * HEAD_DIM + lanes
    cosines, sines = tl.load(angles, mask=mask, other=0.0), tl.load(angles + half, mask=mask, other=0.0)
    source = qkv + row * qkv_stride + head * HEAD_DIM + lanes
    first, second = tl.load(source, mask=mask, other=0.0), tl.load(source + half, mask=mask, other=0.0)
    new_first, new_second = first * cosines - second * sines, second * cosines + first * sines
    overwrite(source, new_first, mask)
    overwrite(source + half, new_second, mask)
    slot = tl.load(slots + row).to(tl.int64)
    if (head >= QUERY_HEADS) & (slot >= 0):
        place = (slot * CACHED_HEADS + head - QUERY_HEADS) * HEAD_DIM + lanes
        tl.store(keys + place, new_first.to(keys.dtype.element_ty), mask=mask)
        tl.store(keys + place + half, new_second.to(keys.dtype.element_ty), mask=mask)
        for offset in tl.static_range(0, HEAD_DIM, half):
            value = tl.load(source + CACHED_HEADS * HEAD_DIM + offset, mask=mask, other=0.0)
            tl.store(values + place + offset, value.to(values.dtype.element_ty), mask=mask)
