"""Gated DeltaNet: a short convolution, then a matrix for each head that every token corrects."""

from torch import Tensor

from surefoot.backends.buffers import DeltaGates, StateSpec
from surefoot.checkpoint.layer_configs import DeltaConfig
from surefoot.layers.linear import Linear, Part
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step


class GatedDeltaNet:
    def __init__(self, scope: Scope, config: DeltaConfig, hidden_size: int, epsilon: float) -> None:
        heads, values = config.value_heads, config.value_heads * config.value_dim
        channels = 2 * config.key_heads * config.key_dim + values
        self._widths = {"qkv": channels, "z": values, "b": heads, "a": heads}
        parts = (Part(f"in_proj_{name}", width) for name, width in self._widths.items())
        self.in_proj = Linear(scope, hidden_size, *parts)
        self.conv1d = scope.constant(scope.read("conv1d.weight", (channels, 1, config.taps))[:, 0].T.contiguous())
        # In float64, as the last bit of torch's float32 exp depends on where an element falls among vectors.
        self.decay_rates = scope.constant(scope.read("A_log", (heads,)).double().exp())
        self.dt_bias = scope.constant(scope.read("dt_bias", (heads,)))
        self.norm = HeadNorm(scope / "norm", config.value_dim, epsilon)
        self.out_proj = Linear(scope, values, Part("out_proj", hidden_size))

        self._key_dim = config.key_dim
        self._recent_inputs = scope.state(StateSpec(1, (config.taps - 1) * channels, per_token=channels))
        update = config.key_dim + config.value_dim + 2
        self._matrices = scope.state(StateSpec(heads, config.key_dim * config.value_dim, per_token=update))
        self._convolved = scope.scratch("convolved", channels)
        self._recalled = scope.scratch("recalled", values)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        qkv, output_gates, betas, decays = self.in_proj(hidden, step).split_with_sizes(list(self._widths.values()), 1)
        convolved, recalled = step.scratch[self._convolved], step.scratch[self._recalled]
        step.ops.causal_conv(qkv, self.conv1d, step.states[self._recent_inputs], step.layout, convolved)
        gates = DeltaGates(betas, decays, self.dt_bias, self.decay_rates)
        step.ops.delta_rule(convolved, gates, self._key_dim, step.states[self._matrices], step.layout, recalled)
        self.norm(recalled, step)
        step.ops.gate(recalled, output_gates, True, step.live)
        return self.out_proj(recalled, step)
