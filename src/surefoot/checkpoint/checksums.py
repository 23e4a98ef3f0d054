"""A CRC of each tensor, taken as it is read. It is the same in whatever ranges of rows, and by however many ranks."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

_POLYNOMIAL = 0xEDB88320  # With x⁰ in the top bit, as CRC-32 has it.

Piece = tuple[str, int, int, int]  # A tensor's name and dtype, the first byte, the size, and the CRC.


@dataclass
class ReadLog:
    """What has been read of a checkpoint's weights."""

    pieces: set[Piece] = field(default_factory=set)
    # The tensors that the fingerprint leaves out: a head that only repeats the embeddings.
    uncounted: set[str] = field(default_factory=set)

    def counted(self) -> set[Piece]:
        return {piece for piece in self.pieces if tensor_name(piece) not in self.uncounted}


def piece_checksum(name: str, tensor: Tensor, start: int) -> Piece:
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
    return f"{name} {tensor.dtype}", start, data.nbytes, zlib.crc32(data)


def tensor_name(piece: Sequence[Any]) -> str:
    return str(piece[0]).rpartition(" ")[0]


def whole_checksums(pieces: Iterable[Sequence[Any]]) -> list[tuple[str, int]]:
    """Two pieces of one tensor must be the same, or not overlap."""
    checksums: defaultdict[str, int] = defaultdict(int)
    for name, _, size, checksum in sorted(set(map(tuple, pieces))):
        checksums[name] = _followed_by_zeros(checksums[name], size) ^ checksum
    return list(checksums.items())


def _followed_by_zeros(checksum: int, size: int) -> int:
    """Times x to the power of that many bytes, by squaring."""
    power = 1 << 23
    while checksum and size:
        checksum = _multiply(checksum, power) if size & 1 else checksum
        power, size = _square(power), size >> 1
    return checksum


@cache
def _square(value: int) -> int:
    return _multiply(value, value)


def _multiply(first: int, second: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        product ^= second * (first >> bit & 1)
        second = second >> 1 ^ _POLYNOMIAL * (second & 1)
    return product
