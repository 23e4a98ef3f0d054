"""One safetensors file, with the library's errors put in our words."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from surefoot.backends.hollow import hollow
from surefoot.checkpoint.reading import one_line, open_binary
from surefoot.errors import CheckpointError

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
ID_DTYPES = ("I32", "I64")
FP8_DTYPE = "F8_E4M3"
CODE_DTYPES = (FP8_DTYPE, "I8", "U8")  # Bytes hold MXFP4.
SCALE_DTYPES = (*FLOAT_DTYPES, "F8_E8M0", "U8")  # And there, exponents.


@dataclass(frozen=True)
class TensorHeader:
    dtype: str
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class HollowFile:
    """Stands in for a file of which only the header is at hand."""

    path: Path
    tensors: dict[str, TensorHeader]

    def read(self, name: str, rows: slice | None) -> Tensor:
        header = self.tensors[name]
        return hollow(header.shape, FLOAT_DTYPES.get(header.dtype, torch.uint8))[rows or ...]


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        open_binary(path).close()  # For its better account of a file that is missing or only a pointer.
        with self._explaining():
            # Read rather than mapped: mapped pages would stay resident beside the packed copy of the weights.
            self._file = safe_open(path, "pt", backend="pread")
            slices = {name: self._file.get_slice(name) for name in self._file.keys()}  # noqa: SIM118
        self.tensors = {name: TensorHeader(part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}

    def read(self, name: str, rows: slice | None) -> Tensor:
        length = self.tensors[name].shape[0]
        if rows is not None and (rows.step not in (None, 1) or (rows.stop or 0) > length or not range(length)[rows]):
            raise ValueError(f"{rows} is not a range of consecutive rows among the {length} of {name}.")
        with self._explaining():
            tensor: Tensor = self._file.get_tensor(name) if rows is None else self._file.get_slice(name)[rows]
        return tensor

    def close(self) -> None:
        self._file.__exit__(None, None, None)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{self.path} is cut off or damaged ({one_line(error)}). Delete it and download it again."
            ) from error
