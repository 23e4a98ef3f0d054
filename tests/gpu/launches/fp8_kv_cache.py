"""Attention and MLA over an FP8 KV cache."""

from functools import partial
from types import SimpleNamespace

import torch
from gpu.recorder import Recorder

from surefoot.ops.paged_attention import CAUSAL, FP8_CODES, KVCacheSpec


def launches():
    device = Recorder()
    floats, integers = (partial(device.zeros, dtype=dtype) for dtype in (torch.float32, torch.int32))
    sizes = {"request_rows": 4, "query_starts": 5, "positions": 128, "slots": 128, "live_tokens": 1}
    step, table = SimpleNamespace(**{name: integers((size,)) for name, size in sizes.items()}), integers((4, 512))
    cache, heads = device.kv_cache(KVCacheSpec(8, 128), 4096, 16, FP8_CODES), floats((128, 32 * 128))
    device.ops.rope_cache(floats((128, 48 * 128)), floats((8192, 128)), cache, step)
    device.ops.paged_attention(heads, cache, step, table, 1.0, CAUSAL, heads)
    cache = device.kv_cache(KVCacheSpec(1, 576, latent=True), 4096, 16, FP8_CODES)
    absorbed, rotated = floats((128, 16, 512)), floats((128, 16, 64))
    device.ops.mla_rope_cache(rotated, floats((128, 576)), floats((8192, 64)), True, cache, step)
    device.ops.mla_attention(absorbed, rotated, cache, step, table, 1.0, absorbed)
    return device.launches
