"""The SwiGLU feed-forward block."""

from torch import Tensor

from surefoot.layers.linear import Gather, GatheredLinear, Linear, Part, PartsReader
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.ops.activation import Bounds


class GatedMLP:
    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        width: int,
        bias: bool,
        bounds: Bounds | None = None,
        read: PartsReader | None = None,
    ) -> None:
        """`read` is for gate and up projections that are not stored apart."""
        self._gather = Gather(scope, scope.ranks.share(width))
        parts = (Part(name, width, self._gather.share.own) for name in ("gate_proj", "up_proj"))
        self.gate_up_proj = Linear(scope, hidden_size, *parts, bias=bias, read=read)
        self.down_proj = GatheredLinear(scope, width, "down_proj", hidden_size, bias)
        self._bounds = bounds
        self._activated = scope.scratch("activated", width)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        activated = step.scratch[self._activated]
        step.ops.silu_and_mul(self.gate_up_proj(hidden, step), self._bounds, self._gather.own(activated), step.live)
        return self.down_proj(self._gather(activated, step), step)
