"""Routing by groups, a bounded decay for each channel, no drafts, no RoPE, attention residuals and adapters."""

from functools import partial
from types import SimpleNamespace

import torch
from gpu.recorder import Recorder

from surefoot.ops.linear_attention import DeltaGates, State, StateMarks
from surefoot.ops.lora import LoRARows, LoRAStack
from surefoot.ops.moe import Routing, ScoringFunc
from surefoot.ops.paged_attention import KVCacheSpec


def launches():
    device = Recorder()
    ops, integers = device.ops, partial(device.zeros, dtype=torch.int32)
    floats, live, chosen = partial(device.zeros, dtype=torch.float32), integers((1,)), integers((8, 8))
    ops.moe_topk(
        floats((8, 256)), floats((256,)), Routing(ScoringFunc.SIGMOID, True, 2.5, 8, 4, 2), chosen, floats((8, 8)), live
    )
    factor, rows = device.zeros((32, 16, 4096), torch.bfloat16), LoRARows(integers((8,)), live)
    for inputs, choices in ((floats((8, 8, 4096)), chosen), (floats((8, 8, 4096)), None), (None, chosen)):
        ops.lora(inputs, LoRAStack(factor, factor, integers((4, 8))), rows, choices, floats((8, 8, 4096)), live)
    gates = DeltaGates(floats((8, 32)), floats((8, 4096)), floats((4096,)), floats((32,)), -5.0)
    state = State(floats((1, 32, 128 * 128)), StateMarks(live, live))
    step = SimpleNamespace(request_rows=live, query_starts=integers((2,)), positions=integers((8,)))
    ops.gated_delta_rule(floats((8, 3 * 4096)), gates, 128, state, step, floats((8, 4096)))
    cache = device.kv_cache(KVCacheSpec(1, 576, latent=True), 4, 16, torch.bfloat16)
    places = SimpleNamespace(positions=step.positions, slots=step.positions, live_tokens=live)
    ops.mla_rope_cache(floats((8, 96, 64)), floats((8, 576)), None, False, cache, places)
    ops.weigh_residuals(floats((8, 9, 7168)), floats((7168,)), 1e-5, floats((8, 9)), live)
    ops.token_requests(step, rows.requests)
    return device.launches
