"""One safetensors file: an 8-byte length, a JSON header of that length, then the tensors' bytes.

Tensors are read rather than mapped. Mapped pages would stay resident beside the packed copy of the weights.
"""

import json
import math
import os
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.errors import CheckpointError

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class TensorHeader:
    dtype: str
    shape: tuple[int, ...]
    start: int  # in bytes, from the end of the header
    end: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class SafetensorsFile:
    def __init__(self, path: Path, file: BufferedReader) -> None:
        self.path = path
        self._file = file
        size = os.fstat(file.fileno()).st_size
        header_bytes = int.from_bytes(file.read(8), "little")
        self._data_start = 8 + header_bytes
        if header_bytes > MAX_HEADER_BYTES:
            raise self._damaged("is not a safetensors file")
        if size < self._data_start:
            raise self._damaged(f"is cut off inside its header, after {size:,} bytes")
        try:
            entries = json.loads(file.read(header_bytes))
            self.tensors = {name: _parse(entry) for name, entry in entries.items() if name != "__metadata__"}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self._damaged("has a damaged header") from error
        self._check_layout(size)

    def read(self, name: str, rows: slice | None) -> Tensor:
        header = self.tensors[name]
        dtype, shape, start = FLOAT_DTYPES[header.dtype], header.shape, header.start
        if rows is not None:
            wanted = range(shape[0])[rows]
            if wanted.step != 1 or (rows.stop or 0) > shape[0]:
                raise ValueError(f"{rows} is not a range of consecutive rows among the {shape[0]} of {name}.")
            start += wanted.start * math.prod(shape[1:]) * dtype.itemsize
            shape = (len(wanted), *shape[1:])
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self._file.seek(self._data_start + start)
        if self._file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
            raise self._damaged(f"was cut off while {name} was being read")
        return tensor

    def _check_layout(self, size: int) -> None:
        """The tensors must tile the rest of the file, with no gap, overlap or remainder."""
        end = 0
        for name, header in sorted(self.tensors.items(), key=lambda item: (item[1].start, item[1].end)):
            dtype = FLOAT_DTYPES.get(header.dtype)
            if header.start != end or (dtype and header.end - header.start != header.numel * dtype.itemsize):
                raise self._damaged(f"has a damaged header: the bytes of {name!r} do not fit its place and shape")
            end = header.end
        expected = self._data_start + end
        if size != expected:
            fault = "is cut off" if size < expected else "is too long"
            raise self._damaged(f"{fault}: it has {size:,} bytes and its header describes {expected:,}")

    def _damaged(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.path} {fault}. Delete it and download it again.")


def _parse(entry: Any) -> TensorHeader:
    start, end = entry["data_offsets"]
    shape = tuple(entry["shape"])
    if not all(type(number) is int and number >= 0 for number in (start, end, *shape)):
        raise ValueError("sizes and offsets must be whole numbers")
    return TensorHeader(str(entry["dtype"]), shape, start, end)
