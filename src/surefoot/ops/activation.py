"""The ops that make each row from that row alone."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Bounds(NamedTuple):
    """On the two inputs of SwiGLU. The gate is clamped from above, and the other input from both sides."""

    gate: float
    up: float
    soft: bool = False  # If so each is bound * tanh(x / bound) instead, and the sigmoid sees the gate as it came.


class RowwiseOps(Protocol):
    def fused_add_rms_norm(
        self, hidden: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float, out: Tensor, live: Tensor
    ) -> None:
        """Adds `hidden` into `residual`, and writes the RMS norm of the sum."""

    def fused_add_layer_norm(
        self, hidden: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor, live: Tensor
    ) -> None:
        """As `fused_add_rms_norm`, with the mean taken away first and `bias` added last."""

    def head_rms_norm(self, heads: Tensor, weight: Tensor, epsilon: float, live: Tensor) -> None:
        """The RMS norm of each head, in place."""

    def add(self, first: Tensor | None, second: Tensor, scale: float, out: Tensor, live: Tensor) -> None:
        """Their sum times `scale`. `out` may be one of them."""

    def silu_and_mul(self, gate_up: Tensor, bounds: Bounds | None, out: Tensor, live: Tensor) -> None: ...

    def gate(self, values: Tensor, gates: Tensor, silu: bool, live: Tensor) -> None:
        """Multiplies in place by the sigmoid or the SiLU of `gates`, which may have just one column."""

    def gelu(self, values: Tensor, live: Tensor) -> None:
        """In place, and not the approximation by tanh."""

    def gather(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None: ...
