"""Reading FP8 and MXFP4 tensors, and refusing other quantizations."""

import pytest
import torch
from safetensors.torch import save_file

from support.scaled_weights import (
    DEEPSEEK_BASE_FP8,
    DEEPSEEK_FP8,
    DEEPSEEK_MXFP4,
    MXFP4_CONFIG,
    QWEN_FP8,
    compressed_mxfp4,
    fp8_config,
    fp8_style,
    mxfp4_style,
)
from surefoot import LLM
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.checksums import whole_checksums
from surefoot.checkpoint.weights import WeightsMapper
from surefoot.quantization.matrix import join

NAME, SHAPE = "w1.weight", (40, 70)
STYLES = [QWEN_FP8, fp8_style(scale_dtype=torch.bfloat16), DEEPSEEK_FP8, DEEPSEEK_BASE_FP8, DEEPSEEK_MXFP4]
STYLES += [compressed_mxfp4, mxfp4_style("weight_scale_inv", torch.float32)]


@pytest.fixture
def holding(folder, edit):
    def holding(tensors, config=None):
        save_file(tensors, folder / "model.safetensors")
        edit("config.json", quantization_config=config or fp8_config())
        return Checkpoint.open(str(folder))

    return holding


@pytest.mark.parametrize("style", STYLES)
def test_any_rows_in_any_order_after_a_renaming(holding, style):
    tensors, values = style(f"old.{NAME}", torch.randn(SHAPE))
    whole, cut, order = holding(tensors), holding(tensors), torch.randperm(40)
    with whole.weights(WeightsMapper((r"^old\.", ""))) as weights:
        assert torch.equal(weights.read(NAME, SHAPE), values)
        weights.finish()
    with cut.weights(WeightsMapper((r"^old\.", ""))) as weights:
        parts = [weights.read_matrix(NAME, SHAPE, rows) for rows in (slice(0, 7), slice(7, 21), slice(21, 40))]
    assert torch.equal(join(parts)[order].float(), values[order])
    assert whole_checksums(cut.tensor_checksums) == whole_checksums(whole.tensor_checksums)


def test_the_dtype_is_that_of_the_other_tensors_and_skipping_takes_the_scales_along(holding):
    checkpoint = holding(QWEN_FP8(NAME, torch.randn(SHAPE))[0] | {"bias": torch.ones(1).half()})
    assert checkpoint.stored_dtype() == torch.float16
    weights = checkpoint.shape_only_weights()
    weights.skip(NAME)
    weights.skip("bias")
    weights.finish()


@pytest.mark.parametrize(
    ("style", "name", "tensor", "complaint"),
    [
        (QWEN_FP8, "w1.weight_scale_inv", None, "has w1.weight in FP8 but not its scales"),
        (compressed_mxfp4, "w1.weight_scale", None, "has w1.weight in MXFP4 but not its scales"),
        (QWEN_FP8, "w1.weight_scale_inv", torch.ones(1, 1), r"shape \[1, 1\] where the config needs \[3, 3\]"),
        (DEEPSEEK_MXFP4, "w1.scale", torch.ones(40, 5), r"shape \[40, 5\] where the config needs \[40, 3\]"),
        (DEEPSEEK_MXFP4, "w1.scale", torch.ones(40, 3).to(torch.float8_e4m3fn), "stored as F8_E4M3.*must be floats"),
        (DEEPSEEK_MXFP4, "w1.scale", torch.full((40, 3), 0.3), "not powers of two"),
        (QWEN_FP8, NAME, torch.ones(SHAPE).to(torch.float8_e5m2), "stored as F8_E5M2"),
        (QWEN_FP8, NAME, torch.ones(SHAPE), "does not use: 'w1.weight_scale_inv'"),
    ],
)
def test_bad_tensors_are_refused(holding, refused, style, name, tensor, complaint):
    tensors = style(NAME, torch.randn(SHAPE))[0] | {name: tensor}
    checkpoint = holding({name: each for name, each in tensors.items() if each is not None})
    with checkpoint.weights() as weights, refused(complaint):
        weights.read_matrix(NAME, SHAPE)
        weights.finish()


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quantized with modelopt .NVFP4"),
        (fp8_config(moe_quant_algo="NVFP4"), "NVFP4 in its experts"),
        (fp8_config(fmt="e5m2"), 'fmt is "e5m2"'),
        (fp8_config(activation_scheme="other"), 'activation_scheme is "other"'),
        (fp8_config(expert_dtype="int4"), 'expert_dtype is "int4"'),
        (fp8_config((128, 48)), "a multiple of 32 columns"),
        (fp8_config((128,)), "a multiple of 32 columns"),
        (MXFP4_CONFIG | {"format": "nvfp4-pack-quantized"}, "in the format 'nvfp4-pack-quantized'"),
        (MXFP4_CONFIG | {"config_groups": {"a": {}, "b": {"format": "mxfp8-quantized"}}}, "'mxfp8-quantized'"),
        (MXFP4_CONFIG | {"config_groups": {"a": {"weights": {"group_size": 16}}}}, "group_size is 16"),
    ],
)
def test_other_quantizations_are_refused_by_name(folder, edit, refused, config, complaint):
    edit("config.json", quantization_config=config)
    with refused(complaint):
        LLM(folder)
    edit("config.json", quantization_config=..., text_config={"quantization_config": config})
    with refused(complaint):
        _ = Checkpoint.open(str(folder)).quant_method


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize(("codes", "name"), [(torch.float8_e4m3fn, "F8_E4M3"), (torch.uint8, "U8")])
def test_modelopts_own_file_is_named(folder, edit, refused, codes, name, dtype):
    """Most of the bytes are floats, as where the embeddings are large."""
    edit("hf_quant_config.json", quantization={"quant_algo": "FP8"})
    assert Checkpoint.open(str(folder)).stored_dtype().is_floating_point
    save_file({NAME: torch.ones(SHAPE).to(codes), "w2.weight": torch.ones(SHAPE)}, folder / "model.safetensors")
    with refused(f"stored as {name} by ModelOpt .hf_quant_config.json"):
        LLM(folder, dtype=dtype)
