"""Holds the tensors of an update in temporary safetensors files until all have come.

So a sender that dies leaves the model whole, no second copy is in any process, and every core and rank reads the update
as it would read a checkpoint.
"""

import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from surefoot.checkpoint.safetensors_header import LENGTH_BYTES, STORED_DTYPES
from surefoot.config.checks import Checks
from surefoot.engine.messages import WeightFiles
from surefoot.errors import RequestError

if TYPE_CHECKING:
    from torch import Tensor

MOST_TENSORS = 1 << 19
MOST_NAME_LENGTH = 512
MOST_TENSOR_BYTES = 64 << 30
_MOST_DIMENSIONS = 8
_HEADER_BYTES = (1 << 20) - LENGTH_BYTES  # Set aside in each file, as the data comes before all names are known.
_STORED_NAMES = {each.torch_name: name for name, each in STORED_DTYPES.items()}
_check = Checks(RequestError)


class Place(NamedTuple):
    """Of a tensor's bytes. Other processes can open the path."""

    name: str
    dtype: str
    path: str
    offset: int
    size: int

    def write(self, data: "Tensor") -> None:
        """`data` is the bytes, on the host."""
        with _explaining(), open(self.path, "r+b") as file:  # noqa: PTH123
            file.seek(self.offset)
            file.write(data.numpy().data)


class _Shard:
    def __init__(self, is_shared: bool) -> None:
        if is_shared or sys.platform != "linux":
            self.file = tempfile.NamedTemporaryFile(prefix="surefoot-update-", suffix=".safetensors")  # noqa: SIM115
            self.path = self.file.name
        else:  # Without a name, not even a kill leaves it behind.
            self.file = tempfile.TemporaryFile()  # type: ignore[assignment]  # noqa: SIM115
            self.path = f"/proc/{os.getpid()}/fd/{self.file.fileno()}"
        self.entries: list[str] = []
        self.header_room = _HEADER_BYTES - 1
        self.data_bytes = 0


class StagedWeights:
    def __init__(self, is_shared: bool) -> None:
        """`is_shared` if other machines will read them."""
        self._is_shared = is_shared
        self._shards: list[_Shard] = []
        self._names: set[str] = set()

    def reserve(self, name: object, dtype: object, shape: object) -> Place:
        name = _check.name("A tensor's name", name)
        if len(name) > MOST_NAME_LENGTH or not name.isprintable() or name == "__metadata__":
            raise _check.refuse("A tensor's name", name, f"a weight's, of at most {MOST_NAME_LENGTH} characters")
        if name in self._names:
            raise RequestError(f"The update has {name} twice. Send each tensor once, and whole.")
        if len(self._names) == MOST_TENSORS:
            raise RequestError(f"The update has more than the limit of {MOST_TENSORS:,} tensors. Save it to a folder.")
        dtype = _check.choice(f"The dtype of {name}", str(dtype).removeprefix("torch."), list(_STORED_NAMES))
        given = _check.items(f"The shape of {name}", shape, _MOST_DIMENSIONS)
        lengths = [_check.integer(f"A length in the shape of {name}", each, 1) for each in given]
        if (size := math.prod(lengths) * STORED_DTYPES[_STORED_NAMES[dtype]].itemsize) > MOST_TENSOR_BYTES:
            raise RequestError(f"{name} is over the limit of {MOST_TENSOR_BYTES >> 30} GiB. Check its shape.")
        if not self._shards or self._shards[-1].header_room < 16 * MOST_NAME_LENGTH:
            with _explaining():
                self._shards.append(_Shard(self._is_shared))
        start = (shard := self._shards[-1]).data_bytes
        entry = {"dtype": _STORED_NAMES[dtype], "shape": lengths, "data_offsets": [start, start + size]}
        shard.entries.append(f"{json.dumps(name)}:{json.dumps(entry)}")
        shard.header_room -= len(shard.entries[-1]) + 1
        shard.data_bytes += size
        self._names.add(name)
        return Place(name, dtype, shard.path, LENGTH_BYTES + _HEADER_BYTES + start, size)

    def add(self, name: object, tensor: object) -> None:
        import torch  # Whoever has a tensor has imported it.

        if not isinstance(tensor, torch.Tensor):
            raise _check.refuse(f"The value of {name!r:.200}", tensor, "a tensor")
        if type(data := tensor.detach()) is not torch.Tensor or data.is_meta or data.layout != torch.strided:
            raise RequestError(f"{name!r:.200} is sharded, sparse or without data. Give it whole, as by full_tensor().")
        self.reserve(name, data.dtype, list(data.shape)).write(data.cpu().contiguous().view(-1).view(torch.uint8))

    def finish(self) -> WeightFiles:
        """Once every place is written."""
        if not self._shards:
            raise RequestError("The update has no tensors. Send all of the model's.")
        for shard in self._shards:
            header = f"{{{','.join(shard.entries)}}}".encode().ljust(_HEADER_BYTES)
            with _explaining():
                shard.file.write(_HEADER_BYTES.to_bytes(LENGTH_BYTES, "little") + header)
                shard.file.flush()
        return WeightFiles(tuple(os.fsencode(shard.path) for shard in self._shards))

    def close(self) -> None:
        for shard in self._shards:
            shard.file.close()


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(
            f"The update cannot be held in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with room for the weights twice over."
        ) from None
