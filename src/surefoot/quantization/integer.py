"""Weights of 8 or 4 bits: those that are rounded at load, and those that a checkpoint stores so.

An output's row of bytes is its quants, and then the header of each strip of them. With 8 bits a quant is a signed byte.
With 4 bits it is unsigned, and the first half of a group lies in the low halves of the group's bytes. A weight is its
group's scale times the quant less the zero point. A header has the scales and then any zero points, as int16. Without
those, the zero point is 0 with 8 bits and 8 with 4.
"""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.quantization.matrix import QuantizedMatrix
from surefoot.quantization.shape_only import shape_only
from surefoot.quantization.weight import FormatId, ScaleLayout, WeightFormat

GROUP = 32  # The inputs that share a scale.
STRIP = 2 * GROUP  # Rows are padded with zeros to a multiple of this.

# csrc/gemm/quantizer.h explains these, and has the same arithmetic step for step.
_PEAK_QUANTS = {8: (-128, -127, -126, -125), 4: (-7, -7.4, -7.7, -8, -8.3, -8.6)}
LEAST_PEAK = 2.0**-100
_SLAB_WEIGHTS = 1 << 24


@dataclass(frozen=True)
class IntegerFormat(WeightFormat):
    scales: ScaleLayout = ScaleLayout.SCALES
    scale_dtype: torch.dtype = torch.bfloat16

    @property
    def header_groups(self) -> int:
        """How many scales a strip has."""
        return 1 if self.scales == ScaleLayout.SCALE_AND_ZERO else STRIP // GROUP

    @property
    def has_zeros(self) -> bool:
        return self.scales in (ScaleLayout.SCALES_AND_ZEROS, ScaleLayout.SCALE_AND_ZERO)

    @property
    def header_bytes(self) -> int:
        return self.header_groups * (self.scale_dtype.itemsize + self.has_zeros * torch.int16.itemsize)

    def code_bytes(self, inputs: int) -> int:
        return _strips(inputs) * STRIP * self.bits // 8

    def row_bytes(self, inputs: int) -> int:
        return self.code_bytes(inputs) + _strips(inputs) * self.header_bytes

    def dequantize(self, rows: Tensor, inputs: int) -> Tensor:
        quants, headers = rows.tensor_split([self.code_bytes(inputs)], dim=-1)
        if self.bits == 8:
            values = quants.view(torch.int8).float()
        else:
            quants = torch.unflatten(quants, -1, (-1, GROUP // 2))
            values = torch.cat([quants & 15, quants >> 4], dim=-1).flatten(-2).float()
        headers, cut = (
            torch.unflatten(headers, -1, (-1, self.header_bytes)),
            self.header_groups * self.scale_dtype.itemsize,
        )
        values = torch.unflatten(values, -1, (_strips(inputs), self.header_groups, -1))
        values -= headers[..., cut:].view(torch.int16)[..., None] if self.has_zeros else 8 * (self.bits == 4)
        return values.mul_(headers[..., :cut].view(self.scale_dtype)[..., None]).flatten(-3)[..., :inputs]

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


@functools.cache
def stored_format(bits: int, group: int, scale_dtype: torch.dtype, has_zeros: bool) -> IntegerFormat:
    """The smallest that holds a checkpoint's integers. `group` inputs share a scale, or all of them if it is 0."""
    shared = group % STRIP == 0 and scale_dtype.itemsize == 2
    layout = ScaleLayout.SCALE_AND_ZERO if shared else ScaleLayout.SCALES_AND_ZEROS
    return replace(
        INT8 if bits == 8 else INT4,
        name=f"{bits}-bit integers",
        scales=layout if has_zeros else ScaleLayout.SCALES,
        scale_dtype=scale_dtype,
    )


@dataclass(frozen=True)
class IntegerMatrix(QuantizedMatrix):
    """Its codes fill whole strips, in the CPU's order: byte b of a word of 4-bit codes has its inputs b and b + 4."""

    format: IntegerFormat
    headers: Tensor  # [outputs, bytes]

    @classmethod
    def of(
        cls, codes: Tensor, inputs: int, bits: int, group: int, scales: Tensor, zeros: Tensor | None
    ) -> "IntegerMatrix":
        """`scales` and `zeros` are [outputs, groups]. A group that is longer than the format's repeats them."""
        format = stored_format(bits, group, scales.dtype, zeros is not None)
        firsts = torch.arange(0, _strips(inputs) * STRIP, STRIP // format.header_groups).clamp_(max=inputs - 1)
        parts = [
            part.contiguous()
            .index_select(1, firsts // (group or inputs))
            .view(torch.uint8)
            .view(len(codes), _strips(inputs), -1)
            for part in ((scales,) if zeros is None else (scales, zeros.to(torch.int16)))
        ]
        if lacking := format.code_bytes(inputs) - codes.shape[1]:
            codes = pad(codes, (0, lacking))
        return cls(codes, inputs, format, _side_by_side(parts))

    @classmethod
    def shape_only(cls, outputs: int, inputs: int, format: IntegerFormat) -> "IntegerMatrix":
        codes = shape_only((outputs, format.code_bytes(inputs)), torch.uint8)
        return cls(codes, inputs, format, shape_only((outputs, _strips(inputs) * format.header_bytes), torch.uint8))

    def as_rows(self) -> Tensor:
        codes = self.codes
        if self.format.bits == 4:
            words = torch.unflatten(codes.view(torch.int32), 1, (-1, 2, GROUP // 16))
            low, high = (torch.stack([half, half >> 4], dim=3) & 0x0F0F0F0F for half in words.unbind(2))
            codes = (low | high << 4).flatten(1).view(torch.uint8)
        return torch.cat([codes, self.headers], dim=1)

    def as_strips(self) -> Tensor:
        parts = [torch.unflatten(part, 1, (_strips(self.inputs), -1)) for part in (self.headers, self.codes)]
        return _side_by_side(parts).view(torch.float32)

    def _values(self) -> Tensor:
        return self.format.dequantize(self.as_rows(), self.inputs).contiguous()


def _strips(inputs: int) -> int:
    return -(-inputs // STRIP)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    """Each is bytes of [outputs, strips, some]. They are moved in the widest units that they allow."""
    unit = torch.int16 if any(part.shape[2] % 4 for part in parts) else torch.int32
    return torch.cat([part.view(unit) for part in parts], dim=2).flatten(1).view(torch.uint8)


def _grouped(rows: Tensor) -> Tensor:
    return torch.unflatten(pad(rows.float(), (0, -rows.shape[-1] % STRIP)), -1, (-1, GROUP))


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
