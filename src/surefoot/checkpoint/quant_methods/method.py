"""What every way of storing quantized matrices provides, and what several of them share."""

import logging
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from surefoot.checkpoint.safetensors_file import ShapeOnlyFile
from surefoot.checkpoint.stored_tensors import StoredTensors
from surefoot.errors import CheckpointError
from surefoot.quantization.block_scaled import ScaledFormat, ScaledMatrix
from surefoot.quantization.integer import IntegerFormat, IntegerMatrix
from surefoot.quantization.matrix import Matrix, QuantizedMatrix

_log = logging.getLogger(__name__)

StoredFormat = ScaledFormat | IntegerFormat

# The ends of the names of the scales with which other engines round activations and the KV cache.
ACTIVATION_SCALES = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v") for what in ("scale", "zero_point")),
    *(".kv_scale", ".prob_scale", ".activation_scale"),
)


class QuantMethod(Protocol):
    """A frozen dataclass, whose fields go into the fingerprint."""

    @property
    def fp8(self) -> ScaledFormat | None:
        """The format of its FP8 matrices, if it has any."""

    @property
    def never_rounds(self) -> bool:
        """Otherwise a matrix that must be expanded takes the model's dtype, as does one beside another format."""

    def matrix_name(self, name: str) -> str:
        """What the model calls the tensor that has this name in the files."""

    def companions(self, name: str) -> list[str]:
        """The names that a matrix's other tensors may have, such as its scales."""

    def read(
        self, tensors: StoredTensors, name: str, shape: tuple[int, ...], rows: slice | None, index: int | None
    ) -> Matrix | None:
        """As `Weights.read_matrix`, exactly as stored. None if this tensor is not quantized."""

    def dummy_format(self, name: str) -> StoredFormat | None:
        """What this matrix would be stored in, for dummy weights, which have no dtypes to go by."""


class Tile(NamedTuple):
    """The outputs and inputs that share a scale. 0 stands for all of them."""

    outputs: int
    inputs: int

    def within(self, shape: Sequence[int]) -> "Tile":
        """Two tiles that cut this matrix alike are then equal."""
        return Tile(*(min(own or size, size) for own, size in zip(self, shape[-2:], strict=True)))

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *shape[:-2], *(-(-size // own) for own, size in zip(self.within(shape), shape[-2:], strict=True))

    def scale_shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        """An axis along which it spans the matrix may be left out."""
        whole = self.scale_shape(shape)
        return [whole, *[whole[:-1]] * (not self.inputs), *[whole[:-2]] * (not any(self))]


ROW, TENSOR = Tile(1, 0), Tile(0, 0)


def tile_of(tensors: StoredTensors, name: str, shape: Sequence[int], fitting: Iterable[Tile], usual: Tile) -> Tile:
    """Of the config's tiles, the one that fits these scales. Without any, the scales are then refused for `usual`."""
    tiles = {tile.within(shape): tile for tile in fitting}
    if len(tiles) > 1:
        raise CheckpointError(
            f"The config of {tensors.model} has several sizes of group that all fit {name}. Use another model."
        )
    return next(iter(tiles.values()), usual)


def read_tiled(
    tensors: StoredTensors, name: str, shape: Sequence[int], tile: Tile, rows: slice | None, index: int | None
) -> Tensor:
    """Scales or zero points, as [the outputs that are read, groups]. They may be bytes, which are only moved."""
    *stack, outputs, _ = shape
    height, (*_, tiles, groups) = tile.within(shape).outputs, tile.scale_shape(shape)
    # Ranges of rows may share a tile, and the pieces of a checksum must not overlap.
    cut_first = tile.outputs == 1 or (bool(stack) and index is None)
    if index is not None and tensors.shape(name) == tuple(stack):
        values = tensors.read_piece(name, None)[index]
    else:
        values = tensors.read_piece(name, rows if cut_first else None, index)
    if tile.outputs == 1:
        return values.view(-1, groups)
    picks = torch.arange(outputs) // height
    return values.view(-1, tiles, groups).index_select(1, picks if cut_first else picks[rows or ...]).flatten(0, 1)


def shape_only_piece(
    tensors: StoredTensors, name: str, shape: Sequence[int], format: StoredFormat, rows: slice | None, index: int | None
) -> QuantizedMatrix | None:
    """What would be read of a matrix or a stack, if only the headers are at hand."""
    if not isinstance(tensors.places[name].shard, ShapeOnlyFile):
        return None
    first, *others = shape[(index is not None) : -1]
    return shape_only_matrix(len(range(first)[rows or slice(None)]) * math.prod(others), shape[-1], format)


@lru_cache(64)  # Thousands of experts have one shape.
def shape_only_matrix(outputs: int, inputs: int, format: StoredFormat) -> QuantizedMatrix:
    if isinstance(format, ScaledFormat):
        return ScaledMatrix.shape_only(outputs, inputs, format)
    return IntegerMatrix.shape_only(outputs, inputs, format)


def is_table(name: str) -> bool:
    return name.endswith(("embed_tokens.weight", "lm_head.weight"))


def lacking(tensors: StoredTensors, name: str, format: str, what: str, *names: str) -> CheckpointError:
    return CheckpointError(
        f"{tensors.model} has {name} in {format} but not its {what}, {' or '.join(names)}. Download the model again."
    )


def unsupported(model: str, method: str) -> CheckpointError:
    return CheckpointError(
        f"{model} is quantized with {method}, which is not supported. Use a checkpoint in 4-bit AWQ, in GPTQ or "
        "compressed-tensors with 4 or 8 bits, in FP8 or MXFP4, or in floats, which the option quantization can shrink."
    )


def note_static_activations(model: str) -> None:
    _log.info("%s has fixed scales for its activations (input_scale). They have no effect.", model)
