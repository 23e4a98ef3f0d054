"""A packed matrix."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from surefoot.quantization.block_scaled import ScaledFormat


@dataclass(frozen=True)
class Weight:
    """A matrix of [outputs, inputs], or a stack of them, in whatever form its backend reads fastest."""

    data: Tensor
    outputs: int
    inputs: int
    bits: int | None = None  # Of each weight, if it is quantized to integers.
    unsharded_outputs: int | None = None  # If ranks share the matrix. A kernel that splits its sums goes by this.
    scaled: ScaledFormat | None = None  # If it is FP8 or MXFP4, which only the matmuls read.
    input_dtype: torch.dtype | None = None  # Then kernels round their inputs as they would for weights of this dtype.

    def cut_from(self, outputs: int) -> "Weight":
        return replace(self, unsharded_outputs=outputs)
