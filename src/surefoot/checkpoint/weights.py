"""A model's tensors by name, with a check that the model and the checkpoint agree on all of them."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from surefoot.backends.scaled import MXFP4, Matrix, ScaledFormat, ScaledMatrix
from surefoot.checkpoint.checksums import piece_checksum
from surefoot.checkpoint.dummy import counting_ids
from surefoot.checkpoint.names.renaming import Renaming
from surefoot.checkpoint.safetensors_file import (
    CODE_DTYPES,
    FLOAT_DTYPES,
    FP8_DTYPE,
    ID_DTYPES,
    SCALE_DTYPES,
    HollowFile,
    SafetensorsFile,
    TensorHeader,
)
from surefoot.checkpoint.scaling import Scaling
from surefoot.errors import CheckpointError

_MISMATCH = "Check that config.json belongs to these weights, or download the model again."
_USE_FLOATS = "Use a checkpoint in bfloat16, float16 or float32."


def text_model_name(stored: str) -> str:
    """A multimodal checkpoint nests its language model."""
    return stored.replace("model.language_model.", "model.", 1)


def scale_names(name: str) -> list[str]:
    """Where transformers, compressed-tensors and DeepSeek put a matrix's scales."""
    return [f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('.weight')}.scale"]


class _Place(NamedTuple):
    shard: SafetensorsFile | HollowFile
    stored_name: str

    @property
    def header(self) -> TensorHeader:
        return self.shard.tensors[self.stored_name]


class Weights:
    def __init__(
        self,
        model: str,
        shards: Sequence[SafetensorsFile | HollowFile],
        scaling: Scaling | None,
        checksums: set[tuple[str, int, int, int]],
        names: Renaming,
    ) -> None:
        """`checksums` gets one for each tensor as it is read, which spares a second pass over the files."""
        self._model = model
        self._shards = shards
        self._scaling = scaling
        self._checksums = checksums
        self._places: dict[str, _Place] = {}
        for shard in shards:
            for stored in shard.tensors:
                name = names(text_model_name(stored))
                packed = scaling and name.endswith(".weight_packed")
                self._add(name.removesuffix("_packed") if packed else name, _Place(shard, stored))
        # Old versions of transformers saved RoPE's frequencies, which follow from the config.
        self._unused = {name for name in self._places if not name.endswith("rotary_emb.inv_freq")}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for shard in self._shards:
            if isinstance(shard, SafetensorsFile):
                shard.close()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def shape(self, name: str) -> tuple[int, ...] | None:
        """For a tensor that files hold in more than one shape. None if there is no such tensor."""
        return self._places[name].header.shape if name in self else None

    def read(self, name: str, shape: tuple[int, ...], rows: slice | None = None) -> Tensor:
        """Return a fresh tensor in the stored dtype, or in float32 if it has scales.

        `shape` is that of the whole tensor, `rows` a range of dim 0.
        """
        if format := self._scaled_format(name, shape):
            return self._read_scaled(name, shape, rows, format).float().view(-1, *shape[1:])
        self._claim(name, shape, FLOAT_DTYPES, _USE_FLOATS)
        return self._read_piece(name, rows)

    def read_matrix(self, name: str, shape: tuple[int, ...], rows: slice | None = None) -> Matrix:
        """The same in its stored format. The matrices of a stack come one below the other."""
        if format := self._scaled_format(name, shape):
            return self._read_scaled(name, shape, rows, format)
        return self.read(name, shape, rows).flatten(0, -2)

    def read_ids(self, name: str, *shape: int) -> Tensor:
        """Return whole numbers as int64."""
        shard, stored = self._claim(name, shape, ID_DTYPES, "Store it as int64 or int32.")
        return counting_ids(shape) if isinstance(shard, HollowFile) else shard.read(stored, None).long()

    def skip(self, name: str) -> None:
        """Mark a tensor as knowingly unused, if it is there at all."""
        self._unused -= {name, *scale_names(name)} if self._scaling else {name}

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

    def _scaled_format(self, name: str, shape: tuple[int, ...]) -> ScaledFormat | None:
        if not self._scaling or name not in self or len(shape) < 2:
            return None
        dtype = self._places[name].header.dtype
        return self._scaling.fp8 if dtype == FP8_DTYPE else MXFP4 if dtype in CODE_DTYPES else None

    def _read_scaled(self, name: str, shape: tuple[int, ...], rows: slice | None, format: ScaledFormat) -> ScaledMatrix:
        *stack, outputs, inputs = shape
        shard, _ = self._claim(name, (*stack, outputs, format.code_bytes(inputs)), CODE_DTYPES, "")
        scale_name = next((each for each in scale_names(name) if each in self), None)
        if scale_name is None:
            raise CheckpointError(
                f"{self._model} has {name} in {format.name} but not its scales, {' or '.join(scale_names(name))}. "
                "Download the model again."
            )
        height = self._scaling.tile[0] if self._scaling and self._scaling.tile and format.bits == 8 else 1
        scale_shape = (*stack, -(-outputs // height), format.groups(inputs))
        self._claim(scale_name, scale_shape, SCALE_DTYPES, "Scales must be floats or e8m0.")
        if isinstance(shard, HollowFile):
            return ScaledMatrix.hollow(
                len(range(shape[0])[rows or slice(None)]) * math.prod(shape[1:-1]), inputs, format
            )

        # Ranges of rows may share a tile, and the pieces of a checksum must not overlap.
        cut_first = bool(stack) or height == 1
        scales = self._read_piece(scale_name, rows if cut_first else None)
        scales = self._in_format(scale_name, scales, format)
        if height > 1:
            tiles = torch.arange(outputs) // min(height, outputs)
            scales = scales.index_select(-2, tiles if cut_first else tiles[rows or ...])
        codes = self._read_piece(name, rows).view(torch.uint8)
        return ScaledMatrix(codes.flatten(0, -2), scales.flatten(0, -2), inputs, format)

    def _in_format(self, name: str, scales: Tensor, format: ScaledFormat) -> Tensor:
        if scales.itemsize == 1:
            return scales.view(torch.float8_e8m0fnu).float() if format.bits == 8 else scales.view(torch.uint8)
        if format.bits == 8:
            return scales.float()
        exponents = scales.to(torch.float8_e8m0fnu)
        if not torch.equal(exponents.float(), scales.float()):
            raise CheckpointError(
                f"In {self._places[name].shard.path}, {name} has scales that are not powers of two, so it is not "
                "MXFP4. Use another model."
            )
        return exponents.view(torch.uint8)

    def _read_piece(self, name: str, rows: slice | None) -> Tensor:
        shard, stored = self._places[name]
        tensor = shard.read(stored, rows)
        if isinstance(shard, SafetensorsFile):
            self._checksums.add(piece_checksum(name, tensor, rows))
        return tensor

    def _claim(self, name: str, shape: tuple[int, ...], dtypes: Container[str], remedy: str) -> _Place:
        """Check a tensor's header, and mark it as used."""
        if name not in self:
            raise CheckpointError(f"{self._model} has no tensor {name}. {_MISMATCH}")
        place = self._places[name]
        header, path = place.header, place.shard.path
        if header.dtype not in dtypes:
            raise CheckpointError(f"In {path}, {name} is stored as {header.dtype}, which is not supported. {remedy}")
        if header.shape != tuple(shape):
            raise CheckpointError(
                f"In {path}, {name} has shape {list(header.shape)} where the config needs {list(shape)}. {_MISMATCH}"
            )
        self._unused.discard(name)
        return place

    def _add(self, name: str, place: _Place) -> None:
        if name in self:
            raise CheckpointError(
                f"The tensor {name!r} is in both {self._places[name].shard.path} and {place.shard.path}. "
                "Download the model again."
            )
        self._places[name] = place
