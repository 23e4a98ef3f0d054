"""Attention residuals: a sublayer reads a mix, by a softmax, of the sums of blocks of layers.

They are streams, [tokens, streams, width]. The first is the running sum of this block. The embeddings and the sums of
the finished blocks follow.
"""

import torch
from torch import Tensor

from surefoot.layers.residual import Residual
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step


class StreamMix:
    def __init__(self, scope: Scope, name: str, count: int, width: int, epsilon: float) -> None:
        """It reads the first `count` streams."""
        gains = scope.constant(scope.read(f"{name}_res_norm.weight", (width,)))
        self.probe = gains * scope.constant(scope.read(f"{name}_res_proj.weight", (1, width))[0])
        # An adapter of all linear layers has this one too, to no effect: the model's own code reads only its weight.
        scope.lora_site([f"{name}_res_proj"], (1, width), (1, width))
        self.count = count
        self._epsilon = epsilon
        self._weights = scope.scratch("streams' weights", count)
        self._mixed = scope.scratch("mixed streams", width)

    def __call__(self, hidden: Tensor | None, streams: Tensor, step: Step) -> Tensor:
        """First adds `hidden`, if there is one, into the running sum."""
        if hidden is not None:
            step.ops.add(hidden, streams[:, 0], 1, streams[:, 0], step.live)
        weights, mixed = step.scratch[self._weights], step.scratch[self._mixed]
        step.ops.weigh_residuals(streams[:, : self.count], self.probe, self._epsilon, weights, step.live)
        step.ops.moe_sum(streams[:, : self.count], weights, None, mixed, step.live)
        return mixed


def begin_block(hidden: Tensor, streams: Tensor, place: int, step: Step) -> None:
    """Sets the running sum aside as the stream `place`, and starts the next from `hidden`."""
    step.ops.add(None, streams[:, 0], 1, streams[:, place], step.live)
    step.ops.add(None, hidden, 1, streams[:, 0], step.live)


class AttentionResidual(Residual):
    def __init__(self, scope: Scope, count: int, width: int, epsilon: float) -> None:
        self.output_mix = StreamMix(scope, "output_attn", count, width, epsilon)
        self._streams = scope.scratch("streams", count * width)

    def enter(self, embeddings: Tensor, step: Step) -> Tensor:
        streams = torch.unflatten(step.scratch[self._streams], 1, (self.output_mix.count, -1))
        step.ops.add(None, embeddings, 1, streams[:, 0], step.live)
        return streams

    def tap(self, hidden: Tensor | None, residual: Tensor, out: Tensor, step: Step) -> None:
        """The running sum, which is what the model's own code hands from one layer to the next."""
        super().tap(hidden, residual[:, 0], out, step)

    def leave(self, hidden: Tensor | None, residual: Tensor, step: Step) -> tuple[Tensor | None, Tensor]:
        return None, self.output_mix(hidden, residual, step)
