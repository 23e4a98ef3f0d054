"""Weights of 8 or 4 bits in plain torch: how they are rounded, and how the GPU and the reference ops hold them.

Such a matrix is a row of bytes for each output: its levels, and then a bfloat16 scale for each group of them. With
8 bits a level is a signed byte. With 4 bits it is stored 8 above its value, and the first half of a group lies in the
low halves of the group's bytes.
"""

import functools

import torch
from torch import Tensor

from surefoot.quantization.block_scaled import Matrix, ScaledMatrix
from surefoot.quantization.weight import Weight

GROUP = 32  # The inputs that share a scale.
STRIP = 2 * GROUP  # Rows are padded with zeros to a multiple of this.
TABLE_BITS = 8  # Of embeddings and heads in any quantized model: their errors go straight into the logits.

# csrc/kernels/quantize.h explains these, and has the same arithmetic step for step.
_PEAK_LEVELS = {8: (-128, -127, -126, -125), 4: (-7, -7.4, -7.7, -8, -8.3, -8.6)}
LEAST_PEAK = 2.0**-100
_SLAB_WEIGHTS = 1 << 24


def row_bytes(inputs: int, bits: int) -> int:
    return (inputs + -inputs % STRIP) // GROUP * (GROUP * bits // 8 + torch.bfloat16.itemsize)


def quantize(matrix: Tensor, bits: int) -> Tensor:
    """In slabs, as the search holds several copies of its weights in float32."""
    return torch.cat(
        [_quantize_slab(slab, bits) for slab in torch.split(matrix, max(1, _SLAB_WEIGHTS // matrix.shape[1]))]
    )


def as_rows(matrix: Matrix, dtype: torch.dtype, bits: int | None, device: torch.device) -> Weight:
    """`Backend.pack` for the GPU and the reference ops."""
    if isinstance(matrix, ScaledMatrix):
        return Weight(matrix.as_rows().to(device), *matrix.shape, scaled=matrix.format, input_dtype=dtype)
    data = quantize(matrix.to(device), bits) if bits else matrix.to(device, dtype).contiguous()
    return Weight(data, len(matrix), matrix.shape[1], bits)


def levels_and_scales(data: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Views of the two parts of each row."""
    groups = data.shape[-1] * 2 // row_bytes(STRIP, bits)
    levels, scales = torch.split(data, [groups * GROUP * bits // 8, groups * torch.bfloat16.itemsize], dim=-1)
    return levels.view(torch.int8) if bits == 8 else levels, scales.view(torch.bfloat16)


def as_floats(weight: Weight, picks: Tensor | slice = slice(None)) -> Tensor:
    """The values of `weight.data[picks]`, whether it is quantized or not."""
    if weight.scaled:
        rows = weight.data[picks]
        return (
            ScaledMatrix.from_rows(rows.flatten(0, -2), weight.inputs, weight.scaled).float().view(*rows.shape[:-1], -1)
        )
    if weight.bits is None:
        return weight.data[picks].float()
    levels, scales = levels_and_scales(weight.data[picks], weight.bits)
    levels = torch.unflatten(levels, -1, (scales.shape[-1], -1))
    values = levels.float() if weight.bits == 8 else torch.cat([levels & 15, levels >> 4], dim=-1).float() - 8
    return (values * scales[..., None].float()).flatten(-2)[..., : weight.inputs]


def as_multiplied(inputs: Tensor, weight: Weight) -> Tensor:
    """A quantized weight meets inputs that are scaled to bytes, group by group."""
    if weight.bits is None:
        return inputs.float()
    groups = _grouped(inputs)
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK)
    levels = (groups * (torch.full_like(peaks, 127) / peaks)).round()
    return (levels * (peaks * (1 / 127))).flatten(-2)[..., : weight.inputs]


def _grouped(rows: Tensor) -> Tensor:
    return torch.unflatten(torch.nn.functional.pad(rows.float(), (0, -rows.shape[-1] % STRIP)), -1, (-1, GROUP))


def _quantize_slab(matrix: Tensor, bits: int) -> Tensor:
    weights = _grouped(matrix).permute(2, 0, 1).contiguous()
    peaks = weights.gather(0, weights.abs().argmax(0, keepdim=True))[0]
    peaks = torch.where(peaks.abs() > LEAST_PEAK, peaks, LEAST_PEAK)
    best, least_costs = torch.full_like(peaks, LEAST_PEAK), torch.full_like(peaks, torch.inf)
    for peak_level in _PEAK_LEVELS[bits]:
        scales, costs = (_divide if bits == 8 else _fit)(weights, peaks, peak_level)
        best, least_costs = torch.where(costs < least_costs, scales, best), torch.fmin(costs, least_costs)

    levels = _levels_near(weights * best.reciprocal(), bits).nan_to_num_().to(torch.int8).permute(1, 2, 0)
    if bits == 4:
        low, high = (levels + 8).chunk(2, dim=2)
        levels = low | high << 4
    scales = torch.where(weights.isfinite().all(0), best, torch.nan).bfloat16()
    return torch.cat([levels.flatten(1).view(torch.uint8), scales.view(torch.uint8)], dim=1)


def _divide(weights: Tensor, peaks: Tensor, peak_level: float) -> tuple[Tensor, Tensor]:
    scales = (peaks / torch.full_like(peaks, peak_level)).bfloat16().float()
    exact = weights * scales.reciprocal()
    return scales, _sum_in_order((_levels_near(exact, 8) - exact).square_())


def _fit(weights: Tensor, peaks: Tensor, peak_level: float) -> tuple[Tensor, Tensor]:
    shares = weights * peaks.reciprocal()
    levels = _levels_near(shares * peak_level, 4)
    counted = shares * shares * levels
    overlaps = _sum_in_order(counted * shares)
    ratios = overlaps / _sum_in_order(counted * levels)
    return (ratios * peaks).bfloat16().float(), -(ratios * overlaps)


def _levels_near(values: Tensor, bits: int) -> Tensor:
    return values.clamp(-(1 << bits - 1), (1 << bits - 1) - 1).round_()


def _sum_in_order(terms: Tensor) -> Tensor:
    """The order of torch's own sum depends on the shape, and so on the other outputs."""
    return functools.reduce(Tensor.add, terms.unbind())
