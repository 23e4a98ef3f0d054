"""Launches the kernels that go row by row."""

from torch import Tensor
from triton import next_power_of_2

from surefoot.backends.cuda.kernels import rowwise
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.ops.activation import Bounds


class RowwiseOps(Launcher):
    def fused_add_rms_norm(
        self, hidden: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float, out: Tensor, live: Tensor
    ) -> None:
        self._add_norm(hidden, residual, weight, None, epsilon, out, live)

    def fused_add_layer_norm(
        self, hidden: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor, live: Tensor
    ) -> None:
        require_shape("bias", bias, len(weight))
        self._add_norm(hidden, residual, weight, bias, epsilon, out, live)

    def head_rms_norm(self, heads: Tensor, weight: Tensor, epsilon: float, live: Tensor) -> None:
        grid, block = (len(heads), heads.shape[1] // len(weight)), next_power_of_2(len(weight))
        tensors = {"heads": heads, "weight": weight, "live": live}
        self._launch(rowwise.head_norm, grid, **tensors, epsilon=epsilon, WIDTH=len(weight), BLOCK=block, warps=1)

    def add(self, first: Tensor | None, second: Tensor, scale: float, out: Tensor, live: Tensor) -> None:
        for name, tensor in (("first", first), ("second", second)):
            require_shape(name, tensor, *out.shape)
        self._launch_on_rows(rowwise.add, out, first=first, second=second, scale=float(scale), out=out, live=live)

    def silu_and_mul(self, gate_up: Tensor, bounds: Bounds | None, out: Tensor, live: Tensor) -> None:
        require_shape("gate_up", gate_up, len(out), 2 * out.shape[1])
        limits = dict(zip(("GATE_BOUND", "UP_BOUND", "SOFT"), bounds or (None, None, False), strict=True))
        self._launch_on_rows(rowwise.gated_silu, out, gate_up=gate_up, out=out, live=live, **limits)

    def gate(self, values: Tensor, gates: Tensor, silu: bool, live: Tensor) -> None:
        one_gate = gates.shape[1] == 1
        require_shape("gates", gates, len(values), 1 if one_gate else values.shape[1])
        self._launch_on_rows(rowwise.gate, values, values=values, gates=gates, live=live, SILU=silu, ONE_GATE=one_gate)

    def gelu(self, values: Tensor, live: Tensor) -> None:
        self._launch_on_rows(rowwise.gelu, values, values=values, live=live)

    def gather(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
        require_shape("out", out, len(indices), source.shape[1])
        self._launch_on_rows(
            rowwise.gather, out, source=source, source_rows=len(source), indices=indices, out=out, live=live
        )

    def _add_norm(
        self,
        hidden: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        out: Tensor,
        live: Tensor,
    ) -> None:
        for name, tensor in (("hidden", hidden), ("residual", residual)):
            require_shape(name, tensor, len(out), len(weight))
        tensors = {"hidden": hidden, "residual": residual, "weight": weight, "bias": bias, "out": out, "live": live}
        block = next_power_of_2(len(weight))
        self._launch(rowwise.add_norm, (len(out),), **tensors, epsilon=epsilon, WIDTH=len(weight), BLOCK=block, warps=8)
