"""Attention with a relative bias, in one of Inkling's sliding layers. It has sinks too, to compile those."""

from functools import partial
from types import SimpleNamespace

import torch
from gpu.recorder import Recorder

from surefoot.ops.paged_attention import AttentionMask, KVCacheSpec, RelativeBias


def launches():
    device = Recorder()
    floats, integers = (partial(device.zeros, dtype=dtype) for dtype in (torch.float32, torch.int32))
    sizes = {"request_rows": 4, "query_starts": 5, "positions": 2048, "slots": 2048, "live_tokens": 1}
    step = SimpleNamespace(**{name: integers((size,)) for name, size in sizes.items()})
    cache, heads = device.kv_cache(KVCacheSpec(16, 128), 4096, 16, torch.bfloat16), floats((2048, 64 * 128))
    bias = RelativeBias(floats((2048, 64 * 16)), floats((16, 512)))
    device.ops.rope_cache(floats((2048, 2 * 16 * 128)), None, cache, step)
    mask, sinks = AttentionMask(True, 512), floats((64,))
    device.ops.paged_attention(heads, cache, step, integers((4, 512)), 1 / 128, mask, heads, bias, sinks)
    return device.launches
