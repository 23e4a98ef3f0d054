"""The ops that make each row from that row alone."""

import torch
from torch import Tensor

from surefoot.ops.activation import Bounds


class RowwiseOps:
    def fused_add_rms_norm(
        self, hidden: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float, out: Tensor, live: Tensor
    ) -> None:
        rows = slice(int(live))
        if hidden is not None:
            residual[rows] += hidden[rows]
        out[rows] = torch.nn.functional.rms_norm(residual[rows].float(), weight.shape, weight, epsilon)

    def fused_add_layer_norm(
        self, hidden: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor, live: Tensor
    ) -> None:
        rows = slice(int(live))
        residual[rows] += hidden[rows]
        out[rows] = torch.nn.functional.layer_norm(residual[rows], weight.shape, weight, bias, epsilon)

    def head_rms_norm(self, heads: Tensor, weight: Tensor, epsilon: float, live: Tensor) -> None:
        each = torch.unflatten(heads[: int(live)], 1, (-1, len(weight)))
        each[:] = torch.nn.functional.rms_norm(each.float(), weight.shape, weight, epsilon)

    def add(self, first: Tensor | None, second: Tensor, scale: float, out: Tensor, live: Tensor) -> None:
        rows = slice(int(live))
        out[rows] = (second[rows] if first is None else first[rows] + second[rows]) * scale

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
        rows = slice(int(live))
        values[rows] *= torch.nn.functional.silu(gates[rows]) if silu else gates[rows].sigmoid()

    def gelu(self, values: Tensor, live: Tensor) -> None:
        values[: int(live)] = torch.nn.functional.gelu(values[: int(live)])

    def gather(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
        out[: int(live)] = source[indices[: int(live)]]
