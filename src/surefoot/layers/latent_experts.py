"""Experts that work on a narrow projection of the stream. The router and the shared experts read all of it."""

from torch import Tensor

from surefoot.checkpoint.configs.layers import MoEConfig
from surefoot.layers.linear import GatheredLinear
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.moe import RoutedExperts, Router
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step


class LatentMoE:
    def __init__(self, scope: Scope, config: MoEConfig, hidden_size: int, width: int, epsilon: float | None) -> None:
        """`epsilon` is that of the norm of the experts' sum, if there is one."""
        self.router = Router(scope, config, hidden_size)
        self.down_proj = GatheredLinear(scope, hidden_size, "routed_expert_down_proj", width)
        self.routed = RoutedExperts(scope, config, width)
        self.norm = None if epsilon is None else HeadNorm(scope / "routed_expert_norm", width, epsilon)
        self.up_proj = GatheredLinear(scope, width, "routed_expert_up_proj", hidden_size)
        self.shared = None
        if config.shared_width:
            self.shared = GatedMLP(scope / "shared_experts", hidden_size, config.shared_width, False, config.bounds)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        mixed = self.routed(self.down_proj(hidden, step), self.router(hidden, step), None, step)
        if self.norm:
            self.norm(mixed, step)
        out = self.up_proj(mixed, step)
        if self.shared:
            step.ops.add(self.shared(hidden, step), out, 1, out, step.live)
        return out
