"""The ops of a residual that is several streams."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from surefoot.ops.hyper_connections import HyperGates


class StreamOps:
    def weigh_residuals(self, streams: Tensor, probe: Tensor, epsilon: float, weights: Tensor, live: Tensor) -> None:
        weights[: int(live)] = (rms_norm(streams[: int(live)], probe.shape, eps=epsilon) @ probe).softmax(1)

    def hyper_gates(self, streams: Tensor, gates: HyperGates, logits: Tensor, live: Tensor) -> None:
        count, logits = streams.shape[1], logits[: int(live)]
        norms = (streams[: int(live)].square().mean((1, 2)) + gates.norm_epsilon).rsqrt()
        logits[:] = logits * norms[:, None] * gates.scales + gates.biases
        logits[:, :count] = logits[:, :count].sigmoid() + gates.epsilon
        if logits.shape[1] > count:
            logits[:, count : 2 * count] = 2 * logits[:, count : 2 * count].sigmoid()
            mix = logits[:, 2 * count :].reshape(-1, count, count).softmax(2) + gates.epsilon
            for axis in ([2, 1] * gates.rounds)[1:]:
                mix = mix / (mix.sum(axis, keepdim=True) + gates.epsilon)
            logits[:, 2 * count :] = mix.flatten(1)

    def hyper_write(self, hidden: Tensor, weights: Tensor, streams: Tensor, live: Tensor) -> None:
        rows, count = slice(int(live)), streams.shape[1]
        writes, mix = weights[rows, count : 2 * count], weights[rows, 2 * count :].reshape(-1, count, count)
        streams[rows] = writes[:, :, None] * hidden[rows, None] + torch.einsum("rij,riw->rjw", mix, streams[rows])
