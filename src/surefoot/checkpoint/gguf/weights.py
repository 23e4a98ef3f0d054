"""The tensors of a GGUF file, under the names and in the order that the model's config.json would have had."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.checkpoint.checksums import Piece, ReadLog, piece_checksum, tensor_name
from surefoot.checkpoint.gguf.file import LOADED_TYPES, GgufFile
from surefoot.checkpoint.reading import open_binary, read_tensor_into
from surefoot.checkpoint.safetensors_file import FLOAT_DTYPES, ShapeOnlyFile
from surefoot.checkpoint.safetensors_header import TensorHeader
from surefoot.checkpoint.weights import Weights
from surefoot.errors import CheckpointError
from surefoot.quantization.ggml_types import BlockType
from surefoot.quantization.gguf import FORMATS, GgufMatrix
from surefoot.quantization.matrix import Matrix, join
from surefoot.quantization.shape_only import shape_only

Indices = NDArray[np.int64]
Order = Callable[[Indices], Indices]  # From places in the original to those in the file.


@dataclass(frozen=True)
class View:
    """How one of the model's tensors lies in the file. Whole rows move, so no block is ever opened."""

    tensor: str
    shape: tuple[int, ...]
    first_row: int = 0  # If it is a part of that tensor.
    row_order: Order | None = None
    input_order: Order | None = None  # It stays so, and the layer orders its inputs to match.
    restore: Callable[[Tensor], Tensor] | None = None  # Undoes the converter's arithmetic on floats.
    continued_in: "View | None" = None  # Its further rows, which `shape` does not count.

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shape[0] + (self.continued_in.shape[0] if self.continued_in else 0), *self.shape[1:]


def headers_of(file: GgufFile, views: Mapping[str, View]) -> dict[str, TensorHeader]:
    return {
        name: TensorHeader(file.tensors[view.tensor].type.name, view.whole_shape, 0) for name, view in views.items()
    }


class GgufWeights(Weights):
    mismatch = "The file is damaged, or holds a variant of its architecture that is not supported. Use another file."
    mixes_types = True

    def __init__(self, model: str, file: GgufFile, views: Mapping[str, View], log: ReadLog | None) -> None:
        """Without a `log` the tensors are shape-only."""
        super().__init__(model, [ShapeOnlyFile(file.path, headers_of(file, views))], None, log or ReadLog(), str)
        self._tensors, self._views, self._is_shape_only = file.tensors, views, log is None
        self._open: dict[Path, BinaryIO] = {}
        self._closing = ExitStack()

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def read_matrix(
        self, name: str, shape: tuple[int, ...], rows: slice | None = None, index: int | None = None
    ) -> Matrix:
        self.claim(name, shape, LOADED_TYPES, "")
        view = self._views[name]
        if index is not None:
            own = range(index * shape[1], (index + 1) * shape[1])[rows or slice(None)]
            return self._read_rows(view, own, shape[2:])
        own, end = range(shape[0])[rows or slice(None)], view.shape[0]
        parts = [(view, range(own.start, min(own.stop, end)))]
        if view.continued_in:
            parts.append((view.continued_in, range(max(own.start - end, 0), own.stop - end)))
        return join([self._read_rows(part, its_rows, shape[1:]) for part, its_rows in parts if its_rows])

    def input_order(self, name: str) -> Tensor | None:
        if (view := self._views.get(name)) is None or view.input_order is None:
            return None
        return torch.from_numpy(view.input_order(np.arange(view.shape[-1])))

    def first_differing(self, pieces: Iterable[Sequence[Any]]) -> str | None:
        for piece in pieces:
            name, start, size = tensor_name(piece), piece[1], piece[2]
            if name not in self._tensors or start + size > self._tensors[name].nbytes:
                return name
            if self._read_into(torch.empty(size, dtype=torch.uint8), name, start) != tuple(piece):
                return name
        return None

    def _read_rows(self, view: View, rows: range, row_shape: tuple[int, ...]) -> Matrix:
        kind = self._tensors[view.tensor].type
        dtype, row_bytes = FLOAT_DTYPES.get(kind.name), kind.row_bytes(math.prod(row_shape))
        if dtype is None and (len(row_shape) != 1 or row_shape[0] % kind.block_size or view.restore):
            raise CheckpointError(
                f"In {self.model}, {view.tensor} is in {kind.name}, and must be floats. {self.mismatch}"
            )
        if not self._is_shape_only:
            data = self._read_bytes(view, rows, row_bytes)
        elif dtype:
            return shape_only((len(rows), *row_shape), dtype)
        else:
            data = shape_only((len(rows), row_bytes), torch.uint8)
        if dtype is None:
            return GgufMatrix(data, row_shape[0], FORMATS[BlockType[kind.name]], BlockType[kind.name])
        floats = data.view(dtype).view(len(rows), *row_shape)
        return view.restore(floats) if view.restore else floats

    def _read_bytes(self, view: View, rows: range, row_bytes: int) -> Tensor:
        # glibc seldom reuses a freed block for one of torch's, which are aligned, so the heap would grow as they load.
        data = torch.from_numpy(np.empty((len(rows), row_bytes), np.uint8))
        if view.row_order is None:
            self._log.pieces.add(self._read_into(data, view.tensor, (view.first_row + rows.start) * row_bytes))
            return data
        wanted = view.first_row + view.row_order(np.arange(rows.start, rows.stop))
        ordered = np.sort(wanted)
        starts = np.flatnonzero(np.diff(ordered, prepend=-2) != 1).tolist()  # Of the runs of consecutive rows.
        for start, run in zip(starts, data.tensor_split(starts[1:]), strict=True):
            self._log.pieces.add(self._read_into(run, view.tensor, int(ordered[start]) * row_bytes))
        return torch.from_numpy(data.numpy()[np.searchsorted(ordered, wanted)])

    def _read_into(self, data: Tensor, name: str, start: int) -> Piece:
        tensor = self._tensors[name]
        if start + data.nbytes > tensor.nbytes:
            raise CheckpointError(f"In {tensor.path}, {name} has too few rows. {self.mismatch}")
        if tensor.path not in self._open:
            self._open[tensor.path] = self._closing.enter_context(open_binary(tensor.path))
        read_tensor_into(data.view(-1).numpy().data, self._open[tensor.path], tensor.offset + start, name)
        return f"{name} {tensor.type.name}", *piece_checksum(name, data, start)[1:]
