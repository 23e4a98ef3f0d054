"""How checkpoints store quantized matrices: what a quantization_config says, and a reader for each method."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.safetensors_file import CODE_DTYPES, FP8_DTYPE, SCALE_DTYPES, ShapeOnlyFile
from surefoot.checkpoint.stored_tensors import StoredTensors
from surefoot.errors import CheckpointError
from surefoot.quantization.block_scaled import FP8, MXFP4, ScaledFormat, ScaledMatrix
from surefoot.quantization.matrix import Matrix

_shape_only_scaled = lru_cache(64)(ScaledMatrix.shape_only)  # Thousands of experts have one shape.
_SECTION = "quantization_config"
_MXFP4_FORMAT = "mxfp4-pack-quantized"
_MXFP4_WEIGHTS = {
    "group_size": MXFP4.group_size,
    "num_bits": 4,
    "type": "float",
    "strategy": "group",
    "symmetric": True,
}
_REMEDY = (
    "Use a checkpoint in FP8 with scales for tiles, in MXFP4, or in bfloat16, float16 or float32, "
    "which the option quantization can shrink at load."
)


class QuantMethod(Protocol):
    """A frozen dataclass, whose fields go into the fingerprint."""

    @property
    def fp8(self) -> ScaledFormat | None:
        """The format of its FP8 matrices, if it has any."""

    def matrix_name(self, name: str) -> str:
        """What the model calls the tensor that has this name in the files."""

    def companions(self, name: str) -> list[str]:
        """The names that a matrix's other tensors may have, such as its scales."""

    def read(
        self, tensors: StoredTensors, name: str, shape: tuple[int, ...], rows: slice | None, index: int | None
    ) -> Matrix | None:
        """As `Weights.read_matrix`, exactly as stored. None if this tensor is not quantized."""

    def dummy_format(self, name: str) -> ScaledFormat | None:
        """What this matrix would be stored in, for dummy weights, which have no dtypes to go by."""


@dataclass(frozen=True)
class BlockScaledMethod:
    """FP8 and MXFP4, as transformers, compressed-tensors and DeepSeek store them. A tensor's dtype says which it is."""

    tile: tuple[int, int] | None  # The outputs and inputs of FP8 that share a scale. None if nothing is FP8.
    mxfp4_experts: bool

    @property
    def fp8(self) -> ScaledFormat | None:
        return FP8[self.tile[1]] if self.tile else None

    def matrix_name(self, name: str) -> str:
        return name.removesuffix("_packed") if name.endswith(".weight_packed") else name

    def companions(self, name: str) -> list[str]:
        return [f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('.weight')}.scale"]

    def read(
        self, tensors: StoredTensors, name: str, shape: tuple[int, ...], rows: slice | None, index: int | None
    ) -> ScaledMatrix | None:
        dtype = tensors.places[name].header.dtype if len(shape) > 1 and name in tensors else None
        format = self.fp8 if dtype == FP8_DTYPE else MXFP4 if dtype in CODE_DTYPES else None
        if format is None:
            return None
        *stack, outputs, inputs = shape
        place = tensors.claim(name, (*stack, outputs, format.code_bytes(inputs)), CODE_DTYPES, "")
        scale_name = next(filter(tensors.__contains__, self.companions(name)), None)
        if scale_name is None:
            raise CheckpointError(
                f"{tensors.model} has {name} in {format.name} but not its scales, "
                f"{' or '.join(self.companions(name))}. Download the model again."
            )
        height = self.tile[0] if self.tile and format.bits == 8 else 1
        scale_shape = (*stack, -(-outputs // height), format.groups(inputs))
        tensors.claim(scale_name, scale_shape, SCALE_DTYPES, "Scales must be floats or e8m0.")
        if isinstance(place.shard, ShapeOnlyFile):
            return _shape_only_scaled(math.prod(place.header.locate(rows, index)[1][:-1]), inputs, format)

        # Ranges of rows may share a tile, and the pieces of a checksum must not overlap.
        cut_first = height == 1 or (bool(stack) and index is None)
        scales = tensors.read_piece(scale_name, rows if cut_first else None, index)
        scales = _in_format(tensors, scale_name, scales, format)
        if height > 1:
            tiles = torch.arange(outputs) // min(height, outputs)
            scales = scales.index_select(-2, tiles if cut_first else tiles[rows or ...])
        codes = tensors.read_piece(name, rows, index).view(torch.uint8)
        return ScaledMatrix(codes.flatten(0, -2), inputs, format, scales.flatten(0, -2))

    def dummy_format(self, name: str) -> ScaledFormat | None:
        return MXFP4 if self.mxfp4_experts and ".experts." in name else self.fp8


@dataclass(frozen=True)
class Mxfp4Method:
    """gpt-oss's. A stack of experts is NAME_blocks, with an axis for the groups of inputs, and NAME_scales."""

    @property
    def fp8(self) -> None:
        return None

    def matrix_name(self, name: str) -> str:
        return name.removesuffix("_blocks")

    def companions(self, name: str) -> list[str]:
        return [f"{name}_scales"]

    def read(
        self, tensors: StoredTensors, name: str, shape: tuple[int, ...], rows: slice | None, index: int | None
    ) -> ScaledMatrix | None:
        if name not in tensors or not tensors.places[name].stored_name.endswith("_blocks"):
            return None
        (scale_name,), inputs = self.companions(name), shape[-1]
        groups, remedy = (*shape[:-1], MXFP4.groups(inputs)), "MXFP4 is stored as U8. Use another model."
        place = tensors.claim(name, (*groups, MXFP4.code_bytes(MXFP4.group_size)), ("U8",), remedy)
        tensors.claim(scale_name, groups, ("U8", "F8_E8M0"), remedy)
        if isinstance(place.shard, ShapeOnlyFile):
            return _shape_only_scaled(math.prod(place.header.locate(rows, index)[1][:-2]), inputs, MXFP4)
        codes = tensors.read_piece(name, rows, index).flatten(-2).flatten(0, -2)
        scales = tensors.read_piece(scale_name, rows, index).view(torch.uint8).flatten(0, -2)
        return ScaledMatrix(codes[:, : MXFP4.code_bytes(inputs)], inputs, MXFP4, scales)

    def dummy_format(self, name: str) -> ScaledFormat | None:
        return MXFP4 if ".experts." in name else None


def scaled_name(name: str) -> str:
    """The matrix that has this among its `BlockScaledMethod.companions`."""
    if name.endswith(".scale"):
        return f"{name.removesuffix('.scale')}.weight"
    return name.removesuffix("_inv").removesuffix("_scale")


def _in_format(tensors: StoredTensors, name: str, scales: Tensor, format: ScaledFormat) -> Tensor:
    if scales.itemsize == 1:
        return scales.view(torch.float8_e8m0fnu).float() if format.bits == 8 else scales.view(torch.uint8)
    if format.bits == 8:
        return scales.float()
    exponents = scales.to(torch.float8_e8m0fnu)
    if not torch.equal(exponents.float(), scales.float()):
        raise CheckpointError(
            f"In {tensors.places[name].shard.path}, {name} has scales that are not powers of two, so it is not "
            "MXFP4. Use another model."
        )
    return exponents.view(torch.uint8)


def read_quant_method(model: str, config: Config) -> QuantMethod | None:
    text = config.text_model()
    holder = config if _SECTION in config else text
    if _SECTION not in holder:
        return None
    section = holder.section(_SECTION)
    method = section.text("quant_method", "an unnamed method")
    if method == "compressed-tensors":
        if others := _compressed_formats(section) - {_MXFP4_FORMAT}:
            raise _unsupported(model, f"{method} in the format {min(others)!r}")
        return BlockScaledMethod(None, mxfp4_experts=True)
    if method in ("mxfp4", "gpt_oss_mxfp4"):
        return Mxfp4Method()
    if method not in ("fp8", "deepseek_v4_fp8"):
        raise _unsupported(model, method)
    if "weight_block_size" not in section:
        raise _unsupported(model, "fp8 without a weight_block_size")
    if algorithm := section.text("moe_quant_algo", ""):
        raise _unsupported(model, f"{algorithm} in its experts")
    section.require("fmt", "e4m3")
    section.require("activation_scheme", "dynamic")
    tile = section.integers("weight_block_size", minimum=1)
    if len(tile) != 2 or tile[1] not in FP8:
        raise section.error("weight_block_size", "but a tile must have 32, 64 or 128 columns. Use another model.")
    usual = "fp4" if text.text("model_type", "") == "deepseek_v4" else "fp8"
    experts = text if "expert_dtype" in text else section
    experts.require("expert_dtype", "fp4", "fp8")
    return BlockScaledMethod((tile[0], tile[1]), experts.text("expert_dtype", usual) == "fp4")


def _compressed_formats(section: Config) -> set[str]:
    """Each group of modules may have its own."""
    usual, groups = section.text("format", "dense"), section.section("config_groups")
    formats = {groups.section(name).text("format", usual) for name in groups} or {usual}
    if formats == {_MXFP4_FORMAT}:
        for name in groups:
            weights = groups.section(name).section("weights")
            for field, value in _MXFP4_WEIGHTS.items():
                weights.require(field, value)
        section.refuse("transform_config")  # Rotations of the activations, which the weights would rely on.
    return formats


def _unsupported(model: str, method: str) -> CheckpointError:
    return CheckpointError(
        f"{model} is quantized with {method} ({_SECTION} in config.json), which is not supported. {_REMEDY}"
    )
