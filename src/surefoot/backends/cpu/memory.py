"""Memory straight from the system, which commits a page only when it is first written."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.errors import ConfigError

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 256 << 20
_CACHE_LINE = 64


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.zeros(tuple(shape), dtype=dtype)
    # A huge page would commit 2 MiB for the first byte written.
    return _map(size, "MADV_NOHUGEPAGE").view(dtype).view(tuple(shape))


class WeightArena:
    """Lays weights end to end in huge pages: every step reads them all, and small pages would slow that."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._spare):
            region = _map(max(size, _ARENA_BYTES) + _HUGE_PAGE, "MADV_HUGEPAGE")
            self._spare = region[-region.data_ptr() % _HUGE_PAGE :]
        taken, self._spare = self._spare[:size], self._spare[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(tuple(shape))


def _map(size: int, advice: str) -> Tensor:
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"The system refused {size / 2**30:.1f} GiB of memory ({error}). "
            "Lower max_model_len, max_num_seqs, max_num_batched_tokens or the size of the cache."
        ) from None
    # Only a hint, and not every system has it.
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(getattr(mmap, advice))
    return torch.frombuffer(region, dtype=torch.uint8)
