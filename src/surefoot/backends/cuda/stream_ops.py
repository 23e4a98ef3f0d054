"""Launches the kernels of a residual that is several streams."""

from torch import Tensor
from triton import next_power_of_2

from surefoot.backends.cuda.kernels import streams as kernels
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.ops.hyper_connections import HyperGates


class StreamOps(Launcher):
    def weigh_residuals(self, streams: Tensor, probe: Tensor, epsilon: float, weights: Tensor, live: Tensor) -> None:
        require_shape("streams", streams, *weights.shape, len(probe))
        given = {"probe": probe, "epsilon": epsilon, "weights": weights, "live": live, **_described(streams)}
        self._launch(kernels.weigh_streams, (len(streams),), **given, BLOCK=next_power_of_2(len(probe)), warps=8)

    def hyper_gates(self, streams: Tensor, gates: HyperGates, logits: Tensor, live: Tensor) -> None:
        rows, count, width = streams.shape
        writes = len(gates.biases) != count
        require_shape("logits", logits, rows, count * (2 + count) if writes else count)
        given = {**gates._asdict(), "logits": logits, "live": live, **_described(streams), "WRITES": writes}
        self._launch(kernels.hyper_gates, (rows,), **given, BLOCK=next_power_of_2(width))

    def hyper_write(self, hidden: Tensor, weights: Tensor, streams: Tensor, live: Tensor) -> None:
        rows, count, width = streams.shape
        require_shape("hidden", hidden, rows, width)
        require_shape("weights", weights, rows, count * (2 + count))
        given = {"hidden": hidden, "weights": weights, "live": live, **_described(streams)}
        self._launch_on_rows(kernels.hyper_write, hidden, **given)


def _described(streams: Tensor) -> dict[str, object]:
    _, count, width = streams.shape
    return {"streams": streams, "count": count, "width": width, "SLOTS": next_power_of_2(count)}
