"""One safetensors file. The library checks it, but would read a whole tensor for each slice, so bytes are read here."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from surefoot.checkpoint.reading import open_binary
from surefoot.errors import CheckpointError, one_line
from surefoot.host.memory import collector_paused
from surefoot.quantization.shape_only import shape_only

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
ID_DTYPES = {"I32": torch.int32, "I64": torch.int64}
FP8_DTYPE = "F8_E4M3"
CODE_DTYPES = {FP8_DTYPE: torch.float8_e4m3fn, "I8": torch.int8, "U8": torch.uint8}  # Bytes hold MXFP4.
SCALE_DTYPES = {**FLOAT_DTYPES, "F8_E8M0": torch.float8_e8m0fnu, "U8": torch.uint8}  # And there, exponents.
DTYPES = ID_DTYPES | CODE_DTYPES | SCALE_DTYPES

LENGTH_BYTES = 8  # A file opens with the length of its header.
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

_shape_only = lru_cache(64)(shape_only)  # Thousands of experts have one shape.


class TensorHeader(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # In bytes, from the end of the header.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def locate(self, rows: slice | None, index: int | None) -> tuple[int, tuple[int, ...]]:
        """The first byte and the shape of a range of dim 0, in the tensor or in its matrix `index`."""
        if not self.shape:
            return 0, ()
        length, *rest = self.shape if index is None else self.shape[1:]
        own = range(length)[rows or slice(None)]
        if rows is not None and (own.step != 1 or (rows.stop or 0) > length or not own):
            raise ValueError(f"{rows} is not a range of consecutive rows among {length}.")
        first = (index or 0) * length + own.start
        return first * math.prod(rest) * DTYPES[self.dtype].itemsize, (len(own), *rest)


@collector_paused()
def parse_header(text: bytes) -> dict[str, TensorHeader]:
    return {
        name: TensorHeader(entry["dtype"], tuple(entry["shape"]), entry["data_offsets"][0])
        for name, entry in json.loads(text).items()
        if name != "__metadata__"
    }


@dataclass(frozen=True)
class ShapeOnlyFile:
    """Stands in for a file of which only the header is at hand."""

    path: Path
    tensors: dict[str, TensorHeader]

    def read(self, name: str, rows: slice | None, index: int | None = None) -> Tensor:
        header = self.tensors[name]
        return _shape_only(header.locate(rows, index)[1], FLOAT_DTYPES.get(header.dtype, torch.uint8))


class SafetensorsFile:
    """Read rather than mapped: mapped pages would stay resident beside the packed copy of the weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with ExitStack() as on_failure, self._explaining():
            self._file = on_failure.enter_context(open_binary(path))
            with safe_open(path, "pt", backend="pread"):
                length = int.from_bytes(self._file.read(LENGTH_BYTES), "little")
                self.tensors = parse_header(self._file.read(length))
            on_failure.pop_all()
        self._data_start = LENGTH_BYTES + length

    def read(self, name: str, rows: slice | None, index: int | None = None) -> Tensor:
        header = self.tensors[name]
        (start, shape), dtype = header.locate(rows, index), DTYPES[header.dtype]
        return self.read_bytes(name, start, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def read_bytes(self, name: str, start: int, size: int) -> Tensor:
        data, done = torch.empty(size, dtype=torch.uint8), 0
        start += self._data_start + self.tensors[name].start
        with self._explaining():
            while done < size:  # One call reads at most 2 GiB.
                if not (count := os.preadv(self._file.fileno(), [data.numpy().data[done:]], start + done)):
                    raise EOFError(f"it ends inside {name}")
                done += count
        return data

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError, EOFError) as error:
            raise CheckpointError(
                f"{self.path} is cut off or damaged ({one_line(error)}). Delete it and download it again."
            ) from error
