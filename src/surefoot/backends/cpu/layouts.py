"""Weights and caches in the layouts that csrc/kernels/weight_args.h and attention_args.h describe."""

import torch

from surefoot.backends.cpu.memory import WeightArena, lazy_zeros
from surefoot.ops.paged_attention import KVCache, KVCacheSpec
from surefoot.quantization.integer import row_bytes
from surefoot.quantization.weight import Weight

_PANEL_WIDTH = 16
_PANEL_MULTIPLE = 4
_LANE_BYTES = 4


def blank_stack(
    count: int, outputs: int, inputs: int, dtype: torch.dtype, bits: int | None, arena: WeightArena
) -> Weight:
    panels = -(-outputs // (_PANEL_WIDTH * _PANEL_MULTIPLE)) * _PANEL_MULTIPLE
    lines = -(-(row_bytes(inputs, bits) if bits else inputs * dtype.itemsize) // _LANE_BYTES)
    element = torch.uint8 if bits else dtype
    data = arena.zeros((count, panels, lines, _PANEL_WIDTH * _LANE_BYTES // element.itemsize), element)
    return Weight(data, outputs, inputs, bits)


def kv_cache(spec: KVCacheSpec, blocks: int, block_size: int, dtype: torch.dtype) -> KVCache:
    width = spec.head_dim + -spec.head_dim % _PANEL_WIDTH
    by_token = lazy_zeros((blocks, spec.heads, block_size, width), dtype).transpose(1, 2)[..., : spec.head_dim]
    if spec.latent:
        return KVCache(by_token, by_token[..., :0])
    return KVCache(lazy_zeros((blocks, spec.heads, spec.head_dim, block_size), dtype).permute(0, 3, 1, 2), by_token)
