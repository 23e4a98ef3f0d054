import torch

from support.kernels import ints, random_rows
from surefoot.ops.linear_attention import State, StateMarks
from surefoot.ops.paged_attention import KVCacheSpec
from surefoot.ops.sparse_attention import CompressedKV, CompressedKVCache, Pooling, Window


def operands(backend, requests, step):
    """Three heads of 8, a summary for each token, and rings of two rows."""
    cache = backend.kv_cache(KVCacheSpec(1, 8, latent=True), 2, 16, torch.bfloat16)
    summaries = {"summaries": CompressedKV(CompressedKVCache(cache.keys, cache.values, 1, 16), requests.block_table)}
    recent, step = State(torch.zeros(1, 1, 32), StateMarks(ints(0), ints(0))), {"step": step}
    pooling = Pooling(torch.randn(1, 8), torch.randn(8), 1e-6, random_rows(4))
    queries, picks = {"queries": random_rows(3, 8)}, {"picks": torch.zeros(2, 1, dtype=torch.int32)}
    window = {"window": Window(random_rows(8), recent, 2, True, torch.float32), **summaries, **picks}
    return {
        "rotate_pairs": {"heads": random_rows(3, 4), "rope_table": random_rows(4), "backwards": False, **step},
        "cache_window": {"rows": random_rows(16), "recent": recent, **step},
        "compress_kv": {"inputs": random_rows(16), "recent": recent, "pooling": pooling, **summaries, **step},
        "indexer_topk": {**queries, "weights": random_rows(3), **summaries, **step, **picks},
        "sparse_attention": {
            **queries,
            **window,
            "sinks": torch.randn(3),
            "scale": 1.0,
            **step,
            "out": random_rows(3, 8),
        },
    }
