"""gpt-oss, as transformers saves it, and with its experts in MXFP4 as they are released."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.families.building import BASE, Tiny, noisy_model, save

GPT_OSS = "GptOssForCausalLM"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
# As in the releases, the widths are whole groups of MXFP4 and no multiples of 128. The limit is one that is reached.
FIELDS = BASE | {"head_dim": 16, "intermediate_size": 96, "num_local_experts": 6, "num_experts_per_tok": 2}
FIELDS |= {"sliding_window": 9, "swiglu_limit": 1.5, "swiglu_alpha": 1.4, "rope_parameters": YARN | {"truncate": False}}


def _write(folder, dtype, **overrides):
    model = noisy_model(GPT_OSS, FIELDS | overrides)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith(("sinks", "router.bias")):  # transformers draws these, and they must be large to matter.
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * (2 if "sinks" in name else 0.3))
    save(model, folder, dtype)


def write_mxfp4(model, folder):
    """A copy with random codes for experts, and a twin with the floats that transformers makes of them."""
    generator, floats = torch.Generator().manual_seed(0), load_file(model / "model.safetensors")
    packed = dict(floats)
    for name in [name for name in floats if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(121, 125, groups, generator=generator, dtype=torch.uint8)
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=floats[name].dtype).contiguous()
    copies = [shutil.copytree(model, folder / name) for name in ("mxfp4", "twin")]
    for copy, tensors in zip(copies, (packed, floats), strict=True):
        save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (copies[0] / "config.json").write_text(json.dumps(config))
    return copies


TINY = {GPT_OSS: Tiny(_write)}
