"""A matmul against one or more of the checkpoint's matrices, joined along their outputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.layers.scope import Scope
from surefoot.layers.step import Step


class Part(NamedTuple):
    name: str
    outputs: int
    kept: slice | None = None  # The range of its outputs to load; all by default.


class Linear:
    def __init__(self, scope: Scope, inputs: int, *parts: Part, bias: bool = False) -> None:
        matrices = [scope.read(f"{part.name}.weight", (part.outputs, inputs), part.kept) for part in parts]
        self.weight = scope.backend.pack(matrices[0] if len(parts) == 1 else torch.cat(matrices), scope.dtype)
        self.bias = None
        if bias:
            biases = [scope.read(f"{part.name}.bias", (part.outputs,), part.kept) for part in parts]
            self.bias = scope.constant(torch.cat(biases))
        self._out = scope.scratch("+".join(part.name for part in parts), self.weight.outputs)

    def __call__(self, inputs: Tensor, step: Step, out: Tensor | None = None) -> Tensor:
        out = step.scratch[self._out] if out is None else out
        step.ops.linear(inputs, self.weight, self.bias, out, step.live)
        return out
