"""Tensors of zeros that have a shape and no memory, from which a model is built to count its bytes.

Tensors on torch's meta device would do, but joining or indexing one first imports its compiler, which takes seconds.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def shape_only(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(*shape)


def is_shape_only(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def rows_of(tensor: Tensor, picks: Tensor | slice) -> Tensor:
    if isinstance(picks, Tensor) and is_shape_only(tensor):
        return shape_only((len(picks), *tensor.shape[1:]), tensor.dtype)
    return tensor[picks]


def join_rows(tensors: Sequence[Tensor]) -> Tensor:
    if any(map(is_shape_only, tensors)):
        return shape_only((sum(map(len, tensors)), *tensors[0].shape[1:]), tensors[0].dtype)
    return torch.cat(list(tensors))
