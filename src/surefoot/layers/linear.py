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
    order: Tensor | None = None  # Of those outputs, if it is not the checkpoint's.

    def read(self, scope: Scope, kind: str, *inputs: int) -> Tensor:
        rows = scope.read(f"{self.name}.{kind}", (self.outputs, *inputs), self.kept)
        return rows if self.order is None else rows[self.order]


class Linear:
    def __init__(self, scope: Scope, inputs: int, *parts: Part, bias: bool = False, exact: bool = False) -> None:
        matrices = [part.read(scope, "weight", inputs) for part in parts]
        self.weight = scope.pack(matrices[0] if len(parts) == 1 else torch.cat(matrices), exact)
        self.bias = scope.constant(torch.cat([part.read(scope, "bias") for part in parts])) if bias else None
        self._out = scope.scratch("+".join(part.name for part in parts), self.weight.outputs)

    def __call__(self, inputs: Tensor, step: Step, out: Tensor | None = None) -> Tensor:
        out = step.scratch[self._out] if out is None else out
        step.ops.linear(inputs, self.weight, self.bias, out, step.live)
        return out
