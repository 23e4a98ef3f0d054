"""Random weights of any shape, for `--load-format dummy`: a real model's speed without its files."""

import math
import zlib

import torch
from torch import Tensor

from surefoot.checkpoint.quant_methods import QuantMethod
from surefoot.checkpoint.quant_methods.method import shape_only_matrix
from surefoot.quantization.block_scaled import ScaledFormat, ScaledMatrix
from surefoot.quantization.integer import STRIP, IntegerFormat, IntegerMatrix
from surefoot.quantization.matrix import Matrix
from surefoot.quantization.shape_only import shape_only

# Clearing the top bit of each FP8 exponent leaves no NaN. The codes of either format then have about this RMS.
_FP8_MASK = 0xBF
_CODE_RMS = {8: 0.6, 4: 2.9}
_E8M0_BIAS = 127


def counting_ids(shape: tuple[int, ...]) -> Tensor:
    """A vector is zeros. Each row of a table counts up from zero."""
    return torch.arange(shape[-1]).expand(shape) * (len(shape) > 1)


def random_scaled(outputs: int, inputs: int, format: ScaledFormat, generator: torch.Generator) -> ScaledMatrix:
    codes = _random_bytes(outputs, format.code_bytes(inputs), generator)
    scale = 1 / math.sqrt(inputs) / _CODE_RMS[format.bits]
    stored = scale if format.bits == 8 else _E8M0_BIAS + round(math.log2(scale))
    scales = torch.full((outputs, format.groups(inputs)), stored, dtype=format.scale_dtype)
    return ScaledMatrix(codes.bitwise_and_(_FP8_MASK) if format.bits == 8 else codes, inputs, format, scales)


def random_integers(outputs: int, inputs: int, format: IntegerFormat, generator: torch.Generator) -> IntegerMatrix:
    """The groups' scales take turns in sign, as the codes' mean lies half a step below their zero point."""
    codes, group = _random_bytes(outputs, format.code_bytes(inputs), generator), STRIP // format.header_groups
    signs = 1 - 2 * ((torch.arange(outputs)[:, None] + torch.arange(-(-inputs // group))) % 2)
    scales = (signs * math.sqrt(12 / inputs) / 2**format.bits).to(format.scale_dtype)
    zeros = torch.full(scales.shape, 8 * (format.bits == 4)) if format.has_zeros else None
    return IntegerMatrix.of(codes, inputs, format.bits, group, scales, zeros)


def _random_bytes(rows: int, width: int, generator: torch.Generator) -> Tensor:
    """Drawn eight at a time."""
    words = torch.empty(-(-rows * width // 8), dtype=torch.int64).random_(-(2**63), None, generator=generator)
    return words.view(torch.uint8)[: rows * width].view(rows, width)


class DummyWeights:
    """A tensor's values depend only on its name and the kind of device. Without a device they are shape-only."""

    mixes_types = False

    def __init__(self, device: torch.device | None, method: QuantMethod | None = None) -> None:
        self._device = device
        self._method = method

    def __contains__(self, name: str) -> bool:
        return False

    def shape(self, name: str) -> tuple[int, ...] | None:
        return None

    def read(self, name: str, shape: tuple[int, ...], rows: slice | None = None) -> Tensor:
        tensor = torch.empty(shape, device=self._device) if self._device else shape_only(shape)
        if self._device and not tensor.is_meta:
            # Scaled so that activations stay near 1, and so finite in every dtype.
            bound = math.sqrt(3 / shape[-1]) if len(shape) > 1 else 1
            # With other bounds torch would round in a way that depends on the processor.
            tensor.uniform_(-1, 1, generator=_generator(name, self._device)).mul_(bound)
        return tensor if rows is None else tensor[rows]

    def read_matrix(
        self, name: str, shape: tuple[int, ...], rows: slice | None = None, index: int | None = None
    ) -> Matrix:
        if index is not None:
            return self.read(name, shape)[index, rows or slice(None)]
        format = self._method and self._method.dummy_format(name)
        if not format:
            return self.read(name, shape, rows)
        if not self._device:
            return shape_only_matrix(shape[0], shape[1], format)[rows or slice(None)]
        (outputs, inputs), generator = shape, _generator(name, torch.device("cpu"))
        if isinstance(format, IntegerFormat):
            return random_integers(outputs, inputs, format, generator)[rows or slice(None)]
        return random_scaled(outputs, inputs, format, generator)[rows or slice(None)]

    def must_stay_exact(self, name: str) -> bool:
        return False

    def input_order(self, name: str) -> Tensor | None:
        return None

    def read_ids(self, name: str, *shape: int) -> Tensor:
        return counting_ids(shape)

    def table(self, module: str) -> str:
        return module

    def leave_uncounted(self, name: str) -> None:
        pass

    def skip(self, name: str) -> None:
        pass

    def skip_all(self, prefix: str) -> None:
        pass

    def finish(self) -> None:
        pass


def _generator(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
