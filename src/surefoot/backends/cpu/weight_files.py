"""Packed weights from a file: mapped where the page cache has them in huge pages, and elsewhere read into such pages.

A mapping takes no new memory, and in a virtual machine the first write to that can cost seconds a gigabyte. But small
pages would slow every step by a tenth.
"""

import ctypes
import mmap
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from surefoot.backends.cpu import _native
from surefoot.backends.cpu.memory import WeightArena

_MADV_HUGEPAGE, _MADV_DONTDUMP, _MADV_DODUMP, _MADV_POPULATE_READ, _MAP_FIXED = 14, 16, 17, 22, 0x10  # Linux's.
_CHUNK_BYTES = 32 << 20
_LEAST_HUGE_SHARE = 0.9  # Of a chunk that stays mapped.


class CpuWeightFiles:
    def __init__(self, isa: str, threads: int) -> None:
        self.layout = isa
        self.library = Path(_native.__file__)
        self.threads = threads

    def load(self, file: BinaryIO, size: int) -> Tensor:
        try:
            data, unread = _mapped(file, size)
        except OSError:  # An older kernel, or a file system that cannot map.
            data, unread = WeightArena().zeros((size,), torch.uint8), range(0, size, _CHUNK_BYTES)
        memory = data.numpy().data

        def read_chunk(start: int) -> None:
            os.preadv(file.fileno(), [memory[start : start + _CHUNK_BYTES]], start)

        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(read_chunk, unread))
        return data


def _mapped(file: BinaryIO, size: int) -> tuple[Tensor, Sequence[int]]:
    """With the starts of the chunks that are blank memory instead."""
    region = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
    data = torch.frombuffer(region, dtype=torch.uint8)
    region.madvise(_MADV_HUGEPAGE)
    for start in range(0, size, _CHUNK_BYTES):  # Reading a bad sector through the mapping would kill the process.
        region.madvise(_MADV_POPULATE_READ, start, _CHUNK_BYTES)
    small = _chunks_in_small_pages(region, data.data_ptr())
    for start in small:
        _blank(data.data_ptr() + start, min(_CHUNK_BYTES, size - start))
    region.madvise(_MADV_HUGEPAGE)
    return data, small


def _chunks_in_small_pages(region: mmap.mmap, address: int) -> list[int]:
    """Linux counts huge pages by mapping, so a harmless flag on every other chunk makes each a mapping of its own."""
    starts = range(0, len(region), _CHUNK_BYTES)
    for start in starts[1::2]:
        region.madvise(_MADV_DONTDUMP, start, _CHUNK_BYTES)
    mappings = Path("/proc/self/smaps").read_bytes()
    counts = re.findall(rb"(?m)^([0-9a-f]+)-.*\n(?:[A-Z].*\n)*?FilePmdMapped: +(\d+) kB", mappings)
    region.madvise(_MADV_DODUMP)
    huge = {int(first, 16) - address: 1024 * int(kibibytes) for first, kibibytes in counts}
    return [start for start in starts if huge.get(start, 0) < _LEAST_HUGE_SHARE * _CHUNK_BYTES]


def _blank(address: int, size: int) -> None:
    """Python's own mmap cannot put memory in the place of a part of a mapping."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if call(ctypes.c_void_p(address), ctypes.c_size_t(size), access, flags, -1, ctypes.c_long(0)) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
