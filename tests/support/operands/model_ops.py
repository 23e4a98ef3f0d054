import torch

from support.kernels import ints, random_rows


def operands(backend, _requests, _step):
    weight, live = backend.pack(torch.randn(20, 8), torch.bfloat16), {"live": ints(2)}
    norm, out = {"weight": torch.randn(8), "epsilon": 1e-5}, {"out": random_rows(8), **live}
    return {
        "embed": {"token_ids": ints(0, 19), "weight": weight, **out},
        "linear": {"input": random_rows(8), "weight": weight, "bias": torch.randn(20), "out": random_rows(20), **live},
        "fused_add_rms_norm": {"hidden": random_rows(8), "residual": random_rows(8), **norm, **out},
        "fused_add_layer_norm": {
            "hidden": random_rows(8),
            "residual": random_rows(8),
            "weight": torch.randn(8),
            "bias": torch.randn(8),
            "epsilon": 1e-5,
            **out,
        },
        "gelu": {"values": random_rows(8), **live},
        "head_rms_norm": {"heads": random_rows(16), **norm, **live},
        "add": {"first": random_rows(8), "second": random_rows(8), "scale": 1.0, **out},
        "silu_and_mul": {"gate_up": random_rows(16), "bounds": None, **out},
        "gate": {"values": random_rows(8), "gates": random_rows(8), "silu": True, **live},
        "gather": {"source": random_rows(8), "indices": ints(1, 0), **out},
    }
