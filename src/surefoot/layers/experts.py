"""A mixture of SwiGLU experts. The choice stays on the device, and only the chosen experts are read."""

import torch
from torch import Tensor

from surefoot.backends.ranks import Share
from surefoot.checkpoint.layer_configs import ExpertsConfig
from surefoot.layers.gathering import Gather
from surefoot.layers.linear import Linear, Part, StackedLinear
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step


class Experts:
    def __init__(self, scope: Scope, config: ExpertsConfig, hidden_size: int, bias: bool) -> None:
        self._config = config
        self.gate = Linear(scope, hidden_size, Part("gate", config.count), exact=True)
        self.choice_bias = None
        if config.biased_choice:
            self.choice_bias = scope.constant(scope.read("gate.e_score_correction_bias", (config.count,)))
        # Every rank has a range of the outputs of every expert.
        inner, outer = scope.ranks.share(config.width), scope.ranks.share(hidden_size)
        self._gather_inner, self._gather_outer = Gather(scope, inner), Gather(scope, outer)
        self.gate_proj = _stacked(scope / "experts", "gate_proj", config.count, inner, hidden_size)
        self.up_proj = _stacked(scope / "experts", "up_proj", config.count, inner, hidden_size)
        self.down_proj = _stacked(scope / "experts", "down_proj", config.count, outer, config.width)
        self.shared = self.shared_gate = None
        if config.shared_width:
            name = "shared_expert" if config.gated_shared else "shared_experts"
            self.shared = GatedMLP(scope / name, hidden_size, config.shared_width, bias)
        if config.gated_shared:
            self.shared_gate = Linear(scope, hidden_size, Part("shared_expert_gate", 1), exact=True)
        self._scratch = [
            scope.scratch(f"experts' {name}", config.per_token * width)
            for name, width in (
                ("ids", 1),
                ("weights", 1),
                ("gate_up", 2 * inner.size),
                ("activated", inner.size),  # With one rank, this is the next.
                ("activated", config.width),
                ("outputs", outer.size),
            )
        ]
        self._mixed = scope.scratch("mixed", hidden_size)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        ops, live, each = step.ops, step.live, (self._config.per_token, -1)
        ids, weights, gate_up, *by_expert = (step.scratch[scratch] for scratch in self._scratch)
        own_activated, activated, outputs = (torch.unflatten(rows, 1, each) for rows in by_expert)
        chosen, inputs = ids.view(torch.int32), hidden[:, None].expand(-1, *each)
        ops.route(self.gate(hidden, step), self.choice_bias, self._config.routing, chosen, weights, live)
        for projection, half in zip((self.gate_proj, self.up_proj), gate_up.chunk(2, dim=1), strict=True):
            projection(inputs, chosen, torch.unflatten(half, 1, each), step)
        ops.gated_silu(gate_up, by_expert[0], live)
        self.down_proj(self._gather_inner(activated, step, own_activated), chosen, outputs, step)
        mixed = step.scratch[self._mixed]
        ops.mix(outputs, weights, self._shared(hidden, step), self._gather_outer.own(mixed), live)
        return self._gather_outer(mixed, step)

    def _shared(self, hidden: Tensor, step: Step) -> Tensor | None:
        if self.shared is None:
            return None
        shared = self._gather_outer.own(self.shared(hidden, step))
        if self.shared_gate:
            step.ops.gate(shared, self.shared_gate(hidden, step), False, step.live)
        return shared


def _stacked(scope: Scope, name: str, count: int, share: Share, inputs: int) -> StackedLinear:
    """Loads one expert at a time, from a tensor each or from one for them all, whose gate rows precede its up rows."""
    part = Part(name, share.total, share.own)

    def read(expert: int) -> Tensor:
        own = slice(expert, expert + 1)
        if not scope.has("gate_up_proj"):
            return part.matrix(scope / str(expert), inputs)
        if name == "down_proj":
            return scope.read(name, (count, share.total, inputs), own)[0, share.own]
        return scope.read("gate_up_proj", (count, 2 * share.total, inputs), own)[0].chunk(2)[name == "up_proj"][
            share.own
        ]

    stack = scope.stack(map(read, range(count)), count)
    return StackedLinear(scope, stack, [f"{expert}.{name}" for expert in range(count)], (share.total, inputs), part.cut)
