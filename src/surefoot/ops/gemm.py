"""Matrix products with packed weights."""

from typing import Protocol

import torch
from torch import Tensor

from surefoot.quantization.weight import Weight


class GemmOps(Protocol):
    def linear(self, inputs: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, live: Tensor) -> None:
        rows = slice(int(live))
        out[rows] = torch.nn.functional.linear(weight.format.round_activations(inputs[rows]), weight.dequantize(), bias)

    def grouped_gemm(
        self, inputs: Tensor, stack: Weight, chosen: Tensor, out: Tensor, live: Tensor, bias: Tensor | None = None
    ) -> None:
        """out[row, i] = stack[chosen[row, i]] @ inputs[row, i], plus that matrix's row of `bias`.

        A matrix that no row chose is not read.
        """
        for row in range(int(live)):
            rounded = stack.format.round_activations(inputs[row])
            out[row] = torch.einsum("ci,coi->co", rounded, stack.dequantize(chosen[row]))
            if bias is not None:
                out[row] += bias[chosen[row]]
