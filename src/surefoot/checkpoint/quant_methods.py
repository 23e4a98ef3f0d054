"""What a quantization_config says of a checkpoint's FP8 and MXFP4 matrices. Their own dtypes say which they are."""

from dataclasses import dataclass

from surefoot.checkpoint.config import Config
from surefoot.errors import CheckpointError
from surefoot.quantization.block_scaled import FP8_GROUPS, MXFP4, ScaledFormat

_SECTION = "quantization_config"
_MXFP4_FORMAT = "mxfp4-pack-quantized"
_MXFP4_WEIGHTS = {"group_size": MXFP4.group, "num_bits": 4, "type": "float", "strategy": "group", "symmetric": True}
_REMEDY = (
    "Use a checkpoint in FP8 with scales for tiles, in MXFP4, or in bfloat16, float16 or float32, "
    "which the option quantization can shrink at load."
)


@dataclass(frozen=True)
class QuantConfig:
    tile: tuple[int, int] | None  # The outputs and inputs of FP8 that share a scale. None if nothing is FP8.
    mxfp4_experts: bool  # Only for dummy weights, which have no dtypes to go by.

    @property
    def fp8(self) -> ScaledFormat | None:
        return ScaledFormat(8, self.tile[1]) if self.tile else None


def read_quant_config(model: str, config: Config) -> QuantConfig | None:
    text = config.text_model()
    holder = config if _SECTION in config else text
    if _SECTION not in holder:
        return None
    section = holder.section(_SECTION)
    method = section.text("quant_method", "an unnamed method")
    if method == "compressed-tensors":
        if others := _compressed_formats(section) - {_MXFP4_FORMAT}:
            raise _unsupported(model, f"{method} in the format {min(others)!r}")
        return QuantConfig(None, mxfp4_experts=True)
    if method not in ("fp8", "deepseek_v4_fp8"):
        raise _unsupported(model, method)
    if "weight_block_size" not in section:
        raise _unsupported(model, "fp8 without a weight_block_size")
    if algorithm := section.text("moe_quant_algo", ""):
        raise _unsupported(model, f"{algorithm} in its experts")
    section.require("fmt", "e4m3")
    section.require("activation_scheme", "dynamic")
    tile = section.integers("weight_block_size", minimum=1)
    if len(tile) != 2 or tile[1] not in FP8_GROUPS:
        raise section.error("weight_block_size", "but a tile must have 32, 64 or 128 columns. Use another model.")
    usual = "fp4" if text.text("model_type", "") == "deepseek_v4" else "fp8"
    experts = text if "expert_dtype" in text else section
    experts.require("expert_dtype", "fp4", "fp8")
    return QuantConfig((tile[0], tile[1]), experts.text("expert_dtype", usual) == "fp4")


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
