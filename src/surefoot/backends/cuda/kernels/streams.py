"""The kernels of a residual that is several streams. `SLOTS` is their count, rounded up to a power of two."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.rowwise import overwrite, row_piece, sigmoid


@triton.jit(do_not_specialize=["count"])
def weigh_streams(
    streams,
    streams_stride,
    streams_slice_stride,
    count,
    width,
    probe,
    epsilon,
    weights,
    weights_stride,
    live,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns, slots = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, SLOTS)
    if row >= tl.load(live):
        return
    probes = tl.load(probe + columns, mask=columns < width, other=0.0)
    scores = tl.full((SLOTS,), float("-inf"), tl.float32)
    for stream in range(count):
        cells = streams + row * streams_stride + stream * streams_slice_stride + columns
        values = tl.load(cells, mask=columns < width, other=0.0)
        score = tl.sum(values * probes, axis=0) / tl.sqrt_rn(tl.sum(values * values, axis=0) / width + epsilon)
        scores = tl.where(slots == stream, score, scores)
    shares = tl.exp(scores - tl.max(scores, axis=0))
    tl.store(weights + row * weights_stride + slots, shares / tl.sum(shares, axis=0), mask=slots < count)


@triton.jit
def _scaled(logits, norm, scales, biases, places, mask):
    values = tl.load(logits + places, mask=mask, other=0.0) * norm
    return values * tl.load(scales + places, mask=mask, other=0.0) + tl.load(biases + places, mask=mask, other=0.0)


@triton.jit
def hyper_gates(
    streams,
    streams_stride,
    streams_slice_stride,
    count,
    width,
    scales,
    biases,
    norm_epsilon,
    epsilon,
    rounds,
    logits,
    logits_stride,
    live,
    WRITES: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns, slots = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, SLOTS)
    if row >= tl.load(live):
        return
    squares = tl.zeros((BLOCK,), tl.float32)
    for stream in range(count):
        cells = streams + row * streams_stride + stream * streams_slice_stride + columns
        values = tl.load(cells, mask=columns < width, other=0.0)
        squares += values * values
    norm = 1.0 / tl.sqrt_rn(tl.sum(squares, axis=0) / (count * width) + norm_epsilon)
    logits, real = logits + row * logits_stride, slots < count
    overwrite(logits + slots, sigmoid(_scaled(logits, norm, scales, biases, slots, real)) + epsilon, real)
    if WRITES:
        writes = 2.0 * sigmoid(_scaled(logits, norm, scales, biases, count + slots, real))
        overwrite(logits + count + slots, writes, real)
        places, both = (2 + slots[:, None]) * count + slots[None, :], real[:, None] & real[None, :]
        mix = tl.where(real[None, :], _scaled(logits, norm, scales, biases, places, both), float("-inf"))
        mix = tl.exp(mix - tl.max(mix, axis=1)[:, None])
        mix = tl.where(both, mix / tl.sum(mix, axis=1)[:, None] + epsilon, 0.0)
        mix /= tl.sum(mix, axis=0)[None, :] + epsilon
        for _ in range(1, rounds):
            mix /= tl.sum(mix, axis=1)[:, None] + epsilon
            mix /= tl.sum(mix, axis=0)[None, :] + epsilon
        overwrite(logits + places, mix, both)


@triton.jit
def hyper_write(
    hidden,
    hidden_stride,
    weights,
    weights_stride,
    streams,
    streams_stride,
    streams_slice_stride,
    count,
    live,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    slots = tl.arange(0, SLOTS)
    real = slots < count
    weights, cells = weights + row * weights_stride + slots, streams + row * streams_stride + columns
    added = tl.load(hidden + row * hidden_stride + columns, mask=mask, other=0.0)
    sums = tl.load(weights + count, mask=real, other=0.0)[:, None] * added[None, :]
    for source in range(count):
        values = tl.load(cells + source * streams_slice_stride, mask=mask, other=0.0)
        sums += tl.load(weights + (2 + source) * count, mask=real, other=0.0)[:, None] * values[None, :]
    overwrite(cells[None, :] + slots[:, None] * streams_slice_stride, sums, real[:, None] & mask[None, :])
