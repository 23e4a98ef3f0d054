"""The ops of hyper-connections, which keep several residuals: [rows, residuals, width]."""

from typing import NamedTuple, Protocol

from torch import Tensor

MOST_RESIDUALS = 8


class HyperGates(NamedTuple):
    """How a hyper-connection's logits become weights: for reading each stream, writing each, and mixing each pair."""

    scales: Tensor  # [logits], float32
    biases: Tensor  # The same
    norm_epsilon: float
    epsilon: float
    rounds: int  # Of Sinkhorn's balancing of the mix


class StreamOps(Protocol):
    def weigh_residuals(self, streams: Tensor, probe: Tensor, epsilon: float, weights: Tensor, live: Tensor) -> None:
        """A softmax over the streams, of each one's RMS norm dotted with `probe`."""

    def hyper_gates(self, streams: Tensor, gates: HyperGates, logits: Tensor, live: Tensor) -> None:
        """Turns a projection of the streams, not yet normalised, into weights in place. It may have only the reads."""

    def hyper_write(self, hidden: Tensor, weights: Tensor, streams: Tensor, live: Tensor) -> None:
        """Mixes the streams in place, and adds `hidden` into each, by what `hyper_gates` gave."""
