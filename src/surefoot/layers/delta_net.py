"""Gated DeltaNet: a short convolution, then a matrix for each head that every token corrects."""

import torch
from torch import Tensor

from surefoot.backends.ops.state import DeltaGates, StateSpec
from surefoot.checkpoint.layer_configs import DeltaConfig
from surefoot.layers.gathering import Gather
from surefoot.layers.linear import GatheredLinear, Linear, Part
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.short_convolution import ShortConvolution
from surefoot.layers.step import Step


class GatedDeltaNet:
    def __init__(self, scope: Scope, config: DeltaConfig, hidden_size: int, epsilon: float) -> None:
        share = scope.ranks.share_heads(config.value_heads, config.key_heads)
        heads, values, keys = share.heads, share.heads.times(config.value_dim), config.key_heads * config.key_dim
        own_values = slice(2 * keys + values.own.start, 2 * keys + values.own.stop)
        ranges = (share.shared_columns(config.key_dim), share.shared_columns(config.key_dim, keys), own_values)
        qkv = [Part("in_proj_qkv", 2 * keys + values.total, kept) for kept in ranges]
        gates = [Part(name, heads.total, heads.own) for name in ("in_proj_b", "in_proj_a")]
        self.in_proj = Linear(scope, hidden_size, *qkv, Part("in_proj_z", values.total, values.own))
        self.in_proj_gates = Linear(scope, hidden_size, *gates, exact=True)
        taps = torch.cat([part._replace(name="conv1d").read(scope, "weight", 1, config.taps) for part in qkv])
        self.conv1d = ShortConvolution(scope, taps[:, 0].T, silu=True)
        # In float64, as the last bit of torch's float32 exp depends on where an element falls among vectors.
        self.decay_rates = scope.constant(scope.read("A_log", (heads.total,), heads.own).double().exp())
        self.dt_bias = scope.constant(scope.read("dt_bias", (heads.total,), heads.own))
        self.norm = HeadNorm(scope / "norm", config.value_dim, epsilon)
        self.out_proj = GatheredLinear(scope, values.total, "out_proj", hidden_size)

        self._gather = Gather(scope, values)
        self._key_dim = config.key_dim
        update = config.key_dim + config.value_dim + 2
        self._matrices = scope.state(StateSpec(heads.size, config.key_dim * config.value_dim, per_token=update))
        self._recalled = scope.scratch("recalled", values.total)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        qkv, output_gates = self.in_proj(hidden, step).split_with_sizes(
            [self.conv1d.channels, self._gather.share.size], 1
        )
        betas, decays = self.in_proj_gates(hidden, step).chunk(2, dim=1)
        convolved, recalled = self.conv1d(qkv, step), self._gather.own(step.scratch[self._recalled])
        gates = DeltaGates(betas, decays, self.dt_bias, self.decay_rates)
        step.ops.delta_rule(convolved, gates, self._key_dim, step.states[self._matrices], step.layout, recalled)
        self.norm(recalled, step)
        step.ops.gate(recalled, output_gates, True, step.live)
        return self.out_proj(self._gather(step.scratch[self._recalled], step), step)
