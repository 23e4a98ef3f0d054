"""A mixture of experts: the router, the routed experts and the shared ones."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.distributed.sharding import Shard
from surefoot.errors import CheckpointError
from surefoot.layers.config import MoEConfig
from surefoot.layers.linear import Gather, Linear, Part, StackedLinear
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.quantization.block_scaled import Matrix

# From the scope of a block, the count of its experts, one of them, a projection and its inputs, to that matrix.
ExpertReader = Callable[[Scope, int, int, Part, int], Matrix]


class Choice(NamedTuple):
    experts: Tensor  # [tokens, choices], int32
    weights: Tensor


class Router:
    def __init__(self, scope: Scope, config: MoEConfig, hidden_size: int) -> None:
        self._routing = config.routing
        self.gate = Linear(scope, hidden_size, Part("gate", config.count + config.routing.always), exact=True)
        self.choice_bias = None
        if config.biased_choice:
            self.choice_bias = scope.constant(scope.read("gate.e_score_correction_bias", (config.count,)))
        self._ids, self._weights = (scope.scratch(f"experts' {name}", config.choices) for name in ("ids", "weights"))

    def __call__(self, hidden: Tensor, step: Step) -> Choice:
        choice = Choice(step.scratch[self._ids].view(torch.int32), step.scratch[self._weights])
        step.ops.moe_topk(self.gate(hidden, step), self.choice_bias, self._routing, *choice, step.live)
        return choice


class TableRouter(Router):
    """A token's id fixes its experts, and the gate only weighs them."""

    def __init__(self, scope: Scope, config: MoEConfig, hidden_size: int, vocab_size: int) -> None:
        super().__init__(scope, config, hidden_size)
        self._routing = config.routing._replace(preset=True)
        table = scope.weights.read_ids(f"{scope.prefix}gate.tid2eid", vocab_size, config.per_token)
        if table.min() < 0 or table.max() >= config.count:
            raise CheckpointError(
                f"{scope.prefix}gate.tid2eid names experts outside the {config.count} that config.json gives. "
                "Check that config.json belongs to these weights."
            )
        # `gather` copies bits, whatever they stand for.
        self.table = table.to(scope.backend.device, torch.int32).contiguous().view(torch.float32)

    def __call__(self, hidden: Tensor, step: Step) -> Choice:
        step.ops.gather(self.table, step.layout.token_ids, step.scratch[self._ids], step.live)
        return super().__call__(hidden, step)


def read_expert(block: Scope, count: int, expert: int, part: Part, inputs: int) -> Matrix:
    """From a tensor of its own, or from one for them all, whose gate rows precede its up rows."""
    if not block.has("experts.gate_up_proj"):
        return block.read_matrix(f"experts.{expert}.{part.name}.weight", (part.outputs, inputs), part.kept)
    if part.name == "down_proj":
        return block.read_matrix("experts.down_proj", (count, part.outputs, inputs), part.kept, expert)
    own, first = part.own, part.outputs * (part.name == "up_proj")
    rows = slice(first + own.start, first + own.stop)
    return block.read_matrix("experts.gate_up_proj", (count, 2 * part.outputs, inputs), rows, expert)


class RoutedExperts:
    """Every rank has a range of the outputs of every expert."""

    def __init__(self, scope: Scope, config: MoEConfig, width: int, read: ExpertReader = read_expert) -> None:
        """`width` is that of their inputs and outputs."""

        def stacked(name: str, share: Shard, inputs: int) -> StackedLinear:
            part, experts = Part(name, share.total, share.own), range(config.count + config.routing.always)
            stack = scope.stack((read(scope, config.count, expert, part, inputs) for expert in experts), len(experts))
            modules = [f"experts.{expert}.{name}" for expert in experts]
            return StackedLinear(scope, stack, modules, (share.total, inputs), part.cut)

        inner, outer = scope.ranks.share(config.width), scope.ranks.share(width)
        self.gate_proj, self.up_proj = (stacked(name, inner, width) for name in ("gate_proj", "up_proj"))
        self.down_proj = stacked("down_proj", outer, config.width)
        self._gather_inner, self._gather_outer = Gather(scope, inner), Gather(scope, outer)
        self._bounds = config.bounds
        self._scratch = [
            scope.scratch(f"experts' {name}", config.choices * size)
            for name, size in (
                ("gate_up", 2 * inner.size),
                ("activated", inner.size),  # With one rank, this is the next.
                ("activated", config.width),
                ("outputs", outer.size),
            )
        ]
        self._mixed = scope.scratch("mixed", width)

    def __call__(self, hidden: Tensor, choice: Choice, shared: Tensor | None, step: Step) -> Tensor:
        """Their weighted sum, plus `shared`."""
        each = (choice.experts.shape[1], -1)
        gate_up, *by_expert = (step.scratch[scratch] for scratch in self._scratch)
        own_activated, activated, outputs = (torch.unflatten(rows, 1, each) for rows in by_expert)
        for projection, half in zip((self.gate_proj, self.up_proj), gate_up.chunk(2, dim=1), strict=True):
            projection(hidden[:, None].expand(-1, *each), choice.experts, torch.unflatten(half, 1, each), step)
        step.ops.silu_and_mul(gate_up, self._bounds, by_expert[0], step.live)
        self.down_proj(self._gather_inner(activated, step, own_activated), choice.experts, outputs, step)
        mixed, own = step.scratch[self._mixed], self._gather_outer.own
        step.ops.moe_sum(outputs, choice.weights, None if shared is None else own(shared), own(mixed), step.live)
        return self._gather_outer(mixed, step)


class MoE:
    """A router, the experts that it chooses from, and those that every token shares."""

    def __init__(
        self, scope: Scope, config: MoEConfig, hidden_size: int, bias: bool, router: Router | None = None
    ) -> None:
        self.router = router or Router(scope, config, hidden_size)
        self.routed = RoutedExperts(scope, config, hidden_size)
        self.shared = self.shared_gate = None
        if config.shared_width:
            name = "shared_expert" if config.gated_shared else "shared_experts"
            self.shared = GatedMLP(scope / name, hidden_size, config.shared_width, bias, config.bounds)
        if config.gated_shared:
            self.shared_gate = Linear(scope, hidden_size, Part("shared_expert_gate", 1), exact=True)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        shared = self.shared(hidden, step) if self.shared else None
        if shared is not None and self.shared_gate:
            step.ops.gate(shared, self.shared_gate(hidden, step), False, step.live)
        return self.routed(hidden, self.router(hidden, step), shared, step)
