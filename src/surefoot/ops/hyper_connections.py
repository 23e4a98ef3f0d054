"""Hyper-connections: several residuals, [rows, residuals, width], from which `moe_sum` reads a sublayer's input."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

MOST_RESIDUALS = 8


class HyperGates(NamedTuple):
    """How a hyper-connection's logits become weights: for reading each residual, writing each, and mixing each pair."""

    scales: Tensor  # [logits], float32
    biases: Tensor  # The same
    norm_epsilon: float
    epsilon: float
    rounds: int  # Of Sinkhorn's balancing of the mix


class HyperConnectionOps(Protocol):
    def weigh_residuals(self, residuals: Tensor, probe: Tensor, epsilon: float, weights: Tensor, live: Tensor) -> None:
        """A softmax over the residuals, of each one's RMS norm dotted with `probe`."""
        weights[: int(live)] = (rms_norm(residuals[: int(live)], probe.shape, eps=epsilon) @ probe).softmax(1)

    def hyper_gates(self, residuals: Tensor, gates: HyperGates, logits: Tensor, live: Tensor) -> None:
        """Turns a projection of the unnormalised residuals into weights in place. It may be only the reads."""
        count, logits = residuals.shape[1], logits[: int(live)]
        norms = (residuals[: int(live)].square().mean((1, 2)) + gates.norm_epsilon).rsqrt()
        logits[:] = logits * norms[:, None] * gates.scales + gates.biases
        logits[:, :count] = logits[:, :count].sigmoid() + gates.epsilon
        if logits.shape[1] > count:
            logits[:, count : 2 * count] = 2 * logits[:, count : 2 * count].sigmoid()
            mix = logits[:, 2 * count :].reshape(-1, count, count).softmax(2) + gates.epsilon
            for axis in ([2, 1] * gates.rounds)[1:]:
                mix = mix / (mix.sum(axis, keepdim=True) + gates.epsilon)
            logits[:, 2 * count :] = mix.flatten(1)

    def hyper_write(self, hidden: Tensor, weights: Tensor, residuals: Tensor, live: Tensor) -> None:
        """Mixes the residuals in place, and adds `hidden` into each, by what `hyper_gates` gave."""
        rows, count = slice(int(live)), residuals.shape[1]
        writes, mix = weights[rows, count : 2 * count], weights[rows, 2 * count :].reshape(-1, count, count)
        residuals[rows] = writes[:, :, None] * hidden[rows, None] + torch.einsum("rij,riw->rjw", mix, residuals[rows])
