"""A matrix between its file and its backend: floats, or quantized as it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.errors import CheckpointError
from surefoot.quantization.shape_only import is_shape_only, join_rows, rows_of, shape_only
from surefoot.quantization.weight import Weight, WeightFormat


@dataclass(frozen=True)
class QuantizedMatrix(ABC):
    """Each of its tensors has a row for each output, so that outputs can be cut, reordered and joined anywhere."""

    codes: Tensor  # [outputs, bytes]
    inputs: int
    format: WeightFormat  # In which a backend holds it.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, picks: Tensor | slice) -> Self:
        return self._with_tensors(lambda name: rows_of(getattr(self, name), picks))

    def is_like(self, other: "Matrix") -> bool:
        """Whether they differ only in their outputs, and so can be joined as they are."""
        return type(other) is type(self) and all(
            _kind(value) == _kind(getattr(other, name)) for name, value in vars(self).items()
        )

    def joined(self, others: Sequence["Matrix"]) -> Self:
        return self._with_tensors(lambda name: join_rows([getattr(each, name) for each in (self, *others)]))

    def float(self) -> Tensor:
        return shape_only(self.shape) if is_shape_only(self.codes) else self._values()

    def transposed(self) -> "QuantizedMatrix":
        raise CheckpointError("A matrix that is stored transposed must be FP8 in square tiles. Use another model.")

    @abstractmethod
    def as_rows(self) -> Tensor:
        """The bytes that `format.dequantize` and the GPU's kernels read."""

    @abstractmethod
    def as_strips(self) -> Tensor:
        """For the CPU's `pack`: a row for each output, in which each strip's header precedes its codes.

        Its dtype is that of the floats whose panels are laid out as the format's.
        """

    @abstractmethod
    def _values(self) -> Tensor:
        """Exactly, in float32."""

    def _with_tensors(self, make: Callable[[str], Any]) -> Self:
        return replace(self, **{name: make(name) for name, value in vars(self).items() if isinstance(value, Tensor)})


Matrix = Tensor | QuantizedMatrix


def _kind(field: object) -> object:
    return (field.dtype, field.shape[1:]) if isinstance(field, Tensor) else field


def expanded(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.float()


def transposed(matrix: Matrix) -> Matrix:
    if isinstance(matrix, QuantizedMatrix):
        return matrix.transposed()
    return matrix.T if is_shape_only(matrix) else matrix.T.contiguous()


def join(matrices: Sequence[Matrix]) -> Matrix:
    """Along their outputs. Unless they are all in one format, the result is floats."""
    first, *others = matrices
    if not others:
        return first
    if isinstance(first, QuantizedMatrix) and all(map(first.is_like, others)):
        return first.joined(others)
    return join_rows([expanded(matrix) for matrix in matrices])


def with_zero_rows(matrix: Matrix, count: int) -> Matrix:
    """Further outputs. A quantized one's scales are zeros too."""

    def longer(rows: Tensor) -> Tensor:
        return join_rows([rows, rows.new_zeros(count, *rows.shape[1:])])

    if isinstance(matrix, Tensor):
        return longer(matrix)
    return matrix._with_tensors(lambda name: longer(getattr(matrix, name)))


def pack_in_rows(matrix: Matrix, format: WeightFormat, device: torch.device) -> Weight:
    """`Backend.pack` for the GPU and the reference ops."""
    rows = format.quantize(matrix.to(device)) if isinstance(matrix, Tensor) else matrix.as_rows().to(device)
    return Weight(rows, len(matrix), matrix.shape[1], format)
