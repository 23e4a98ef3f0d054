"""Builds a tiny model with noise in every tensor, and saves it as transformers does."""

import json
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

from support.tiny import CONFIG, write_tokenizer

BASE = {name: value for name, value in CONFIG.items() if name not in ("architectures", "model_type", "rope_theta")}


def load_with_transformers(folder):
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)


class Tiny(NamedTuple):
    write: Callable  # (folder, dtype, **overrides)
    oracle: Callable = load_with_transformers  # From a folder to a model, whose result for a batch of ids has `logits`.


def noisy_model(architecture, fields):
    model_class = getattr(transformers, architecture)
    model = model_class(model_class.config_class(**json.loads(json.dumps(fields))))
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() > 1:
            tensor.copy_(noise * 1.5 / tensor.shape[-1] ** 0.5)
        elif name.endswith(("A_log", "dt_bias")):  # A slow decay, so that old tokens matter.
            tensor.copy_(noise * 0.5 - 1.5)
        else:
            tensor.add_(0.1 * noise)
    return model


def save(model, folder, dtype, stacked=False):
    """`stacked` keeps the names and the stacked experts of transformers' memory."""
    model.to(dtype).save_pretrained(folder, save_original_format=not stacked)
    write_tokenizer(folder)
