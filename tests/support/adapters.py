"""Random LoRA adapters in PEFT's format, for any tiny checkpoint."""

import json

import torch
from safetensors.torch import load_file, save_file


def write_adapter(folder, model, seed=0, rank=4, modules=("_proj", "_mqa", "_qkv", "_z", "_a", "_b"), **config):
    """Adapts each matrix whose module's name ends with one of `modules`. The scale is 2."""
    generator, tensors, targets = torch.Generator().manual_seed(seed), {}, set()
    for name, weight in load_file(model / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if weight.dim() == 2 and module.endswith(modules):
            targets.add(module.rpartition(".")[2])
            embeds = module.endswith("embed_tokens")
            outputs, inputs = weight.T.shape if embeds else weight.shape
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                stored = f"lora_embedding_{factor}" if embeds else f"lora_{factor}.weight"
                noise = torch.randn(shape, generator=generator) * 0.4 / shape[1] ** 0.5
                tensors[f"base_model.model.{module}.{stored}"] = noise
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    fields = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(fields | config))
    return folder
