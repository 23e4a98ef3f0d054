"""The bits of answers, against stored ones, on every instruction set. Other equalities compare two runs of one code.

They may change only on purpose, in one commit with the version. To write them anew:

    PYTHONPATH=tests python tests/pins/test_bits.py > tests/pins/bits.json
"""

import functools
import hashlib
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from numpy._core._multiarray_umath import __cpu_dispatch__
from pins.pinned_requests import answers, dummy_digest, host_digests
from safetensors.torch import load_file, save_file

from support import scaled_weights as scaled
from support.adapters import write_adapter
from support.families import write_family
from support.families.vision import KINDS, write_vision
from support.gguf_models import write_mixed
from support.integer_weights import AWQ_CONFIG, awq_style, gptq_config, gptq_style

pytestmark = pytest.mark.cpu_backend

LLAMA, MOE, VOXTRAL = "LlamaForCausalLM", "Qwen3MoeForCausalLM", "VoxtralForConditionalGeneration"
FAMILIES = (
    *(LLAMA, "Qwen2ForCausalLM", "Qwen3ForCausalLM", MOE, "DeepseekV2ForCausalLM", "Glm4MoeLiteForCausalLM"),
    *("Qwen3_5ForCausalLM", "Qwen3_5MoeForConditionalGeneration", VOXTRAL),
    *("KimiLinearForCausalLM", "KimiK3ForConditionalGeneration", "InklingForConditionalGeneration"),
    "DeepseekV4ForCausalLM",
    *("MinistralForCausalLM", "MixtralForCausalLM", "Ministral3ForCausalLM", "Phi3ForCausalLM", "SmolLM3ForCausalLM"),
    "Qwen3VLMoeForConditionalGeneration",
    *("DeepseekV3ForCausalLM", "Glm4MoeForCausalLM", "Qwen3NextForCausalLM"),
    "GptOssForCausalLM",
    *("Gemma3ForCausalLM", "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
)
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 32.0, "original_max_position_embeddings": 16}
MIXED = {scaled.ROUTED_EXPERTS: scaled.DEEPSEEK_MXFP4, scaled.PROJECTIONS: scaled.DEEPSEEK_FP8}
CASES = {
    **{architecture: {"architecture": architecture} for architecture in FAMILIES},
    **{dtype: {"architecture": LLAMA, "dtype": dtype} for dtype in ("float16", "float32")},
    **{kind: {"architecture": MOE, "quantization": kind} for kind in ("int8", "int4")},
    "tied int4": {"architecture": LLAMA, "config": {"tie_word_embeddings": True}, "quantization": "int4"},
    "FP8": {"architecture": MOE, "styles": {scaled.PROJECTIONS: scaled.QWEN_FP8}},
    "FP8 and MXFP4": {"architecture": "Glm4MoeLiteForCausalLM", "styles": MIXED},
    "FP8 KV cache": {"architecture": "GptOssForCausalLM", "kv_cache_dtype": "fp8"},
    "FP8 KV cache in MLA": {"architecture": "DeepseekV2ForCausalLM", "kv_cache_dtype": "fp8"},
    "LoRA": {"architecture": LLAMA, "lora": True},
    "GGUF": {"architecture": None, "quantization": "none"},  # A Llama with a matrix in each type.
    "AWQ": {"architecture": LLAMA, "styles": {scaled.PROJECTIONS: awq_style()}, "method": AWQ_CONFIG},
    "GPTQ": {"architecture": LLAMA, "styles": {"_proj": gptq_style(8, 32, False)}, "method": gptq_config(8, 32, False)},
    "YaRN": {"architecture": LLAMA, "config": {"head_dim": 64, "rope_parameters": YARN | {"truncate": False}}},
    "long": {
        "architecture": LLAMA,
        "config": {"max_position_embeddings": 2048, "rope_parameters": LLAMA3},
        "prompt_tokens": 1100,
    },
    **{f"images in {architecture}": {"architecture": architecture, "images": True} for architecture in KINDS},
}
# Those for which the host computes a table or a scale.
HOST_CASES = ("YaRN", "Phi3ForCausalLM", "Ministral3ForCausalLM", "Qwen3_5ForCausalLM", VOXTRAL)
HOST_CASES += ("images in Idefics3ForConditionalGeneration", "images in Qwen3VLForConditionalGeneration")
HOST = "RoPE tables and audio features"
# The libraries then take the code that they have for the oldest processors.
OLD_PROCESSOR = {
    "ATEN_CPU_CAPABILITY": "default",
    "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-AVX512F",
    "OPENBLAS_CORETYPE": "Nehalem",
}

# These differ from the next set only in the integer dot product.
INTEGER_ISAS = ("avx512_vnni", "avx_vnni", "neon_dot")
# The pins are written with the defaults.
QUICK = {"enforce_eager": True, "speculative_config": {"method": "none"}, "threads": 1}

_folder = tempfile.TemporaryDirectory()


def drawn(name, count):
    """Odd multiples of 1/256 between -1 and 1. torch's own generators depend on the processor."""
    values = torch.frombuffer(bytearray(hashlib.shake_128(name.encode()).digest(count)), dtype=torch.uint8)
    return (2 * values.float() - 255) / 256


def redraw(file):
    """Keeps only the names, shapes and dtypes of its tensors."""
    tensors = load_file(file)
    for name, old in tensors.items():
        noise = drawn(name, old.numel()).view(old.shape)
        if not old.is_floating_point():  # Each token's experts.
            new = (torch.arange(len(old))[:, None] * 3 + torch.arange(old.shape[1])) % 8
        elif name.endswith(("A_log", "dt_bias")):
            new = noise / 2 - 1.5
        elif old.dim() > 1:
            new = noise * 2.0 ** round(1 - math.log2(old.shape[-1]) / 2)
        else:
            new = noise / 8 + name.endswith("norm.weight")
        tensors[name] = new.to(old.dtype)
    save_file(tensors, file, {"format": "pt"})


def write_case(folder, architecture, config=None, styles=None, method=None, lora=False, **keywords):
    if architecture is None:
        return {"model": str(write_mixed(folder)[0]), "audio": False, **keywords}
    if keywords.get("images"):
        model = write_vision(architecture, folder / "model", torch.bfloat16)
    else:
        model = write_family(folder / "model", architecture, dtype=torch.bfloat16, **config or {})
    redraw(model / "model.safetensors")
    if styles:
        model, _ = scaled.write_scaled(model, folder, styles, method or scaled.fp8_config())
    if lora:
        keywords["adapter"] = str(write_adapter(folder / "adapter", model))
        redraw(folder / "adapter" / "adapter_model.safetensors")
    return {"model": str(model), "audio": architecture == VOXTRAL, **keywords}


@functools.cache
def run_of(case):
    """The keywords for `answers`."""
    return write_case(Path(_folder.name, case), **CASES[case])


def pinned(case):
    return json.loads(Path(__file__).with_name("bits.json").read_text())[case]


@pytest.mark.parametrize("case", CASES)
def test_ids_and_logprobs(case, monkeypatch):
    from surefoot.backends.cpu.backend import supported_isas

    for isa in supported_isas():
        if isa in INTEGER_ISAS and CASES[case].keys().isdisjoint({"quantization", "method"}):
            continue
        monkeypatch.setenv("SUREFOOT_ISA", isa)
        assert answers(**run_of(case), **QUICK) == pinned(case), isa


def test_the_host_computes_the_same_with_any_code_of_torch_numpy_and_libm():
    assert host_digests() == pinned(HOST)
    runs = json.dumps([run_of(case) | QUICK for case in HOST_CASES])
    command, tests = [sys.executable, "-m", "pins.pinned_requests", runs], Path(__file__).parents[1]
    found = json.loads(subprocess.check_output(command, cwd=tests, env=os.environ | OLD_PROCESSOR))
    assert found == ["DEFAULT", list(map(pinned, HOST_CASES)), pinned(HOST), dummy_digest()]


if __name__ == "__main__":
    print(json.dumps({case: answers(**run_of(case)) for case in CASES} | {HOST: host_digests()}, indent=1))
