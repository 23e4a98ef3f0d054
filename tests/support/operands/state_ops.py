import torch

from support.kernels import ints, random_rows
from surefoot.ops.linear_attention import DeltaGates, State, StateMarks


def operands(_backend, requests, step):
    """Three taps, and two heads of 4 by 4 that share their keys. There is no room for drafts."""
    marks, gates = (
        StateMarks(ints(0), ints(2)),
        DeltaGates(random_rows(2), random_rows(2), torch.randn(2), torch.ones(2)),
    )
    recent, matrices = (
        {"state": State(torch.zeros(1, parts, 16), marks), "step": step, "out": random_rows(8)} for parts in (1, 2)
    )
    return {
        "mark_state": {"requests": requests, "step": step, "marks": marks, "lag": 0},
        "causal_conv1d": {"inputs": random_rows(8), "taps": torch.randn(3, 8), "silu": True, **recent},
        "gated_delta_rule": {"qkv": random_rows(16), "gates": gates, "key_dim": 4, **matrices},
    }
