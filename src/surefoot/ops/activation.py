"""Activations, and the other ops that go element by element."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Bounds(NamedTuple):
    """On the two inputs of SwiGLU. The gate is clamped from above, and the other input from both sides."""

    gate: float
    up: float
    soft: bool = False  # If so each is bound * tanh(x / bound) instead, and the sigmoid sees the gate as it came.


class ActivationOps(Protocol):
    def silu_and_mul(self, gate_up: Tensor, bounds: Bounds | None, out: Tensor, live: Tensor) -> None:
        gate, up = gate_up[: int(live)].float().chunk(2, dim=1)
        if bounds and bounds.soft:
            out[: int(live)] = (
                (gate / bounds.gate).tanh() * gate.sigmoid() * (up / bounds.up).tanh() * (bounds.gate * bounds.up)
            )
            return
        if bounds:
            gate, up = gate.clamp(max=bounds.gate), up.clamp(-bounds.up, bounds.up)
        out[: int(live)] = torch.nn.functional.silu(gate) * up

    def gate(self, values: Tensor, gates: Tensor, silu: bool, live: Tensor) -> None:
        """Multiplies in place by the sigmoid or the SiLU of `gates`, which may have just one column."""
        rows = slice(int(live))
        values[rows] *= torch.nn.functional.silu(gates[rows]) if silu else gates[rows].sigmoid()

    def gelu(self, values: Tensor, live: Tensor) -> None:
        """In place, and not the approximation by tanh."""
        values[: int(live)] = torch.nn.functional.gelu(values[: int(live)])

    def soft_cap(self, logits: Tensor, multiplier: float, cap: float, live: Tensor) -> None:
        """Multiplies in place, and then bounds by cap * tanh(x / cap) unless `cap` is 0."""
        scaled = logits[: int(live)] * multiplier
        logits[: int(live)] = cap * (scaled / cap).tanh() if cap else scaled

    def add(self, first: Tensor | None, second: Tensor, scale: float, out: Tensor, live: Tensor) -> None:
        """Their sum times `scale`. `out` may be one of them."""
        rows = slice(int(live))
        out[rows] = (second[rows] if first is None else first[rows] + second[rows]) * scale
