import torch

from support.kernels import blank_samples, ints, random_rows
from surefoot.ops.paged_attention import KVCacheSpec


def operands(backend, requests, step):
    both, logit_rows = (
        {"requests": requests, "step": step},
        {"logit_requests": ints(0, 0), "logit_positions": ints(2, 2)},
    )
    samples = {"samples": blank_samples(2, 3), "live": ints(2)}
    cache = backend.kv_cache(KVCacheSpec(1, 8, latent=True), 2, 16, torch.bfloat16)
    return {
        "store_mm_embeddings": {"embeddings": random_rows(8), "slots": ints(0, 31), "cache": cache},
        "merge_mm_embeddings": {
            "cache": cache,
            "step": step,
            "audio_ends": ints(2),
            "audio_token": 0,
            "out": random_rows(8),
        },
        "sample": {"logits": random_rows(20), "requests": requests, **logit_rows, **samples},
        "prepare_inputs": {**both, "block_size": 16, "slab_rows": 2, "verify": False},
        "accept": {**both, "sampled": ints(1, 1), "outcomes": torch.zeros(1, 4, dtype=torch.int32)},
        "append_draft": {**both, "sampled": ints(1, 1)},
        "ngram": {"requests": requests, "request_rows": ints(0), "shortest": 1, "longest": 2, "num_drafts": 1},
    }
