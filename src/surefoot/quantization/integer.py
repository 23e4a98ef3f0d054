"""Weights that are rounded to 8 or 4 bits at load.

An output's row of bytes is its quants, and then a bfloat16 scale for each group of them. With 8 bits a quant is a
signed byte. With 4 bits it is stored 8 above its value, and the first half of a group lies in the low halves of the
group's bytes.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.quantization.weight import FormatId, ScaleLayout, WeightFormat

GROUP = 32  # The inputs that share a scale.
STRIP = 2 * GROUP  # Rows are padded with zeros to a multiple of this.

# csrc/gemm/formats/integer.h explains these, and has the same arithmetic step for step.
_PEAK_QUANTS = {8: (-128, -127, -126, -125), 4: (-7, -7.4, -7.7, -8, -8.3, -8.6)}
LEAST_PEAK = 2.0**-100
_SLAB_WEIGHTS = 1 << 24


@dataclass(frozen=True)
class IntegerFormat(WeightFormat):
    scales: ScaleLayout = ScaleLayout.SCALES
    scale_dtype: torch.dtype = torch.bfloat16

    def row_bytes(self, inputs: int) -> int:
        return (inputs + -inputs % STRIP) // GROUP * (GROUP * self.bits // 8 + torch.bfloat16.itemsize)

    def dequantize(self, rows: Tensor, inputs: int) -> Tensor:
        groups = (inputs + -inputs % STRIP) // GROUP
        quants, scales = torch.split(rows, [groups * GROUP * self.bits // 8, groups * torch.bfloat16.itemsize], dim=-1)
        quants = torch.unflatten(quants, -1, (groups, -1))
        if self.bits == 8:
            values = quants.view(torch.int8).float()
        else:
            values = torch.cat([quants & 15, quants >> 4], dim=-1).float() - 8
        return (values * scales.view(torch.bfloat16)[..., None].float()).flatten(-2)[..., :inputs]

    def quantize(self, matrix: Tensor) -> Tensor:
        """In slabs, as the search holds several copies of its weights in float32."""
        slabs = torch.split(matrix, max(1, _SLAB_WEIGHTS // matrix.shape[1]))
        return torch.cat([_quantize_slab(slab, self.bits) for slab in slabs])

    def round_activations(self, activations: Tensor) -> Tensor:
        """They are scaled to bytes, group by group."""
        groups = _grouped(activations)
        peaks = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK)
        quants = (groups * (torch.full_like(peaks, 127) / peaks)).round()
        return (quants * (peaks * (1 / 127))).flatten(-2)[..., : activations.shape[-1]]


INT8 = IntegerFormat(FormatId.INT8, "int8", 8, GROUP, torch.uint8, torch.int8)
INT4 = IntegerFormat(FormatId.INT4, "int4", 4, GROUP, torch.uint8, torch.int8)
INTEGERS = {format.name: format for format in (INT8, INT4)}


def _grouped(rows: Tensor) -> Tensor:
    return torch.unflatten(torch.nn.functional.pad(rows.float(), (0, -rows.shape[-1] % STRIP)), -1, (-1, GROUP))


def _quantize_slab(matrix: Tensor, bits: int) -> Tensor:
    weights = _grouped(matrix).permute(2, 0, 1).contiguous()
    peaks = weights.gather(0, weights.abs().argmax(0, keepdim=True))[0]
    peaks = torch.where(peaks.abs() > LEAST_PEAK, peaks, LEAST_PEAK)
    best, least_costs = torch.full_like(peaks, LEAST_PEAK), torch.full_like(peaks, torch.inf)
    for peak_quant in _PEAK_QUANTS[bits]:
        scales, costs = (_divide if bits == 8 else _fit)(weights, peaks, peak_quant)
        best, least_costs = torch.where(costs < least_costs, scales, best), torch.fmin(costs, least_costs)

    quants = _quants_near(weights * best.reciprocal(), bits).nan_to_num_().to(torch.int8).permute(1, 2, 0)
    if bits == 4:
        low, high = (quants + 8).chunk(2, dim=2)
        quants = low | high << 4
    scales = torch.where(weights.isfinite().all(0), best, torch.nan).bfloat16()
    return torch.cat([quants.flatten(1).view(torch.uint8), scales.view(torch.uint8)], dim=1)


def _divide(weights: Tensor, peaks: Tensor, peak_quant: float) -> tuple[Tensor, Tensor]:
    scales = (peaks / torch.full_like(peaks, peak_quant)).bfloat16().float()
    exact = weights * scales.reciprocal()
    return scales, _sum_in_order((_quants_near(exact, 8) - exact).square_())


def _fit(weights: Tensor, peaks: Tensor, peak_quant: float) -> tuple[Tensor, Tensor]:
    fractions = weights * peaks.reciprocal()
    quants = _quants_near(fractions * peak_quant, 4)
    counted = fractions * fractions * quants
    overlaps = _sum_in_order(counted * fractions)
    ratios = overlaps / _sum_in_order(counted * quants)
    return (ratios * peaks).bfloat16().float(), -(ratios * overlaps)


def _quants_near(values: Tensor, bits: int) -> Tensor:
    return values.clamp(-(1 << bits - 1), (1 << bits - 1) - 1).round_()


def _sum_in_order(terms: Tensor) -> Tensor:
    """The order of torch's own sum depends on the shape, and so on the other outputs."""
    return functools.reduce(Tensor.add, terms.unbind())
