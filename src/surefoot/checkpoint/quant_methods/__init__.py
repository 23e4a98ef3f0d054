"""How checkpoints store quantized matrices: what a quantization_config says, and a reader for each method."""

from collections.abc import Callable

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import ModelFiles
from surefoot.checkpoint.quant_methods.block_scaled import Mxfp4Method, read_fp8
from surefoot.checkpoint.quant_methods.compressed_tensors import read_compressed_tensors
from surefoot.checkpoint.quant_methods.gptq import read_auto_round, read_awq, read_gptq
from surefoot.checkpoint.quant_methods.method import QuantMethod, unsupported

__all__ = ["QuantMethod", "read_quant_method", "read_separate_method"]

_SECTIONS = ("quantization_config", "compression_config")  # The second is compressed-tensors' older name for it.
# Each takes the model's name, the section, and the config of the text model.
_READERS: dict[str, Callable[[str, Config, Config], QuantMethod]] = {
    **dict.fromkeys(("fp8", "deepseek_v4_fp8"), read_fp8),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), lambda *_: Mxfp4Method()),
    **dict.fromkeys(("auto-round", "intel/auto-round"), read_auto_round),
    "compressed-tensors": read_compressed_tensors,
    "awq": read_awq,
    "gptq": read_gptq,
}
# Where AutoGPTQ and AutoAWQ wrote their settings before transformers had a place for them.
_SEPARATE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def read_quant_method(model: str, config: Config) -> QuantMethod | None:
    text = config.text_model()
    sections = [holder.section(name) for name in _SECTIONS for holder in (config, text) if name in holder]
    return _read(model, sections[0], text, "an unnamed method") if sections else None


def read_separate_method(files: ModelFiles, config: Config) -> QuantMethod:
    """For weights that are packed as AWQ's or GPTQ's, when config.json says nothing of it."""
    for file, usual in _SEPARATE_FILES.items():
        if path := files.find(file):
            section = Config.read(path)
            return _read(files.name, section, config.text_model(), "awq" if "w_bit" in section else usual)
    raise files.missing(
        f"quantization_config in config.json, and no {' or '.join(_SEPARATE_FILES)}",
        "Its weights are packed as AWQ's or GPTQ's, and only those say which. Download the model again.",
    )


def _read(model: str, section: Config, text: Config, usual: str) -> QuantMethod:
    method = section.text("quant_method", usual).lower()
    if method not in _READERS:
        raise unsupported(model, f"{method} ({algorithm})" if (algorithm := section.raw("quant_algo")) else method)
    return _READERS[method](model, section, text)
