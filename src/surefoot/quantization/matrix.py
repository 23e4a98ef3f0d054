"""A matrix between its file and its backend: floats, or quantized as it is stored."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.quantization.block_scaled import ScaledMatrix
from surefoot.quantization.shape_only import is_shape_only, join_rows
from surefoot.quantization.weight import Weight, WeightFormat

Matrix = Tensor | ScaledMatrix


def expanded(matrix: Matrix) -> Tensor:
    return matrix.float() if isinstance(matrix, ScaledMatrix) else matrix


def transposed(matrix: Matrix) -> Matrix:
    if isinstance(matrix, ScaledMatrix):
        return matrix.transposed()
    return matrix.T if is_shape_only(matrix) else matrix.T.contiguous()


def join(matrices: Sequence[Matrix]) -> Matrix:
    """Along their outputs. Unless they are all in one format, the result is floats."""
    if len(matrices) == 1:
        return matrices[0]
    scaled = [matrix for matrix in matrices if isinstance(matrix, ScaledMatrix)]
    if len(scaled) < len(matrices) or len({matrix.format for matrix in scaled}) > 1:
        return join_rows([expanded(matrix) for matrix in matrices])
    codes, scales = join_rows([each.codes for each in scaled]), join_rows([each.scales for each in scaled])
    return replace(scaled[0], codes=codes, scales=scales)


def pack_in_rows(matrix: Matrix, format: WeightFormat, device: torch.device) -> Weight:
    """`Backend.pack` for the GPU and the reference ops."""
    rows = matrix.as_rows().to(device) if isinstance(matrix, ScaledMatrix) else format.quantize(matrix.to(device))
    return Weight(rows, len(matrix), matrix.shape[1], format)
