"""Tiny noisy Llamas against transformers, through the variants that real configs have."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.oracle import largest_error
from support.tiny import write_tiny_llama
from surefoot import LLM, ConfigError

SCALED = {"factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "one kv head": {"num_key_value_heads": 1},
    "no grouping": {"num_key_value_heads": 4},
    "awkward sizes": {"head_dim": 24, "intermediate_size": 301, "vocab_size": 333},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama3 rope": {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}},
    "yarn rope": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **SCALED}},
    "sharded": {"shard_bytes": 60_000},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_matches_transformers(tmp_path, variant):
    assert largest_error(write_tiny_llama(tmp_path, **VARIANTS[variant])) < 1e-4


def test_torch_attention_matches_transformers(tmp_path):
    assert largest_error(write_tiny_llama(tmp_path), attention_backend="torch") < 1e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.15), (torch.float16, 0.02)])
def test_narrow_checkpoints_run_as_stored_or_in_float32(tmp_path, dtype, tolerance):
    model = write_tiny_llama(tmp_path, dtype=dtype)
    assert 1e-4 < largest_error(model) < tolerance
    assert largest_error(model, dtype="float32") < 1e-4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"), "has no tensor model.layers.1.mlp.up_proj"),
        (lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.bias": torch.ones(128)}), "does not use"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(63)}), r"has shape \[63\]"),
    ],
)
def test_tensors_that_do_not_fit_the_config(tmp_path, damage, message):
    tensors = load_file(write_tiny_llama(tmp_path) / "model.safetensors")
    damage(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=message):
        LLM(tmp_path)
