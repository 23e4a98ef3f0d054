"""Linear attention by the gated delta rule: a short convolution, then a matrix a head that every token corrects."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot import ieee
from surefoot.checkpoint.config import Config
from surefoot.distributed.sharding import HeadShard, Shard
from surefoot.layers.linear import Gather, GatheredLinear, Linear, Part, fused
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.short_convolution import ShortConvolution
from surefoot.layers.step import Step, input_dtype_of
from surefoot.ops.linear_attention import DeltaGates, StateSpec
from surefoot.quantization.shape_only import join_rows


@dataclass(frozen=True)
class LinearAttentionConfig:
    layers: frozenset[int]  # The others have full attention.
    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_size: int
    gate_lower_bound: float | None = None  # See `DeltaGates`.

    @classmethod
    def read(cls, config: Config, layers: Iterable[int]) -> "LinearAttentionConfig":
        key_heads, value_heads = config.integer("linear_num_key_heads"), config.integer("linear_num_value_heads")
        if value_heads % key_heads:
            raise config.error("linear_num_key_heads", f"which does not divide {value_heads} heads. Fix the file.")
        dims = config.integer("linear_key_head_dim"), config.integer("linear_value_head_dim")
        conv_kernel_size = config.integer("linear_conv_kernel_dim", 4, minimum=2)
        return cls(frozenset(layers), key_heads, value_heads, *dims, conv_kernel_size)


class DeltaRule:
    """The matrices of this rank's heads. What they recall is normalised, gated and gathered."""

    def __init__(
        self, scope: Scope, config: LinearAttentionConfig, heads: Shard, log_rates: Tensor, bias: Tensor, norm: HeadNorm
    ) -> None:
        self.decay_rates = scope.constant(torch.from_numpy(ieee.exp(log_rates.cpu().double().numpy())))
        self.dt_bias = scope.constant(bias)
        self.norm = norm
        self._config = config
        self._gather = Gather(scope, heads.times(config.value_head_dim))
        update = config.key_head_dim + config.value_head_dim + len(bias) // heads.size + 1
        self._matrices = scope.state(
            StateSpec(heads.size, config.key_head_dim * config.value_head_dim, per_token=update)
        )
        self._recalled = scope.scratch("recalled", self._gather.shard.total)

    def __call__(
        self, qkv: Tensor, betas: Tensor, decays: Tensor, output_gates: Tensor, silu: bool, step: Step
    ) -> Tensor:
        recalled = self._gather.own(step.scratch[self._recalled])
        gates = DeltaGates(betas, decays, self.dt_bias, self.decay_rates, self._config.gate_lower_bound)
        step.ops.gated_delta_rule(
            qkv, gates, self._config.key_head_dim, step.states[self._matrices], step.batch, recalled
        )
        self.norm(recalled, step)
        step.ops.gate(recalled, output_gates, silu, step.live)
        return self._gather(step.scratch[self._recalled], step)


# What gives a rank's queries, keys, values and z, in this order, and what gives its b and a.
Projections = tuple[list[Part], list[Part]]
ProjectionLayout = Callable[[LinearAttentionConfig, HeadShard], Projections]


def separate_projections(config: LinearAttentionConfig, shard: HeadShard) -> Projections:
    heads, values = shard.heads, shard.heads.times(config.value_head_dim)
    gates = [Part(name, heads.total, heads.own) for name in ("in_proj_b", "in_proj_a")]
    return [*_qkv_parts("in_proj_qkv", config, shard), Part("in_proj_z", values.total, values.own)], gates


def _qkv_parts(name: str, config: LinearAttentionConfig, shard: HeadShard) -> list[Part]:
    """Of a tensor with all the queries, then the keys, then the values."""
    keys = Part(name, config.num_key_heads * config.key_head_dim, shard.shared_columns(config.key_head_dim))
    values = shard.heads.times(config.value_head_dim)
    return fused(name, [keys, keys, Part(name, values.total, values.own)])


class GatedDeltaNet:
    def __init__(
        self, scope: Scope, config: LinearAttentionConfig, hidden_size: int, epsilon: float, layout: ProjectionLayout
    ) -> None:
        shard = scope.ranks.shard_heads(config.num_value_heads, config.num_key_heads)
        heads, values = shard.heads, shard.heads.times(config.value_head_dim)
        qkvz, gates = layout(config, shard)
        self.in_proj = Linear(scope, hidden_size, *qkvz)
        self.in_proj_gates = Linear(scope, hidden_size, *gates, exact=True)
        self.input_dtype = input_dtype_of(self.in_proj, self.in_proj_gates)
        self.conv1d = silu_convolution(scope, _qkv_parts("conv1d", config, shard), config.conv_kernel_size)
        log_rates, bias = (scope.read(name, (heads.total,), heads.own) for name in ("A_log", "dt_bias"))
        norm = HeadNorm(scope / "norm", config.value_head_dim, epsilon)
        self.rule = DeltaRule(scope, config, heads, log_rates, bias, norm)
        self.out_proj = GatheredLinear(scope, values.total, "out_proj", hidden_size)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        projected, channels = self.in_proj(hidden, step), self.conv1d.channels
        betas, decays = self.in_proj_gates(hidden, step).chunk(2, dim=1)
        qkv, output_gates = self.conv1d(projected[:, :channels], step), projected[:, channels:]
        return self.out_proj(self.rule(qkv, betas, decays, output_gates, True, step), step)


def silu_convolution(scope: Scope, parts: list[Part], conv_kernel_size: int) -> ShortConvolution:
    weights = join_rows([part.read(scope, "weight", 1, conv_kernel_size) for part in parts])
    return ShortConvolution(scope, weights[:, 0].T, silu=True)
