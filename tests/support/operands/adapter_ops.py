import torch

from support.kernels import ints, random_rows
from surefoot.ops.lora import LoRARows, LoRAStack


def operands(_backend, _requests, step):
    """One slot, with a rank of 2 in each of four matrices."""
    stack = LoRAStack(torch.randn(4, 3, 16), torch.randn(4, 3, 32), torch.full((1, 4), 2, dtype=torch.int32))
    rows = {"rows": LoRARows(ints(0, 0), ints(0)), "chosen": torch.zeros(2, 3, dtype=torch.int32)}
    return {
        "token_requests": {"step": step, "out": ints(0, 0)},
        "lora": {"input": random_rows(3, 8), "stack": stack, **rows, "out": random_rows(3, 20), "live": ints(2)},
    }
