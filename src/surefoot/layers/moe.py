"""A mixture of experts (MoE): the router, the routed experts and the shared ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.distributed.sharding import Shard
from surefoot.layers.linear import Gather, Linear, Part, StackedLinear, runs_of_one_type
from surefoot.layers.mlp import GatedMLP, MLPConfig
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer, input_dtype_of
from surefoot.ops.activation import SILU, Activation
from surefoot.ops.moe import Routing
from surefoot.quantization.matrix import Matrix, join

# From the scope of an MoE, the count of its experts, one of them, some projections and their inputs, to those matrices.
# Gate and up are asked for together, unless they have turned out to be stored in different types.
ExpertReader = Callable[[Scope, int, int, Sequence[Part], int], list[Matrix]]
# From that scope, that count and those projections, to their biases: each is [experts, the part's own outputs].
BiasReader = Callable[[Scope, int, Sequence[Part]], list[Tensor]]


@dataclass(frozen=True)
class MoEConfig:
    layers: frozenset[int]  # The others have a dense MLP.
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    routing: Routing
    e_score_correction_bias: bool = False  # Whether the router has one. It sways the choice, and not the weights.
    activation: Activation = SILU
    shared_experts: MLPConfig | None = None  # Side by side, they are one MLP.

    @property
    def choices(self) -> int:
        return self.num_experts_per_tok + self.routing.always

    @classmethod
    def read(
        cls, config: Config, layers: Iterable[int], routing: Routing, per_token_field: str = "num_experts_per_tok"
    ) -> "MoEConfig":
        """Any spelling of the count will do, as the tensors bear it out."""
        count = config.integer(config.spelling("n_routed_experts", "num_local_experts", "num_experts"))
        per_token = config.integer(per_token_field)
        if count % routing.groups or count // routing.groups < routing.group_best:
            groups_field = config.spelling("num_expert_group", "n_group")
            raise config.error(groups_field, f"which does not cut the {count} experts into equal groups. Fix the file.")
        if routing.kept_groups > routing.groups:
            raise config.error("topk_group", f"but there are only {routing.groups} groups. Fix the file.")
        if per_token > (choices := count // routing.groups * routing.kept_groups):
            raise config.error(per_token_field, f"but there are {choices} experts to choose from. Fix the file.")
        return cls(frozenset(layers), count, per_token, config.integer("moe_intermediate_size"), routing)

    def with_shared_experts(self, count: int, bias: bool = False) -> "MoEConfig":
        """Each is shaped and activated as a routed one is."""
        shared = MLPConfig(count * self.moe_intermediate_size, bias, self.activation)
        return replace(self, shared_experts=shared if count else None)


def read_moe_layers(config: Config, dense_layers: int, num_layers: int) -> list[int]:
    """Those that mlp_layer_types lists as sparse, or else all after the first `dense_layers`."""
    usual = ["dense" if index < dense_layers else "sparse" for index in range(num_layers)]
    kinds = config.layer_kinds("mlp_layer_types", ("dense", "sparse"), usual)
    return [index for index, kind in enumerate(kinds) if kind == "sparse"]


class Choice(NamedTuple):
    experts: Tensor  # [tokens, choices], int32
    weights: Tensor


class Router:
    def __init__(self, scope: Scope, config: MoEConfig, hidden_size: int, bias: bool = False) -> None:
        self._routing = config.routing
        logits = Part("gate", config.num_experts + config.routing.always)
        self.gate = Linear(scope, hidden_size, logits, bias=bias, exact=True)
        self.input_dtype = self.gate.input_dtype
        self.e_score_correction_bias = None
        if config.e_score_correction_bias:
            self.e_score_correction_bias = scope.constant(
                scope.read("gate.e_score_correction_bias", (config.num_experts,))
            )
        self._ids, self._weights = (scope.scratch(f"experts' {name}", config.choices) for name in ("ids", "weights"))

    def __call__(self, hidden: Tensor, step: Step) -> Choice:
        choice = Choice(step.scratch[self._ids].view(torch.int32), step.scratch[self._weights])
        step.ops.moe_topk(self.gate(hidden, step), self.e_score_correction_bias, self._routing, *choice, step.live)
        return choice


def read_expert(scope: Scope, count: int, expert: int, parts: Sequence[Part], inputs: int) -> list[Matrix]:
    return [_read_projection(scope, count, expert, part, inputs) for part in parts]


def _read_projection(scope: Scope, count: int, expert: int, part: Part, inputs: int) -> Matrix:
    """From a tensor of its own, or from one for them all. If that has the gate's too, its rows come first."""
    if scope.has(f"experts.{part.name}"):
        return scope.read_matrix(f"experts.{part.name}", (count, part.outputs, inputs), part.kept, expert)
    if part.name == "down_proj" or not scope.has("experts.gate_up_proj"):
        return scope.read_matrix(f"experts.{expert}.{part.name}.weight", (part.outputs, inputs), part.kept)
    own, first = part.own, part.outputs * (part.name == "up_proj")
    rows = slice(first + own.start, first + own.stop)
    return scope.read_matrix("experts.gate_up_proj", (count, 2 * part.outputs, inputs), rows, expert)


class RoutedExperts:
    """Every rank has a range of the outputs of every expert."""

    def __init__(
        self,
        scope: Scope,
        config: MoEConfig,
        width: int,
        read: ExpertReader = read_expert,
        read_biases: BiasReader | None = None,
    ) -> None:
        """`width` is that of their inputs and outputs."""
        count, experts = config.num_experts, range(config.num_experts + config.routing.always)

        def stacks(names: list[str], shard: Shard, inputs: int) -> list[StackedLinear]:
            """One for all these projections, unless they are stored in different types."""
            parts = [Part(name, shard.total, shard.own) for name in names]
            first = read(scope, count, 0, parts, inputs)

            def stacked(own: slice) -> StackedLinear:
                others = (read(scope, count, expert, parts[own], inputs) for expert in experts[1:])
                stack = scope.stack(map(join, chain([first[own]], others)), len(experts))
                modules = [[f"experts.{expert}.{name}" for expert in experts] for name in names[own]]
                bias = torch.cat(read_biases(scope, count, parts[own]), 1) if read_biases else None
                return StackedLinear(scope, stack, modules, (shard.total, inputs), parts[0].cut, config.choices, bias)

            return [stacked(own) for own in runs_of_one_type(first)]

        inner, outer = scope.ranks.shard(config.moe_intermediate_size), scope.ranks.shard(width)
        self.gate_up_proj = stacks(["gate_proj", "up_proj"], inner, width)
        (self.down_proj,) = stacks(["down_proj"], outer, config.moe_intermediate_size)
        self._gather_inner, self._gather_outer = Gather(scope, inner), Gather(scope, outer)
        self._activation = config.activation
        self.input_dtype, activated = input_dtype_of(*self.gate_up_proj), self._gather_inner.dtype_for(self.down_proj)
        self._scratch = [
            scope.scratch(f"experts' {name}", config.choices * size, dtype)
            for name, size, dtype in (
                ("gate_up", 2 * inner.size, torch.float32),
                ("activated", inner.size, activated),  # With one rank, this is the next.
                ("activated", config.moe_intermediate_size, activated),
                ("outputs", outer.size, torch.float32),
            )
        ]
        self._mixed = scope.scratch("mixed", width)

    def __call__(self, hidden: Tensor, choice: Choice, shared: Tensor | None, step: Step) -> Tensor:
        """Their weighted sum, plus `shared`."""
        choices, scratch = choice.experts.shape[1], [step.scratch[each] for each in self._scratch]
        gate_up, own_activated, activated, outputs = (torch.unflatten(rows, 1, (choices, -1)) for rows in scratch)
        for projection, out in zip(self.gate_up_proj, gate_up.chunk(len(self.gate_up_proj), dim=2), strict=True):
            projection(hidden[:, None].expand(-1, choices, -1), choice.experts, out, step)
        step.ops.act_and_mul(scratch[0], self._activation, scratch[1], step.live, choices)
        self.down_proj(self._gather_inner(activated, step, own_activated), choice.experts, outputs, step)
        mixed, own = step.scratch[self._mixed], self._gather_outer.own
        step.ops.moe_sum(outputs, choice.weights, None if shared is None else own(shared), own(mixed), step.live)
        return self._gather_outer(mixed, step)


class MoE:
    """A router, the experts that it chooses from, and those that every token shares."""

    def __init__(
        self,
        scope: Scope,
        config: MoEConfig,
        hidden_size: int,
        router: Router | None = None,
        routed: RoutedExperts | None = None,
        shared: Sublayer | None = None,
    ) -> None:
        self.router = router or Router(scope, config, hidden_size)
        self.routed = routed or RoutedExperts(scope, config, hidden_size)
        self.shared = shared
        if config.shared_experts and not shared:
            self.shared = GatedMLP(scope / "shared_experts", config.shared_experts, hidden_size)
        self.input_dtype = input_dtype_of(self.router, self.routed, self.shared)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        shared = self.shared(hidden, step) if self.shared else None
        return self.routed(hidden, self.router(hidden, step), shared, step)


def mlp_or_moe(scope: Scope, mlp: MLPConfig, moe: MoEConfig | None, hidden_size: int, layer: int) -> Sublayer:
    return MoE(scope, moe, hidden_size) if moe and layer in moe.layers else GatedMLP(scope, mlp, hidden_size)
