import torch

from support.kernels import random_rows
from surefoot.ops.paged_attention import CAUSAL, KVCacheSpec


def operands(backend, requests, step):
    paged, latent = (
        {"cache": backend.kv_cache(spec, 2, 16, torch.bfloat16), "step": step}
        for spec in (KVCacheSpec(2, 8), KVCacheSpec(1, 12, latent=True))
    )
    keys = {"block_table": requests.block_table, "scale": 1.0}
    return {
        "rope_cache": {"qkv": random_rows(48), "rope_table": random_rows(8), **paged},
        "paged_attention": {"queries": random_rows(16), **paged, **keys, "mask": CAUSAL, "out": random_rows(16)},
        "mla_rope_cache": {
            "queries": random_rows(3, 4),
            "entries": random_rows(12),
            "rope_table": random_rows(4),
            "pairs": True,
            **latent,
        },
        "mla_attention": {
            "folded": random_rows(3, 8),
            "rotated": random_rows(3, 4),
            **latent,
            **keys,
            "out": random_rows(3, 8),
        },
    }
