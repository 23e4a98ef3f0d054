"""GPTQ and AWQ, also as auto-round stores them. Their tensors have the outputs along the last axis."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.quant_methods.method import Tile, is_table, lacking, shape_only_piece, tile_of
from surefoot.checkpoint.quant_methods.packed_integers import (
    AWQ_PLACES,
    REORDERED,
    WORDS,
    WORDS_REMEDY,
    as_zeros,
    from_awq,
    from_plain,
    read_bits,
    read_group_size,
    require_groups_in_order,
    unpacked,
    words_for,
)
from surefoot.checkpoint.safetensors_file import FLOAT_DTYPES, ShapeOnlyFile
from surefoot.checkpoint.stored_tensors import StoredTensors
from surefoot.errors import CheckpointError
from surefoot.quantization.integer import IntegerFormat, IntegerMatrix, stored_format
from surefoot.quantization.matrix import QuantizedMatrix

# gptq stores each zero point less one, and gptq_v2 as it is.
Packing = Literal["awq", "gptq", "gptq_v2"]

# How the weights were found, and which kernels their producer would run.
_HARMLESS = (
    *("damp_percent", "damp_auto_increment", "true_sequential", "dataset", "tokenizer", "meta", "provider", "version"),
    *("model_file_base_name", "model_seqlen", "block_name_to_quantize", "modules_in_block_to_quantize", "batch_size"),
    *("module_name_preceding_first_block", "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config"),
    *("max_input_length", "cache_block_outputs", "backend", "do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
    *("autoround_version", "iters", "nsamples", "seqlen", "lr", "minmax_lr", "enable_quanted_input", "amp"),
    *("to_quant_block_names", "data_type", "sym", "model_free"),
)


@dataclass(frozen=True)
class GptqMethod:
    """Modules may differ in their bits and groups. The shapes of a module's tensors say which it has."""

    packing: Packing
    schemes: tuple[tuple[int, int], ...]  # Bits and the size of a group. The first is the usual one.
    symmetric: bool  # Whether every zero point is the middle of the range.
    lm_head: bool

    @property
    def fp8(self) -> None:
        return None

    @property
    def never_rounds(self) -> bool:
        return True

    def matrix_name(self, name: str) -> str:
        return f"{name.removesuffix('.qweight')}.weight" if name.endswith(".qweight") else name

    def companions(self, name: str) -> list[str]:
        return [f"{name.removesuffix('.weight')}.{part}" for part in ("scales", "qzeros", "g_idx")]

    def read(
        self, tensors: StoredTensors, name: str, shape: tuple[int, ...], rows: slice | None, index: int | None
    ) -> QuantizedMatrix | None:
        if len(shape) != 2 or name not in tensors or not tensors.places[name].stored_name.endswith(".qweight"):
            return None
        (outputs, inputs), (scales_name, zeros_name, groups_name) = shape, self.companions(name)
        bits, group, scale_dtype = self._claim(tensors, name, outputs, inputs)
        require_groups_in_order(tensors, groups_name, inputs, group)
        _skip_zero_bias(tensors, f"{name.removesuffix('.weight')}.bias")
        format = stored_format(bits, group, scale_dtype, not self.symmetric)
        if (matrix := shape_only_piece(tensors, name, shape, format, rows, index)) is not None:
            return matrix

        # The outputs of a rank are not consecutive in the file, so each reads them all.
        own, words = rows or slice(None), tensors.read_piece(name, None)
        codes = from_awq(words, range(outputs)[own]) if self.packing == "awq" else from_plain(_cut(words, own), bits)
        zeros = self._zeros(tensors, zeros_name, bits, outputs) if zeros_name in tensors else None
        scales = _cut(tensors.read_piece(scales_name, None), own)
        return IntegerMatrix.of(codes, inputs, bits, group, scales, None if zeros is None else _cut(zeros, own))

    def dummy_format(self, name: str) -> IntegerFormat | None:
        if is_table(name) and not (self.lm_head and "lm_head" in name):
            return None
        return stored_format(*self.schemes[0], torch.float16, not self.symmetric)

    def _claim(self, tensors: StoredTensors, name: str, outputs: int, inputs: int) -> tuple[int, int, torch.dtype]:
        """Checks the headers, and returns the bits, the size of a group and the dtype of the scales."""

        def packed(bits: int) -> tuple[int, int]:
            return (inputs, words_for(outputs, bits)) if self.packing == "awq" else (words_for(inputs, bits), outputs)

        (scales, zeros, _), shape = self.companions(name), (outputs, inputs)
        bits = next((bits for bits, _ in self.schemes if packed(bits) == tensors.shape(name)), self.schemes[0][0])
        tensors.claim(name, packed(bits), WORDS, WORDS_REMEDY)
        for what, needed in {"scales": scales, **({} if self.symmetric else {"zero points": zeros})}.items():
            if needed not in tensors:
                raise lacking(tensors, name, "AWQ" if self.packing == "awq" else "GPTQ", what, needed)
        tiles = [Tile(1, group) for own, group in self.schemes if own == bits]
        fitting = (tile for tile in tiles if tile.scale_shape(shape)[::-1] == tensors.shape(scales))
        tile = tile_of(tensors, scales, shape, fitting, tiles[0])
        groups = tile.scale_shape(shape)[1]
        dtype = tensors.claim(scales, (groups, outputs), FLOAT_DTYPES, "Scales must be floats.").header.dtype
        if zeros in tensors:
            tensors.claim(zeros, (groups, words_for(outputs, bits)), WORDS, WORDS_REMEDY)
        return bits, tile.inputs, FLOAT_DTYPES[dtype]

    def _zeros(self, tensors: StoredTensors, name: str, bits: int, outputs: int) -> Tensor | None:
        words = tensors.read_piece(name, None)
        if self.symmetric:
            # Files mislabel the form of their zero points, so it is only checked that these tell nothing.
            if not (words[:, : outputs * bits // 32] == words[0, 0]).all():
                raise CheckpointError(
                    f"In {tensors.places[name].shard.path}, the zero points of {name} differ, though the config says "
                    "that they are symmetric. Set its sym to false."
                )
            return None
        if self.packing == "gptq":
            # To whole words, as GPTQModel subtracts it from those: a zero borrows from the next.
            words = words + (0x01010101 if bits == 8 else 0x11111111)
        fields = unpacked(words, bits)
        if self.packing == "awq":
            fields = torch.unflatten(fields, 1, (-1, 8))[..., AWQ_PLACES].flatten(1)
        return as_zeros(fields[:, :outputs], bits)


def _cut(tensor: Tensor, outputs: slice) -> Tensor:
    """torch transposes in blocks only what is contiguous."""
    return tensor[:, outputs].contiguous().T.clone(memory_format=torch.contiguous_format)


def _skip_zero_bias(tensors: StoredTensors, name: str) -> None:
    """AutoGPTQ gave every module a bias, which is zeros if the model has none."""
    if not (place := tensors.places.get(name)) or place.header.dtype not in FLOAT_DTYPES:
        return
    if isinstance(place.shard, ShapeOnlyFile) or not place.shard.read(place.stored_name, None).any():
        tensors.claim(name, place.header.shape, FLOAT_DTYPES, "")


def read_awq(model: str, section: Config, text: Config) -> GptqMethod:
    for field in ("version", "format", "checkpoint_format"):
        if section.text(field, "gemm").lower() != "gemm":
            raise section.error(field, "but only AWQ's gemm packing is supported. Use another model.")
    section.require("backend", "autoawq", "auto", "auto_trainable")  # llm-awq has a packing of its own.
    _refuse_extras(section.without("zero_point"))
    bits = read_bits(section, section.spelling("w_bit", "bits"), 4, default=4)
    group = read_group_size(section, section.spelling("q_group_size", "group_size"), 128)
    return GptqMethod("awq", _overridden((bits, group), _dynamic(section), 4), False, section.flag("lm_head", False))


def read_gptq(model: str, section: Config, text: Config) -> GptqMethod:
    for field in ("checkpoint_format", "format"):
        section.require(field, "gptq", "gptq_v2")
    _refuse_extras(section)
    usual, overrides = (read_bits(section, "bits", 4, 8), read_group_size(section, "group_size", -1)), _dynamic(section)
    schemes = _overridden(usual, overrides, 4, 8)
    # With one group, or with groups that were fixed beforehand, desc_act only chose the order of the rounding.
    if any(group for _, group in schemes) and not section.flag("static_groups", False):
        for each in (section, *overrides):
            if each.flag("desc_act", False):
                raise each.error("desc_act", REORDERED)
    symmetric = all(each.flag("sym", True) for each in (section, *overrides))
    is_v2 = section.text(section.spelling("checkpoint_format", "format"), "gptq") == "gptq_v2"
    section.without("desc_act", "static_groups")
    return GptqMethod("gptq_v2" if is_v2 else "gptq", schemes, symmetric, section.flag("lm_head", False))


def read_auto_round(model: str, section: Config, text: Config) -> GptqMethod:
    field = section.spelling("packing_format", "backend")
    named = section.text(field, "auto_round:auto_gptq")
    if "awq" not in named and "gptq" not in named and named not in ("auto_round", "auto_round:exllamav2"):
        raise section.error(field, "but only its packings of GPTQ and AWQ are supported. Use another model.")
    packing: Packing = "awq" if "awq" in named else "gptq" if "gptq" in named.replace("gptqmodel", "") else "gptq_v2"
    _refuse_extras(section)
    extras = section.unreported("extra_config")
    overrides = {name: each for name in extras if (each := extras.section(name)).integer("bits", 8) < 16}
    for each in (section, *overrides.values()):
        each.require("data_type", "int", "int_sym", "int_asym")
        each.require("act_bits", 16, 32)
    widths = (4,) if packing == "awq" else (4, 8)
    usual = read_bits(section, "bits", *widths), read_group_size(section, "group_size", 128)
    symmetric = packing != "awq" and all(each.flag("sym", True) for each in (section, *overrides.values()))
    return GptqMethod(packing, _overridden(usual, [*overrides.values()], *widths), symmetric, "lm_head" in overrides)


def _refuse_extras(section: Config) -> None:
    """Each would add to the weights, or change the activations that they expect."""
    for field in ("is_marlin_format", "adapter", "rotation", "rotation_config", "hadamard_config", "spinquant_config"):
        section.refuse(field)
    section.require("pack_dtype", "int32")
    section.without(*_HARMLESS)


def _dynamic(section: Config) -> list[Config]:
    """The settings of some modules, by a pattern. One that starts with -: leaves them in floats."""
    dynamic = section.unreported("dynamic")
    return [dynamic.section(pattern) for pattern in dynamic if not pattern.startswith("-:")]


def _overridden(usual: tuple[int, int], overrides: list[Config], *widths: int) -> tuple[tuple[int, int], ...]:
    others = [
        (read_bits(each, "bits", *widths, default=usual[0]), read_group_size(each, "group_size", usual[1]))
        for each in overrides
    ]
    return tuple(dict.fromkeys([usual, *others]))
