"""Activations, and the other ops that go element by element."""

from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class ActFn(IntEnum):
    SILU = 0
    SITU = 1  # Its bounds are soft, bound * tanh(x / bound), and the sigmoid sees the gate as it came.
    GELU_TANH = 2
    SWIGLU_OAI = 3  # gate * sigmoid(alpha * gate) * (up + 1)


class Activation(NamedTuple):
    """Of a gated MLP. With bounds, the gate is first clamped from above, and the other input from both sides."""

    function: ActFn = ActFn.SILU
    gate_bound: float | None = None
    up_bound: float | None = None
    alpha: float = 1.0


SILU, GELU_TANH = Activation(), Activation(ActFn.GELU_TANH)


class ActivationOps(Protocol):
    def act_and_mul(self, gate_up: Tensor, activation: Activation, out: Tensor, live: Tensor, parts: int = 1) -> None:
        """Each of a row's `parts` has its gates and then its other inputs."""
        rows = slice(int(live))
        gate, up = (half.flatten(1) for half in torch.unflatten(gate_up[rows].float(), 1, (parts, 2, -1)).unbind(2))
        gate_bound, up_bound = activation.gate_bound or torch.inf, activation.up_bound or torch.inf
        if activation.function != ActFn.SITU:
            gate, up = gate.clamp(max=gate_bound), up.clamp(-up_bound, up_bound)
        match activation.function:
            case ActFn.SILU:
                out[rows] = torch.nn.functional.silu(gate) * up
            case ActFn.SITU:
                out[rows] = (
                    (gate / gate_bound).tanh() * gate.sigmoid() * (up / up_bound).tanh() * (gate_bound * up_bound)
                )
            case ActFn.GELU_TANH:
                out[rows] = torch.nn.functional.gelu(gate, approximate="tanh") * up
            case ActFn.SWIGLU_OAI:
                out[rows] = gate * (activation.alpha * gate).sigmoid() * (up + 1)

    def gate(self, values: Tensor, gates: Tensor, silu: bool, live: Tensor) -> None:
        """Multiplies in place by the sigmoid or the SiLU of `gates`, which may have just one column."""
        rows = slice(int(live))
        values[rows] *= torch.nn.functional.silu(gates[rows]) if silu else gates[rows].sigmoid()

    def gelu(self, values: Tensor, live: Tensor, tanh: bool = False) -> None:
        """In place: exactly, or by the approximation with `tanh`."""
        values[: int(live)] = torch.nn.functional.gelu(values[: int(live)], approximate="tanh" if tanh else "none")

    def soft_cap(self, logits: Tensor, multiplier: float, cap: float, live: Tensor) -> None:
        """Multiplies in place, and then bounds by cap * tanh(x / cap) unless `cap` is 0."""
        scaled = logits[: int(live)] * multiplier
        logits[: int(live)] = cap * (scaled / cap).tanh() if cap else scaled

    def add(self, first: Tensor | None, second: Tensor, scale: float, out: Tensor, live: Tensor) -> None:
        """Their sum times `scale`. `out` may be one of them."""
        rows = slice(int(live))
        out[rows] = (second[rows] if first is None else first[rows] + second[rows]) * scale
