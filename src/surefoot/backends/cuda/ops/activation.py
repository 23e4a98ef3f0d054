"""Activations, and the other kernels that go element by element. Axis 0 of the grid is the row."""

import triton
import triton.language as tl
from torch import Tensor

from surefoot.backends.cuda.common import overwrite, row_piece, sigmoid, silu, soft_bound
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.ops.activation import ActFn, Activation

_SITU = tl.constexpr(int(ActFn.SITU))
_GELU_TANH = tl.constexpr(int(ActFn.GELU_TANH))
_SWIGLU_OAI = tl.constexpr(int(ActFn.SWIGLU_OAI))


@triton.jit
def _gelu_tanh(values):
    """(1 + tanh(x)) / 2 is the sigmoid of 2x."""
    return values * sigmoid(values * (values * values * 0.0713548163 + 1.59576912))


@triton.jit
def act_and_mul(
    gate_up,
    gate_up_stride,
    out,
    out_stride,
    live,
    FUNCTION: tl.constexpr,
    GATE_BOUND: tl.constexpr,
    UP_BOUND: tl.constexpr,
    ALPHA: tl.constexpr,
    PART_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    cells = gate_up + row * gate_up_stride + columns // PART_WIDTH * PART_WIDTH + columns
    gates, up = tl.load(cells, mask=mask, other=0.0), tl.load(cells + PART_WIDTH, mask=mask, other=0.0)
    if FUNCTION == _SITU:
        result = soft_bound(gates, GATE_BOUND) * sigmoid(gates) * soft_bound(up, UP_BOUND)
    else:
        if GATE_BOUND is not None:
            gates = tl.where(gates > GATE_BOUND, GATE_BOUND, gates)
        if UP_BOUND is not None:
            up = tl.where(up > UP_BOUND, UP_BOUND, tl.where(up < -UP_BOUND, -UP_BOUND, up))
        if FUNCTION == _GELU_TANH:
            result = _gelu_tanh(gates) * up
        elif FUNCTION == _SWIGLU_OAI:
            result = gates * sigmoid(gates * ALPHA) * (up + 1.0)
        else:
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
def gelu(values, values_stride, live, TANH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    cells = values + row * values_stride + columns
    inputs = tl.load(cells, mask=mask, other=0.0)
    overwrite(cells, _gelu_tanh(inputs) if TANH else inputs * (0.5 + 0.5 * tl.erf(inputs * 0.7071067811865476)), mask)


@triton.jit(do_not_specialize=["live"])
def soft_cap(logits, logits_stride, multiplier, live, CAP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    values = tl.load(logits + row * logits_stride + columns, mask=mask, other=0.0) * multiplier
    if CAP > 0:
        values = soft_bound(values, CAP)
    overwrite(logits + row * logits_stride + columns, values, mask)


@triton.jit(do_not_specialize=["live"])
def add(
    first, first_stride, second, second_stride, scale, out, out_stride, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    values = tl.load(second + row * second_stride + columns, mask=mask, other=0.0)
    if first is not None:
        values += tl.load(first + row * first_stride + columns, mask=mask, other=0.0)
    overwrite(out + row * out_stride + columns, values * scale, mask)


class ActivationOps(Launcher):
    def act_and_mul(self, gate_up: Tensor, activation: Activation, out: Tensor, live: Tensor, parts: int = 1) -> None:
        require_shape("gate_up", gate_up, len(out), 2 * out.shape[1])
        if out.shape[1] % parts:
            raise ValueError("parts must divide the width of out")
        options = {name.upper(): value for name, value in activation._asdict().items()}
        options |= {"FUNCTION": int(activation.function), "PART_WIDTH": out.shape[1] // parts}
        self._launch_on_rows(act_and_mul, out, gate_up=gate_up, out=out, live=live, **options)

    def gate(self, values: Tensor, gates: Tensor, silu: bool, live: Tensor) -> None:
        one_gate = gates.shape[1] == 1
        require_shape("gates", gates, len(values), 1 if one_gate else values.shape[1])
        self._launch_on_rows(gate, values, values=values, gates=gates, live=live, SILU=silu, ONE_GATE=one_gate)

    def gelu(self, values: Tensor, live: Tensor, tanh: bool = False) -> None:
        self._launch_on_rows(gelu, values, values=values, live=live, TANH=tanh)

    def soft_cap(self, logits: Tensor, multiplier: float, cap: float, live: Tensor) -> None:
        self._launch_on_rows(soft_cap, logits, logits=logits, multiplier=float(multiplier), live=live, CAP=float(cap))

    def add(self, first: Tensor | None, second: Tensor, scale: float, out: Tensor, live: Tensor) -> None:
        for name, tensor in (("first", first), ("second", second)):
            require_shape(name, tensor, *out.shape)
        self._launch_on_rows(add, out, first=first, second=second, scale=float(scale), out=out, live=live)
