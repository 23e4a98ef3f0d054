"""One safetensors file. The library checks it, but would read a whole tensor for each slice, so bytes are read here."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from surefoot.checkpoint.reading import cut_off, open_binary, read_tensor_into
from surefoot.checkpoint.safetensors_header import LENGTH_BYTES, STORED_DTYPES, TensorHeader, parse_header
from surefoot.quantization.shape_only import shape_only

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, each.torch_name) for name, each in STORED_DTYPES.items()}
FLOAT_DTYPES = {name: DTYPES[name] for name in ("BF16", "F16", "F32")}
ID_DTYPES = {name: DTYPES[name] for name in ("I32", "I64")}
FP8_DTYPE = "F8_E4M3"
CODE_DTYPES = {name: DTYPES[name] for name in (FP8_DTYPE, "I8", "U8")}  # Bytes hold MXFP4.
SCALE_DTYPES = {name: DTYPES[name] for name in (*FLOAT_DTYPES, "F8_E8M0", "U8")}  # And there, exponents.

_shape_only = lru_cache(64)(shape_only)  # Thousands of experts have one shape.


def locate_rows(header: TensorHeader, rows: slice | None, index: int | None) -> tuple[int, tuple[int, ...]]:
    """The first byte and the shape of a range of dim 0, in the tensor or in its matrix `index`."""
    if not header.shape:
        return 0, ()
    length, *rest = header.shape if index is None else header.shape[1:]
    own = range(length)[rows or slice(None)]
    if rows is not None and (own.step != 1 or (rows.stop or 0) > length or not own):
        raise ValueError(f"{rows} is not a range of consecutive rows among {length}.")
    first = (index or 0) * length + own.start
    return first * math.prod(rest) * DTYPES[header.dtype].itemsize, (len(own), *rest)


@dataclass(frozen=True)
class ShapeOnlyFile:
    """Stands in for a file of which only the header is at hand."""

    path: Path
    tensors: dict[str, TensorHeader]

    def read(self, name: str, rows: slice | None, index: int | None = None) -> Tensor:
        header = self.tensors[name]
        return _shape_only(locate_rows(header, rows, index)[1], FLOAT_DTYPES.get(header.dtype, torch.uint8))


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with ExitStack() as on_failure:
            try:
                self._file = on_failure.enter_context(open_binary(path))
                with safe_open(path, "pt", backend="pread"):
                    length = int.from_bytes(self._file.read(LENGTH_BYTES), "little")
                    self.tensors = parse_header(self._file.read(length))
            except (SafetensorError, OSError) as error:
                raise cut_off(path, error) from error
            on_failure.pop_all()
        self._data_start = LENGTH_BYTES + length

    def read(self, name: str, rows: slice | None, index: int | None = None) -> Tensor:
        header = self.tensors[name]
        (start, shape), dtype = locate_rows(header, rows, index), DTYPES[header.dtype]
        return self.read_bytes(name, start, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def read_bytes(self, name: str, start: int, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8)
        read_tensor_into(data.numpy().data, self._file, self._data_start + self.tensors[name].start + start, name)
        return data

    def close(self) -> None:
        self._file.close()
