"""What Gemma 4 has of its own: heads of 512, queries without keys, the tanh GELU, and a scale for each expert."""

from functools import partial
from types import SimpleNamespace

import torch
from gpu.recorder import Recorder

from surefoot.ops.activation import GELU_TANH
from surefoot.ops.moe import Routing
from surefoot.ops.paged_attention import CAUSAL, KVCacheSpec


def launches():
    device = Recorder()
    floats, integers = (partial(device.zeros, dtype=dtype) for dtype in (torch.float32, torch.int32))
    sizes = {"request_rows": 4, "query_starts": 5, "positions": 2048, "slots": 2048, "live_tokens": 1}
    step = SimpleNamespace(**{name: integers((size,)) for name, size in sizes.items()})
    cache, heads = device.kv_cache(KVCacheSpec(2, 512), 4096, 16, torch.bfloat16), floats((2048, 16 * 512))
    device.ops.rope(floats((2048, 16, 512)), floats((8192, 128)), step)
    device.ops.paged_attention(heads, cache, step, integers((4, 512)), 1.0, CAUSAL, heads)
    device.ops.act_and_mul(floats((2048, 2 * 2112)), GELU_TANH, floats((2048, 2112)), step.live_tokens)
    choice = integers((2048, 8)), floats((2048, 8))
    device.ops.moe_topk(floats((2048, 128)), None, Routing(renormalize=True), *choice, step.live_tokens, floats((128,)))
    return device.launches
