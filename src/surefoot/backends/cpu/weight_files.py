"""Packed weights from a file, in huge pages either way: mapped where the system can do that, and otherwise read."""

import mmap
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from surefoot.backends.cpu import _native
from surefoot.backends.cpu.memory import WeightArena

_MADV_HUGEPAGE, _MADV_POPULATE_READ = 14, 22  # Linux's.
_CHUNK_BYTES = 64 << 20
_LEAST_HUGE_SHARE = 0.9


class CpuWeightFiles:
    def __init__(self, isa: str, threads: int) -> None:
        self.layout = isa
        self.library = Path(_native.__file__)
        self.threads = threads

    def load(self, file: BinaryIO, size: int) -> Tensor:
        mapped = _mapped_in_huge_pages(file, size)
        return self._read(file, size) if mapped is None else mapped

    def _read(self, file: BinaryIO, size: int) -> Tensor:
        data = WeightArena().zeros((size,), torch.uint8)
        memory = data.numpy().data

        def read_chunk(start: int) -> None:
            os.preadv(file.fileno(), [memory[start : start + _CHUNK_BYTES]], start)

        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(read_chunk, range(0, size, _CHUNK_BYTES)))
        return data


def _mapped_in_huge_pages(file: BinaryIO, size: int) -> Tensor | None:
    """A mapping takes no new memory, and in a virtual machine the first write to that can cost seconds a gigabyte."""
    try:
        region = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
        region.madvise(_MADV_HUGEPAGE)
        for start in range(0, size, _CHUNK_BYTES):  # Reading a bad sector through the mapping would kill the process.
            region.madvise(_MADV_POPULATE_READ, start, _CHUNK_BYTES)
        data = torch.frombuffer(region, dtype=torch.uint8)
        maps = Path("/proc/self/smaps").read_bytes()
    except OSError:
        return None
    huge = re.search(rb"(?ms)^%x-.*?^FilePmdMapped: +(\d+) kB" % data.data_ptr(), maps)
    return data if huge and 1024 * int(huge[1]) >= _LEAST_HUGE_SHARE * size else None
