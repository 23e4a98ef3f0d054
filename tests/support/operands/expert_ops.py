import torch

from support.kernels import ints, random_rows
from surefoot.ops.moe import Routing


def operands(backend, _requests, _step):
    """Each token chooses three of four."""
    stack, live = backend.pack_stack(torch.randn(4, 20, 8), 4, torch.bfloat16), {"live": ints(2)}
    chosen, weights = {"chosen": torch.zeros(2, 3, dtype=torch.int32)}, {"weights": random_rows(3)}
    return {
        "moe_topk": {
            "logits": random_rows(4),
            "bias": torch.randn(4),
            "routing": Routing(),
            **chosen,
            **weights,
            **live,
        },
        "grouped_gemm": {"input": random_rows(3, 8), "weight": stack, **chosen, "out": random_rows(3, 20), **live},
        "moe_sum": {"parts": random_rows(3, 8), **weights, "shared": random_rows(8), "out": random_rows(8), **live},
    }
