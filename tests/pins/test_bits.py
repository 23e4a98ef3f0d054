"""The bits of answers, against stored ones. Every other equality compares two runs of the same code.

They may change only on purpose, in one commit with the version. To write them anew:

    PYTHONPATH=tests python tests/pins/test_bits.py portable > tests/pins/bits.json
"""

import hashlib
import json
import math
import os
import struct
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import scaled_weights as scaled
from support.adapters import write_adapter
from support.families import write_family
from surefoot import LLM, LoRARequest, SamplingParams

pytestmark = pytest.mark.cpu_backend

LLAMA, MOE = "LlamaForCausalLM", "Qwen3MoeForCausalLM"
FAMILIES = (
    *(LLAMA, "Qwen2ForCausalLM", "Qwen3ForCausalLM", MOE, "DeepseekV2ForCausalLM", "Glm4MoeLiteForCausalLM"),
    *("Qwen3_5ForCausalLM", "Qwen3_5MoeForConditionalGeneration", "VoxtralForConditionalGeneration"),
    *("KimiLinearForCausalLM", "KimiK3ForConditionalGeneration", "InklingForConditionalGeneration"),
    "DeepseekV4ForCausalLM",
    *("MinistralForCausalLM", "MixtralForCausalLM", "Ministral3ForCausalLM", "Phi3ForCausalLM", "SmolLM3ForCausalLM"),
    "Qwen3VLMoeForConditionalGeneration",
    *("DeepseekV3ForCausalLM", "Glm4MoeForCausalLM", "Qwen3NextForCausalLM"),
    "GptOssForCausalLM",
    *("Gemma3ForCausalLM", "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
)
LLAMA3 = {"rope_type": "llama3", "rope_theta": 65536.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXED = {scaled.ROUTED_EXPERTS: scaled.DEEPSEEK_MXFP4, scaled.PROJECTIONS: scaled.DEEPSEEK_FP8}
CASES = {
    **{architecture: {"architecture": architecture} for architecture in FAMILIES},
    **{dtype: {"architecture": LLAMA, "dtype": dtype} for dtype in ("float16", "float32")},
    **{kind: {"architecture": MOE, "quantization": kind} for kind in ("int8", "int4")},
    "tied int4": {"architecture": LLAMA, "config": {"tie_word_embeddings": True}, "quantization": "int4"},
    "FP8": {"architecture": MOE, "styles": {scaled.PROJECTIONS: scaled.QWEN_FP8}},
    "FP8 and MXFP4": {"architecture": "Glm4MoeLiteForCausalLM", "styles": MIXED},
    "LoRA": {"architecture": LLAMA, "lora": True},
    "long": {
        "architecture": LLAMA,
        "config": {"max_position_embeddings": 2048, "rope_parameters": LLAMA3},
        "prompt_tokens": 1100,
    },
}
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.2, "frequency_penalty": 0.3}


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


def answers(folder, architecture, config=None, styles=None, lora=False, prompt_tokens=50, **flags):
    model = write_family(folder / "model", architecture, dtype=torch.bfloat16, **config or {})
    redraw(model / "model.safetensors")
    if styles:
        model, _ = scaled.write_scaled(model, folder, styles, scaled.fp8_config())
    adapter = None
    if lora:
        adapter = LoRARequest("pinned", 1, write_adapter(folder / "adapter", model))
        redraw(folder / "adapter" / "adapter_model.safetensors")
    prompt = [40 + byte for byte in hashlib.shake_128(b"prompt").digest(prompt_tokens)]
    usual = {"max_tokens": 10, "ignore_eos": True, "logprobs": 0}
    settings = [SamplingParams(temperature=0, **usual), SamplingParams(n=2, seed=7, **SAMPLED, **usual)]
    with LLM(model, max_num_seqs=4, max_num_batched_tokens=64, enable_lora=lora, **flags) as llm:
        greedy, seeded = llm.generate([prompt, prompt[:19]], settings, lora_request=adapter)
    return [
        " ".join(
            f"{token}:{struct.pack('>f', scores[token].logprob).hex()}"
            for token, scores in zip(reply.token_ids, reply.logprobs, strict=True)
        )
        for reply in (*greedy.outputs, *seeded.outputs)
    ]


@pytest.mark.parametrize("case", CASES)
def test_ids_and_logprobs(case, tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFOOT_ISA", "portable")
    assert answers(tmp_path, **CASES[case]) == json.loads(Path(__file__).with_name("bits.json").read_text())[case]


if __name__ == "__main__":
    os.environ["SUREFOOT_ISA"] = sys.argv[1]
    with tempfile.TemporaryDirectory() as root:
        print(json.dumps({case: answers(Path(root, case), **CASES[case]) for case in CASES}, indent=1))
