"""The bytes that a model's weights will take, counted by building it hollow: it is refused before they download."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from surefoot.layers.scope import Scope
from surefoot.ops.reference import ReferenceOps
from surefoot.quantization.block_scaled import Matrix, format_of
from surefoot.quantization.integer import row_bytes
from surefoot.quantization.shape_only import hollow
from surefoot.quantization.weight import Weight


class Tally:
    """As much of a backend as it takes to build a model. It keeps nothing but the size."""

    device = torch.device("cpu")
    ops = ReferenceOps()

    def __init__(self) -> None:
        self.bytes = 0
        self.formats: set[str] = set()  # Of the scaled matrices.

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return hollow(shape, dtype)

    def pack(self, matrix: Matrix, dtype: torch.dtype, bits: int | None) -> Weight:
        return self.pack_stack([matrix], 1, dtype, bits)

    def pack_stack(self, matrices: Iterable[Matrix], count: int, dtype: torch.dtype, bits: int | None) -> Weight:
        (matrix,) = deque(matrices, maxlen=1)  # Reading each one checks it. They are all alike.
        outputs, inputs = matrix.shape
        if format := format_of(matrix):
            self.formats.add(format.name)
        width = format.row_bytes(inputs) if format else row_bytes(inputs, bits) if bits else inputs * dtype.itemsize
        self.bytes += count * outputs * width
        return Weight(hollow((outputs, width), torch.uint8), outputs, inputs)


@dataclass(frozen=True)
class TallyScope(Scope):
    def constant(self, values: Tensor) -> Tensor:
        cast(Tally, self.backend).bytes += values.numel() * torch.float32.itemsize
        return hollow(values.shape)
