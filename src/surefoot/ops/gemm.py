"""Matmuls."""

from typing import Protocol

from torch import Tensor

from surefoot.quantization.weight import Weight


class MatmulOps(Protocol):
    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None: ...

    def linear(self, inputs: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, live: Tensor) -> None: ...

    def grouped_gemm(self, inputs: Tensor, stack: Weight, chosen: Tensor, out: Tensor, live: Tensor) -> None:
        """out[row, i] = stack[chosen[row, i]] @ inputs[row, i]. A matrix that no row chose is not read."""
