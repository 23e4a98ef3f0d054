import torch

from support.kernels import ints, random_rows
from surefoot.ops.hyper_connections import HyperGates


def operands(_backend, _requests, _step):
    """Two streams."""
    streams, live = {"streams": random_rows(2, 8)}, {"live": ints(2)}
    gates = HyperGates(torch.randn(8), torch.randn(8), 1e-6, 1e-6, 3)
    return {
        "weigh_residuals": {**streams, "probe": torch.randn(8), "epsilon": 1e-6, "weights": random_rows(2), **live},
        "hyper_gates": {**streams, "gates": gates, "logits": random_rows(8), **live},
        "hyper_write": {"hidden": random_rows(8), "weights": random_rows(8), **streams, **live},
    }
