"""Matrices that a checkpoint stores as small floats with scales: FP8 (e4m3) and MXFP4 (e2m1). They are never rounded.

An output's row of bytes is its codes, and then its scales.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.quantization.matrix import QuantizedMatrix
from surefoot.quantization.shape_only import is_shape_only, shape_only
from surefoot.quantization.weight import FormatId, WeightFormat

STRIP = 128  # Rows are padded with zeros to a multiple of this.
_ROW_ALIGNMENT = 16  # Bytes, which a GPU loads at once.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class ScaledFormat(WeightFormat):
    scale_dtype: torch.dtype

    def for_model(self, dtype: torch.dtype) -> "ScaledFormat":
        """Kernels then round their inputs as they would for weights of this dtype."""
        return replace(self, activation_dtype=dtype)

    def code_bytes(self, inputs: int) -> int:
        return -(-inputs * self.bits // 8)

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group_size)

    def row_bytes(self, inputs: int) -> int:
        inputs += -inputs % STRIP
        return self.code_bytes(inputs) + self.groups(inputs) * self.scale_dtype.itemsize

    def dequantize(self, rows: Tensor, inputs: int) -> Tensor:
        flat = rows.flatten(0, -2)
        scales = flat[:, self.code_bytes(inputs + -inputs % STRIP) :].view(self.scale_dtype)
        matrix = ScaledMatrix(flat[:, : self.code_bytes(inputs)], inputs, self, scales[:, : self.groups(inputs)])
        return matrix.float().view(*rows.shape[:-1], -1)


# By the size of a group.
FP8 = {
    size: ScaledFormat(FormatId[f"FP8_GROUP_{size}"], "FP8", 8, size, torch.uint8, torch.float32, torch.float32)
    for size in (32, 64, 128)
}
# Two codes to a byte, the first below, and e8m0 scales.
MXFP4 = ScaledFormat(FormatId.MXFP4, "MXFP4", 4, 32, torch.uint8, torch.float32, torch.uint8)


@dataclass(frozen=True)
class ScaledMatrix(QuantizedMatrix):
    format: ScaledFormat
    scales: Tensor  # [outputs, groups]

    @classmethod
    def shape_only(cls, outputs: int, inputs: int, format: ScaledFormat) -> "ScaledMatrix":
        codes = shape_only((outputs, format.code_bytes(inputs)), torch.uint8)
        return cls(codes, inputs, format, shape_only((outputs, format.groups(inputs)), format.scale_dtype))

    def _values(self) -> Tensor:
        if self.format.bits == 8:
            values, scales = self.codes.view(torch.float8_e4m3fn).float(), self.scales
        else:
            nibbles = torch.stack([self.codes & 15, self.codes >> 4], dim=2).flatten(1)[:, : self.inputs]
            values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=nibbles.device)[nibbles.int()]
            scales = self.scales.view(torch.float8_e8m0fnu).float()
        return values.mul_(scales.repeat_interleave(self.format.group_size, dim=1)[:, : self.inputs])

    def transposed(self) -> QuantizedMatrix:
        if is_shape_only(self.codes):
            return ScaledMatrix.shape_only(self.inputs, len(self), self.format)
        size = self.format.group_size
        tiles = self.scales[::size]
        if self.format.bits != 8 or not torch.equal(tiles.repeat_interleave(size, 0)[: len(self)], self.scales):
            return super().transposed()
        scales = tiles.T.repeat_interleave(size, 0)[: self.inputs]
        return ScaledMatrix(self.codes.T.contiguous(), len(self), self.format, scales.contiguous())

    def as_rows(self) -> Tensor:
        codes, scales = self._padded_bytes()
        return torch.cat([codes, pad(scales, (0, -scales.shape[1] % _ROW_ALIGNMENT))], dim=1)

    def as_strips(self) -> Tensor:
        codes, scales = (part.reshape(len(self), -(-self.inputs // STRIP), -1) for part in self._padded_bytes())
        return torch.cat([scales, codes], dim=2).flatten(1).view(torch.float16)

    def _padded_bytes(self) -> tuple[Tensor, Tensor]:
        codes, scales, inputs = self.codes, self.scales, self.inputs + -self.inputs % STRIP
        if self.format.bits == 8:
            # The kernels would read a NaN code as a number, so its row's scales stand in for it.
            spoiled = (codes.amax(1) == 0xFF) | (codes.view(torch.int8).amax(1) == 0x7F)
            scales = torch.where(spoiled[:, None], torch.nan, scales)
        if inputs > self.inputs:
            codes = pad(codes, (0, self.format.code_bytes(inputs) - codes.shape[1]))
            scales = pad(scales, (0, self.format.groups(inputs) - scales.shape[1]))
        return codes, scales.flatten().view(torch.uint8).view(len(self), -1)
