"""A model's tensors by name, with a check that the model and the checkpoint agree on all of them."""

from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from torch import Tensor

from surefoot.checkpoint.checksums import piece_checksum
from surefoot.checkpoint.safetensors_file import FLOAT_DTYPES, ID_DTYPES, SafetensorsFile
from surefoot.errors import CheckpointError

_MISMATCH = "Check that config.json belongs to these weights, or download the model again."


def text_model_name(stored: str) -> str:
    """A multimodal checkpoint nests its language model."""
    return stored.replace("model.language_model.", "model.", 1)


class Weights:
    def __init__(self, model: str, paths: Sequence[Path], checksums: set[tuple[str, int, int, int]]) -> None:
        """`checksums` gets one for each tensor as it is read, which spares a second pass over the files."""
        self._model = model
        self._checksums = checksums
        self._shard_of: dict[str, SafetensorsFile] = {}
        self._stored_name: dict[str, str] = {}
        with ExitStack() as files:
            for path in paths:
                shard = files.enter_context(closing(SafetensorsFile(path)))
                for stored in shard.tensors:
                    self._add(text_model_name(stored), shard, stored)
            self._files = files.pop_all()
        # Old versions of transformers saved RoPE's frequencies, which follow from the config.
        self._unused = {name for name in self._shard_of if not name.endswith("rotary_emb.inv_freq")}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def read(self, name: str, shape: tuple[int, ...], rows: slice | None = None) -> Tensor:
        """Return a fresh tensor in the stored dtype. `shape` is that of the whole tensor, `rows` a range of dim 0."""
        remedy = "Use a checkpoint in bfloat16, float16 or float32."
        tensor = self._claim(name, shape, FLOAT_DTYPES, remedy).read(self._stored_name[name], rows)
        self._checksums.add(piece_checksum(name, tensor, rows))
        return tensor

    def read_ids(self, name: str, *shape: int) -> Tensor:
        """Return whole numbers as int64."""
        return (
            self._claim(name, shape, ID_DTYPES, "Store it as int64 or int32.")
            .read(self._stored_name[name], None)
            .long()
        )

    def rename(self, new_name: Callable[[str], str]) -> None:
        """For a family whose files have more than one layout."""
        shards, stored_names = self._shard_of, self._stored_name
        self._shard_of, self._stored_name = {}, {}
        for name, shard in shards.items():
            self._add(new_name(name), shard, stored_names[name])
        self._unused = set(map(new_name, self._unused))

    def skip(self, name: str) -> None:
        """Mark a tensor as knowingly unused, if it is there at all."""
        self._unused.discard(name)

    def skip_all(self, prefix: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def finish(self) -> None:
        """Refuse tensors that were neither read nor skipped: the model would be running without them."""
        if self._unused:
            first, *others = sorted(self._unused)
            more = f" and {len(others):,} more" if others else ""
            raise CheckpointError(
                f"{self._model} has tensors that the model does not use: {first!r}{more}. {_MISMATCH}"
            )

    def _claim(self, name: str, shape: tuple[int, ...], dtypes: Container[str], remedy: str) -> SafetensorsFile:
        """Check a tensor's header, mark it as used and return the file that holds it."""
        if name not in self:
            raise CheckpointError(f"{self._model} has no tensor {name}. {_MISMATCH}")
        shard = self._shard_of[name]
        header = shard.tensors[self._stored_name[name]]
        if header.dtype not in dtypes:
            raise CheckpointError(
                f"In {shard.path}, {name} is stored as {header.dtype}, which is not supported. {remedy}"
            )
        if header.shape != tuple(shape):
            raise CheckpointError(
                f"In {shard.path}, {name} has shape {list(header.shape)} where the config needs {list(shape)}. "
                f"{_MISMATCH}"
            )
        self._unused.discard(name)
        return shard

    def _add(self, name: str, shard: SafetensorsFile, stored: str) -> None:
        if name in self:
            raise CheckpointError(
                f"The tensor {name!r} is in both {self._shard_of[name].path} and {shard.path}. "
                "Download the model again."
            )
        self._shard_of[name], self._stored_name[name] = shard, stored
