"""Hyper-connections. `SLOTS` is the number of residuals, rounded up to a power of two."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from surefoot.backends.cuda.common import overwrite, row_piece, sigmoid
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.ops.hyper_connections import HyperGates


@triton.jit(do_not_specialize=["count"])
def weigh_residuals(
    residuals,
    residuals_stride,
    residuals_slice_stride,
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
    for residual in range(count):
        cells = residuals + row * residuals_stride + residual * residuals_slice_stride + columns
        values = tl.load(cells, mask=columns < width, other=0.0)
        score = tl.sum(values * probes, axis=0) / tl.sqrt_rn(tl.sum(values * values, axis=0) / width + epsilon)
        scores = tl.where(slots == residual, score, scores)
    shares = tl.exp(scores - tl.max(scores, axis=0))
    tl.store(weights + row * weights_stride + slots, shares / tl.sum(shares, axis=0), mask=slots < count)


@triton.jit
def _scaled(logits, norm, scales, biases, places, mask):
    values = tl.load(logits + places, mask=mask, other=0.0) * norm
    return values * tl.load(scales + places, mask=mask, other=0.0) + tl.load(biases + places, mask=mask, other=0.0)


@triton.jit
def hyper_gates(
    residuals,
    residuals_stride,
    residuals_slice_stride,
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
    for residual in range(count):
        cells = residuals + row * residuals_stride + residual * residuals_slice_stride + columns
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
    residuals,
    residuals_stride,
    residuals_slice_stride,
    count,
    live,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    slots = tl.arange(0, SLOTS)
    real = slots < count
    weights, cells = weights + row * weights_stride + slots, residuals + row * residuals_stride + columns
    added = tl.load(hidden + row * hidden_stride + columns, mask=mask, other=0.0)
    sums = tl.load(weights + count, mask=real, other=0.0)[:, None] * added[None, :]
    for source in range(count):
        values = tl.load(cells + source * residuals_slice_stride, mask=mask, other=0.0)
        sums += tl.load(weights + (2 + source) * count, mask=real, other=0.0)[:, None] * values[None, :]
    overwrite(cells[None, :] + slots[:, None] * residuals_slice_stride, sums, real[:, None] & mask[None, :])


class HyperConnectionOps(Launcher):
    def weigh_residuals(self, residuals: Tensor, probe: Tensor, epsilon: float, weights: Tensor, live: Tensor) -> None:
        require_shape("residuals", residuals, *weights.shape, len(probe))
        given = {"probe": probe, "epsilon": epsilon, "weights": weights, "live": live, **_described(residuals)}
        self._launch(weigh_residuals, (len(residuals),), **given, BLOCK=next_power_of_2(len(probe)), warps=8)

    def hyper_gates(self, residuals: Tensor, gates: HyperGates, logits: Tensor, live: Tensor) -> None:
        rows, count, width = residuals.shape
        writes = len(gates.biases) != count
        require_shape("logits", logits, rows, count * (2 + count) if writes else count)
        given = {**gates._asdict(), "logits": logits, "live": live, **_described(residuals), "WRITES": writes}
        self._launch(hyper_gates, (rows,), **given, BLOCK=next_power_of_2(width))

    def hyper_write(self, hidden: Tensor, weights: Tensor, residuals: Tensor, live: Tensor) -> None:
        rows, count, width = residuals.shape
        require_shape("hidden", hidden, rows, width)
        require_shape("weights", weights, rows, count * (2 + count))
        given = {"hidden": hidden, "weights": weights, "live": live, **_described(residuals)}
        self._launch_on_rows(hyper_write, hidden, **given)


def _described(residuals: Tensor) -> dict[str, object]:
    _, count, width = residuals.shape
    return {"residuals": residuals, "count": count, "width": width, "SLOTS": next_power_of_2(count)}
