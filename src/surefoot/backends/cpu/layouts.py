"""Weights and caches in the layouts that csrc/kernels/model_args.h describes."""

import torch
from torch import Tensor

from surefoot.backends.buffers import PagedCache, PagedCacheSpec, Weight
from surefoot.backends.cpu.memory import WeightArena, lazy_zeros
from surefoot.backends.torch_threads import single_threaded

_PANEL_WIDTH = 16
_PANEL_MULTIPLE = 4


@single_threaded()
def pack(matrix: Tensor, dtype: torch.dtype, arena: WeightArena) -> Weight:
    outputs, inputs = matrix.shape
    line_inputs = 4 // dtype.itemsize
    padding = (0, -inputs % line_inputs, 0, -outputs % (_PANEL_WIDTH * _PANEL_MULTIPLE))
    matrix = (torch.nn.functional.pad(matrix, padding) if any(padding) else matrix).to(dtype).contiguous()
    panels, lines = len(matrix) // _PANEL_WIDTH, matrix.shape[1] // line_inputs
    data = arena.zeros((panels, lines, _PANEL_WIDTH * line_inputs), dtype)
    # A lane is one float16, or 32 bits: one float32 or a pair of bfloat16.
    lane = torch.int16 if dtype == torch.float16 else torch.int32
    lanes = matrix.view(lane).view(panels, _PANEL_WIDTH, -1)
    data.view(lane).view(panels, -1, _PANEL_WIDTH).copy_(lanes.transpose(1, 2))
    return Weight(data, outputs, inputs)


def paged_cache(spec: PagedCacheSpec, blocks: int, block_size: int, dtype: torch.dtype) -> PagedCache:
    keys = lazy_zeros((blocks, spec.heads, spec.head_dim, block_size), dtype)
    values = lazy_zeros((blocks, spec.heads, block_size, spec.head_dim + -spec.head_dim % _PANEL_WIDTH), dtype)
    return PagedCache(keys.permute(0, 3, 1, 2), values.transpose(1, 2)[..., : spec.head_dim])
