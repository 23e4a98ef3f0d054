"""A model's tensors by name, with a check that the model and the checkpoint agree on all of them."""

import math
import re
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from surefoot.checkpoint.checksums import ReadLog, piece_checksum, tensor_name
from surefoot.checkpoint.dummy import counting_ids
from surefoot.checkpoint.quant_methods import QuantConfig
from surefoot.checkpoint.reading import collector_paused
from surefoot.checkpoint.safetensors_file import (
    CODE_DTYPES,
    DTYPES,
    FLOAT_DTYPES,
    FP8_DTYPE,
    ID_DTYPES,
    SCALE_DTYPES,
    SafetensorsFile,
    ShapeOnlyFile,
    TensorHeader,
)
from surefoot.errors import CheckpointError
from surefoot.quantization.block_scaled import MXFP4, Matrix, ScaledFormat, ScaledMatrix

EMBEDDINGS, HEAD = "model.embed_tokens", "lm_head"
_shape_only_scaled = lru_cache(64)(ScaledMatrix.shape_only)  # Thousands of experts have one shape.
_MISMATCH = "Check that config.json belongs to these weights, or download the model again."
_USE_FLOATS = "Use a checkpoint in bfloat16, float16 or float32."


class WeightsMapper:
    def __init__(self, *rules: tuple[str, str]) -> None:
        """Each is a pattern and its replacement, applied in order. A matrix and its scales must stay siblings."""
        self._rules = [(re.compile(pattern), replacement) for pattern, replacement in rules]
        self._remembered = lru_cache(4096)(self._apply)

    def __call__(self, name: str) -> str:
        """Nearly all tensors are experts', so one expert's result serves the others. No rule may tell them apart."""
        block, _, inside = name.partition(".experts.")
        expert, _, rest = inside.partition(".")
        if not (rest and expert.isdigit()):
            return self._apply(name)
        return self._remembered(f"{block}.experts.0.{rest}").replace(".experts.0.", f".experts.{expert}.", 1)

    def _apply(self, name: str) -> str:
        for pattern, replacement in self._rules:
            name = pattern.sub(replacement, name)
        return name


AS_STORED = WeightsMapper()


def text_model_name(stored: str) -> str:
    """A multimodal checkpoint nests its language model."""
    return stored.replace("model.language_model.", "model.", 1)


def scale_names(name: str) -> list[str]:
    """Where transformers, compressed-tensors and DeepSeek put a matrix's scales."""
    return [f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('.weight')}.scale"]


def scaled_name(name: str) -> str:
    """The matrix that has this among its `scale_names`."""
    if name.endswith(".scale"):
        return f"{name.removesuffix('.scale')}.weight"
    return name.removesuffix("_inv").removesuffix("_scale")


class _Place(NamedTuple):
    shard: SafetensorsFile | ShapeOnlyFile
    stored_name: str
    header: TensorHeader


class Weights:
    @collector_paused()
    def __init__(
        self,
        model: str,
        shards: Sequence[SafetensorsFile | ShapeOnlyFile],
        scaling: QuantConfig | None,
        log: ReadLog,
        names: WeightsMapper,
    ) -> None:
        """`log` gets a checksum for each tensor as it is read, which spares a second pass over the files."""
        self._model = model
        self._shards = shards
        self._scaling = scaling
        self._log = log
        self._places: dict[str, _Place] = {}
        for shard in shards:
            for stored, header in shard.tensors.items():
                name = names(text_model_name(stored))
                packed = scaling and name.endswith(".weight_packed")
                self._add(name.removesuffix("_packed") if packed else name, _Place(shard, stored, header))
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
            return self._read_scaled(name, shape, rows, None, format).float().view(-1, *shape[1:])
        self._claim(name, shape, FLOAT_DTYPES, _USE_FLOATS)
        return self._read_piece(name, rows)

    def read_matrix(
        self, name: str, shape: tuple[int, ...], rows: slice | None = None, index: int | None = None
    ) -> Matrix:
        """The same in its stored format. Of a stack, `index` picks a matrix, and `rows` are that one's."""
        if format := self._scaled_format(name, shape):
            return self._read_scaled(name, shape, rows, index, format)
        self._claim(name, shape, FLOAT_DTYPES, _USE_FLOATS)
        return self._read_piece(name, rows, index)

    def read_ids(self, name: str, *shape: int) -> Tensor:
        """Return whole numbers as int64."""
        shard = self._claim(name, shape, ID_DTYPES, "Store it as int64 or int32.").shard
        return counting_ids(shape) if isinstance(shard, ShapeOnlyFile) else self._read_piece(name, None).long()

    def table(self, module: str) -> str:
        """`EMBEDDINGS` or `HEAD`, or the other if only that is stored. Tied, either stands in for both."""
        other = HEAD if module == EMBEDDINGS else EMBEDDINGS
        return other if f"{other}.weight" in self and f"{module}.weight" not in self else module

    def leave_uncounted(self, name: str) -> None:
        """Keep a tensor that has been read out of the fingerprint."""
        self._log.uncounted |= {name, *scale_names(name)}

    def first_differing(self, pieces: Iterable[Sequence[Any]]) -> str | None:
        """Reads the bytes that another node has logged, and names the first tensor in which these files differ."""
        for piece in pieces:
            name, start, size = tensor_name(piece), piece[1], piece[2]
            if name not in self:
                return name
            shard, stored, header = self._places[name]
            assert isinstance(shard, SafetensorsFile)
            dtype = DTYPES.get(header.dtype)
            if dtype is None or piece[0] != f"{name} {dtype}" or start + size > header.numel * dtype.itemsize:
                return name
            if piece_checksum(name, shard.read_bytes(stored, start, size), start)[-1] != piece[-1]:
                return name
        return None

    def skip(self, name: str) -> None:
        """Mark a tensor as knowingly unused, if it is there at all."""
        self._unused -= {name, *scale_names(name)} if self._scaling else {name}

    def skip_all(self, prefix: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def finish(self) -> None:
        """Refuse tensors that were neither read nor skipped: the model would be running without them."""
        if self._unused:
            first, others = min(self._unused), len(self._unused) - 1
            more = f" and {others:,} more" if others else ""
            raise CheckpointError(
                f"{self._model} has tensors that the model does not use: {first!r}{more}. {_MISMATCH}"
            )

    def _scaled_format(self, name: str, shape: tuple[int, ...]) -> ScaledFormat | None:
        if not self._scaling or len(shape) < 2 or (place := self._places.get(name)) is None:
            return None
        dtype = place.header.dtype
        return self._scaling.fp8 if dtype == FP8_DTYPE else MXFP4 if dtype in CODE_DTYPES else None

    def _read_scaled(
        self, name: str, shape: tuple[int, ...], rows: slice | None, index: int | None, format: ScaledFormat
    ) -> ScaledMatrix:
        *stack, outputs, inputs = shape
        place = self._claim(name, (*stack, outputs, format.code_bytes(inputs)), CODE_DTYPES, "")
        scale_name = next(filter(self._places.__contains__, scale_names(name)), None)
        if scale_name is None:
            raise CheckpointError(
                f"{self._model} has {name} in {format.name} but not its scales, {' or '.join(scale_names(name))}. "
                "Download the model again."
            )
        height = self._scaling.tile[0] if self._scaling and self._scaling.tile and format.bits == 8 else 1
        scale_shape = (*stack, -(-outputs // height), format.groups(inputs))
        self._claim(scale_name, scale_shape, SCALE_DTYPES, "Scales must be floats or e8m0.")
        if isinstance(place.shard, ShapeOnlyFile):
            return _shape_only_scaled(math.prod(place.header.locate(rows, index)[1][:-1]), inputs, format)

        # Ranges of rows may share a tile, and the pieces of a checksum must not overlap.
        cut_first = height == 1 or (bool(stack) and index is None)
        scales = self._read_piece(scale_name, rows if cut_first else None, index)
        scales = self._in_format(scale_name, scales, format)
        if height > 1:
            tiles = torch.arange(outputs) // min(height, outputs)
            scales = scales.index_select(-2, tiles if cut_first else tiles[rows or ...])
        codes = self._read_piece(name, rows, index).view(torch.uint8)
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

    def _read_piece(self, name: str, rows: slice | None, index: int | None = None) -> Tensor:
        shard, stored, header = self._places[name]
        tensor = shard.read(stored, rows, index)
        if isinstance(shard, SafetensorsFile):
            self._log.pieces.add(piece_checksum(name, tensor, header.locate(rows, index)[0]))
        return tensor

    def _claim(self, name: str, shape: tuple[int, ...], dtypes: Container[str], remedy: str) -> _Place:
        """Check a tensor's header, and mark it as used."""
        if (place := self._places.get(name)) is None:
            raise CheckpointError(f"{self._model} has no tensor {name}. {_MISMATCH}")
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
        if (first := self._places.setdefault(name, place)) is not place:
            raise CheckpointError(
                f"The tensor {name!r} is in both {first.shard.path} and {place.shard.path}. Download the model again."
            )
