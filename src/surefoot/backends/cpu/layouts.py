"""Weights and caches in the layouts that csrc/kernels/model_args.h describes."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.backends.buffers import PagedCache, PagedCacheSpec, Weight
from surefoot.backends.cpu.memory import WeightArena, lazy_zeros
from surefoot.backends.torch_threads import single_threaded

_PANEL_WIDTH = 16
_PANEL_MULTIPLE = 4


def pack(matrix: Tensor, dtype: torch.dtype, arena: WeightArena) -> Weight:
    stack = pack_stack([matrix], 1, dtype, arena)
    return replace(stack, data=stack.data[0])


@single_threaded()
def pack_stack(matrices: Iterable[Tensor], count: int, dtype: torch.dtype, arena: WeightArena) -> Weight:
    line_inputs = 4 // dtype.itemsize
    # A lane is one float16, or 32 bits: one float32 or a pair of bfloat16.
    lane = torch.int16 if dtype == torch.float16 else torch.int32
    for index, matrix in enumerate(matrices):
        outputs, inputs = matrix.shape
        padding = (0, -inputs % line_inputs, 0, -outputs % (_PANEL_WIDTH * _PANEL_MULTIPLE))
        padded = (torch.nn.functional.pad(matrix, padding) if any(padding) else matrix).to(dtype).contiguous()
        panels, lines = len(padded) // _PANEL_WIDTH, padded.shape[1] // line_inputs
        if index == 0:
            data = arena.zeros((count, panels, lines, _PANEL_WIDTH * line_inputs), dtype)
        lanes = padded.view(lane).view(panels, _PANEL_WIDTH, -1)
        data[index].view(lane).view(panels, -1, _PANEL_WIDTH).copy_(lanes.transpose(1, 2))
    return Weight(data, outputs, inputs)


def paged_cache(spec: PagedCacheSpec, blocks: int, block_size: int, dtype: torch.dtype) -> PagedCache:
    width = spec.head_dim + -spec.head_dim % _PANEL_WIDTH
    by_token = lazy_zeros((blocks, spec.heads, block_size, width), dtype).transpose(1, 2)[..., : spec.head_dim]
    if spec.latent:
        return PagedCache(by_token, by_token[..., :0])
    return PagedCache(lazy_zeros((blocks, spec.heads, spec.head_dim, block_size), dtype).permute(0, 3, 1, 2), by_token)
