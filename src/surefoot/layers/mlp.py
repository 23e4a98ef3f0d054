"""The SwiGLU feed-forward block."""

from torch import Tensor

from surefoot.layers.linear import Linear, Part
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step


class GatedMLP:
    def __init__(self, scope: Scope, hidden_size: int, width: int, bias: bool) -> None:
        self.gate_up_proj = Linear(scope, hidden_size, Part("gate_proj", width), Part("up_proj", width), bias=bias)
        self.down_proj = Linear(scope, width, Part("down_proj", hidden_size), bias=bias)
        self._activated = scope.scratch("activated", width)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        activated = step.scratch[self._activated]
        step.ops.gated_silu(self.gate_up_proj(hidden, step), activated, step.live)
        return self.down_proj(activated, step)
