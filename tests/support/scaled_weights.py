"""Writes FP8 and MXFP4 as real checkpoints store them. It shares no code with the engine's readers."""

import json
import re
import shutil
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

E8M0 = torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
TILE = (16, 32)  # Small, so that a tiny model has many.
PROJECTIONS = r"layers\.\d+\..*(_proj\w*|\.w[123])\.weight$"
ROUTED_EXPERTS = r"\.experts\.\d+\.\w+\.weight$"
MXFP4_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "symmetric": True},
        }
    },
}


class Stored(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor  # What those stand for, in float32.


def fp8_config(tile=TILE, **fields):
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(tile),
    } | fields


def to_fp8(matrix, tile=TILE, scale_dtype=torch.float32):
    """Of a matrix or a stack of them."""
    scales = _tile_peaks(matrix, tile) / 448
    scales = (scales.log2().ceil().exp2() if scale_dtype == E8M0 else scales).to(scale_dtype)
    each = _spread(scales.float(), tile, matrix.shape)
    codes = (matrix.float() / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    return Stored(codes, scales, codes.float() * each)


def to_mxfp4(matrix):
    """Its codes and scales are both bytes."""
    exponents = (_tile_peaks(matrix, (1, 32)) / 6).log2().ceil()
    each = _spread(exponents.exp2(), (1, 32), matrix.shape)
    nearest, negative = torch.bucketize(matrix.float().abs() / each, (E2M1[1:] + E2M1[:-1]) / 2), matrix < 0
    nibbles = torch.nn.functional.pad(nearest + 8 * negative, (0, matrix.shape[-1] % 2)).to(torch.uint8)
    values = E2M1[nearest] * (1 - 2 * negative) * each
    return Stored(nibbles[..., ::2] | nibbles[..., 1::2] << 4, (exponents + 127).to(torch.uint8), values)


# A style takes a matrix's name and values, and returns the tensors that store it and their exact expansion.
def fp8_style(scale="weight_scale_inv", scale_dtype=torch.float32, tile=TILE):
    def store(name, matrix):
        codes, scales, values = to_fp8(matrix, tile, scale_dtype)
        return {name: codes, _sibling(name, scale): scales}, values

    return store


def mxfp4_style(scale="scale", scale_dtype=E8M0):
    def store(name, matrix):
        codes, scales, values = to_mxfp4(matrix)
        return {name: codes.view(torch.int8), _sibling(name, scale): scales.view(E8M0).to(scale_dtype)}, values

    return store


def compressed_mxfp4(name, matrix):
    """KimiK3's routed experts, with MXFP4_CONFIG."""
    codes, scales, values = to_mxfp4(matrix)
    return {f"{name}_packed": codes, f"{name}_scale": scales}, values


QWEN_FP8 = fp8_style()
DEEPSEEK_FP8, DEEPSEEK_BASE_FP8, DEEPSEEK_MXFP4 = fp8_style("scale", E8M0), fp8_style("scale"), mxfp4_style()


def write_scaled(source, folder, styles, quantization_config, **fields):
    """Copies a checkpoint of one file twice, and returns both: `folder / "scaled"` and its exact expansion.

    `styles` maps patterns to styles, and a matrix takes the first whose pattern is found in its name. The scaled copy's
    config gets `fields` too. Its `quantization_config` goes into `text_config`, if any, with KimiK3's style.
    """
    scaled, expanded = (shutil.copytree(source, folder / name) for name in ("scaled", "expanded"))
    stored, floats = {}, load_file(source / "model.safetensors")
    for name, tensor in floats.items():
        style = next((style for pattern, style in styles.items() if re.search(pattern, name)), None)
        tensors, floats[name] = style(name, tensor) if style and tensor.dim() > 1 else ({name: tensor}, tensor)
        stored |= tensors
    for copy, tensors in ((scaled, stored), (expanded, floats)):
        save_file(
            {name: each.contiguous() for name, each in tensors.items()}, copy / "model.safetensors", {"format": "pt"}
        )
    config = json.loads((source / "config.json").read_text()) | fields
    holder = config.get("text_config", config) if compressed_mxfp4 in styles.values() else config
    holder["quantization_config"] = quantization_config
    (scaled / "config.json").write_text(json.dumps(config))
    return scaled, expanded


def _sibling(name, scale):
    return name.removesuffix("weight") + scale if name.endswith(".weight") else name + scale.removeprefix("weight")


def _tile_peaks(matrix, tile):
    padded = torch.nn.functional.pad(matrix.float(), (0, -matrix.shape[-1] % tile[1], 0, -matrix.shape[-2] % tile[0]))
    return padded.unflatten(-1, (-1, tile[1])).unflatten(-3, (-1, tile[0])).abs().amax((-1, -3)).clamp(min=1e-20)


def _spread(scales, tile, shape):
    return scales.repeat_interleave(tile[0], -2).repeat_interleave(tile[1], -1)[..., : shape[-2], : shape[-1]]
