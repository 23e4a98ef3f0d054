"""A causal convolution of each channel over a request's last few tokens."""

from torch import Tensor

from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.ops.linear_attention import StateSpec


class ShortConvolution:
    def __init__(self, scope: Scope, weight: Tensor, silu: bool) -> None:
        """`weight` is [conv_kernel_size, channels], and its last row is for the token itself."""
        self.weight, self.channels = scope.constant(weight.contiguous()), weight.shape[1]
        self._silu = silu
        self._recent_inputs = scope.state(StateSpec(1, (len(weight) - 1) * self.channels, per_token=self.channels))
        self._convolved = scope.scratch("convolved", self.channels)

    def __call__(self, inputs: Tensor, step: Step, out: Tensor | None = None) -> Tensor:
        """By default the result is in scratch that every convolution of this width shares. It cannot be `inputs`."""
        out = step.scratch[self._convolved] if out is None else out
        step.ops.causal_conv1d(inputs, self.weight, self._silu, step.states[self._recent_inputs], step.batch, out)
        return out
