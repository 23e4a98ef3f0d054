"""RMS and layer norms. Axis 0 of the grid is the row."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from surefoot.backends.cuda.common import overwrite, row_piece
from surefoot.backends.cuda.launch import Launcher, require_shape


@triton.jit
def _rms_norm(values, weight, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    scale = 1.0 / tl.sqrt_rn(tl.sum(values * values, axis=0) / WIDTH + epsilon)
    return values * scale * tl.load(weight + columns, mask=columns < WIDTH, other=0.0)


@triton.jit(do_not_specialize=["hidden_stride", "residual_stride", "out_stride"])
def fused_add_norm(
    hidden,
    hidden_stride,
    residual,
    residual_stride,
    weight,
    bias,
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
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values, axis=0) / WIDTH, 0.0)
    normed = _rms_norm(values, weight, epsilon, WIDTH, BLOCK)
    if bias is not None:
        normed += tl.load(bias + columns, mask=mask, other=0.0)
    tl.store(out + row * out_stride + columns, normed, mask=mask)


@triton.jit
def norm_head(head, weight, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    values = tl.load(head + columns, mask=columns < WIDTH, other=0.0)
    overwrite(head + columns, _rms_norm(values, weight, epsilon, WIDTH, BLOCK), columns < WIDTH)


@triton.jit(do_not_specialize=["heads_stride"])
def head_rms_norm(heads, heads_stride, weight, epsilon, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        norm_head(heads + row * heads_stride + tl.program_id(1) * WIDTH, weight, epsilon, WIDTH, BLOCK)


class NormOps(Launcher):
    def fused_add_rms_norm(
        self, hidden: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float, out: Tensor, live: Tensor
    ) -> None:
        self._add_norm(hidden, residual, weight, None, epsilon, out, live)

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
        require_shape("bias", bias, len(weight))
        self._add_norm(hidden, residual, weight, bias, epsilon, out, live)

    def head_rms_norm(self, heads: Tensor, weight: Tensor, epsilon: float, live: Tensor) -> None:
        grid, block = (len(heads), heads.shape[1] // len(weight)), next_power_of_2(len(weight))
        tensors = {"heads": heads, "weight": weight, "live": live}
        self._launch(head_rms_norm, grid, **tensors, epsilon=epsilon, WIDTH=len(weight), BLOCK=block, warps=1)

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
        self._launch(fused_add_norm, (len(out),), **tensors, epsilon=epsilon, WIDTH=len(weight), BLOCK=block, warps=8)
