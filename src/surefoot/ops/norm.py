"""RMS and layer norms."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm


class NormOps(Protocol):
    def fused_add_rms_norm(
        self, hidden: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float, out: Tensor, live: Tensor
    ) -> None:
        """Adds `hidden` into `residual`, and writes the RMS norm of the sum."""
        rows = slice(int(live))
        if hidden is not None:
            residual[rows] += hidden[rows]
        out[rows] = rms_norm(residual[rows].float(), weight.shape, weight, epsilon)

    def fused_add_layer_norm(
        self,
        hidden: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        bias: Tensor,
        epsilon: float,
        out: Tensor,
        live: Tensor,
    ) -> None:
        """As `fused_add_rms_norm`, with the mean taken away first and `bias` added last."""
        rows = slice(int(live))
        if hidden is not None:
            residual[rows] += hidden[rows]
        out[rows] = layer_norm(residual[rows], weight.shape, weight, bias, epsilon)

    def head_rms_norm(self, heads: Tensor, weight: Tensor, epsilon: float, live: Tensor) -> None:
        """The RMS norm of each head, in place."""
        each = torch.unflatten(heads[: int(live)], 1, (-1, len(weight)))
        each[:] = rms_norm(each.float(), weight.shape, weight, epsilon)
