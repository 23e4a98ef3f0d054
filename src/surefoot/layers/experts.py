"""A mixture of SwiGLU experts. The choice stays on the device, and only the chosen experts are read."""

from collections.abc import Iterator

import torch
from torch import Tensor

from surefoot.checkpoint.layer_configs import ExpertsConfig
from surefoot.layers.linear import Linear, Part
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
        self.gate_proj, self.up_proj, self.down_proj = (
            scope.stack(_matrices(scope / "experts", name, config, hidden_size), config.count)
            for name in ("gate_proj", "up_proj", "down_proj")
        )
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
                ("gate_up", 2 * config.width),
                ("activated", config.width),
                ("outputs", hidden_size),
            )
        ]
        self._mixed = scope.scratch("mixed", hidden_size)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        ops, live, each = step.ops, step.live, (self._config.per_token, -1)
        ids, weights, gate_up, activated, outputs = (step.scratch[scratch] for scratch in self._scratch)
        chosen, inputs = ids.view(torch.int32), hidden[:, None].expand(-1, *each)
        ops.route(self.gate(hidden, step), self.choice_bias, self._config.routing, chosen, weights, live)
        for stack, half in zip((self.gate_proj, self.up_proj), gate_up.chunk(2, dim=1), strict=True):
            ops.grouped_linear(inputs, stack, chosen, torch.unflatten(half, 1, each), live)
        ops.gated_silu(gate_up, activated, live)
        outputs = torch.unflatten(outputs, 1, each)
        ops.grouped_linear(torch.unflatten(activated, 1, each), self.down_proj, chosen, outputs, live)
        ops.mix(outputs, weights, self._shared(hidden, step), step.scratch[self._mixed], live)
        return step.scratch[self._mixed]

    def _shared(self, hidden: Tensor, step: Step) -> Tensor | None:
        shared = self.shared(hidden, step) if self.shared else None
        if shared is not None and self.shared_gate:
            step.ops.gate(shared, self.shared_gate(hidden, step), False, step.live)
        return shared


def _matrices(scope: Scope, name: str, config: ExpertsConfig, hidden_size: int) -> Iterator[Tensor]:
    """One expert at a time, from a tensor each or from one for them all, in which gate rows come before up rows."""
    shape = (hidden_size, config.width) if name == "down_proj" else (config.width, hidden_size)
    for expert in range(config.count):
        own = slice(expert, expert + 1)
        if not scope.has("gate_up_proj"):
            yield scope.read(f"{expert}.{name}.weight", shape)
        elif name == "down_proj":
            yield scope.read(name, (config.count, *shape), own)[0]
        else:
            both = scope.read("gate_up_proj", (config.count, 2 * config.width, hidden_size), own)[0]
            yield both.chunk(2)[name == "up_proj"]
