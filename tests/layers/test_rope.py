import copy

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from surefoot.checkpoint.config import Config
from surefoot.layers.rope import RopeConfig, rope_table
from surefoot.models.llama import read_llama_like

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
SCALINGS = {
    "default": None,
    "linear": {"type": "linear", "factor": 1.5},
    "dynamic": {"type": "dynamic", "factor": 2.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "yarn": YARN,
    "yarn-betas": {**YARN, "beta_fast": 16, "beta_slow": 2, "truncate": False},
    "yarn-attention-factor": {**YARN, "attention_factor": 0.9},
    "yarn-mscale": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707},
    "yarn-short": {**YARN, "factor": 3.0, "original_max_position_embeddings": 64},
}


@pytest.mark.parametrize("head_dim", [10, 64])
@pytest.mark.parametrize("name", SCALINGS)
def test_table_agrees_with_transformers(name, head_dim):
    fields = {"head_dim": head_dim, "max_position_embeddings": 16384, "rope_theta": 5e5, "rope_scaling": SCALINGS[name]}
    config = read_llama_like(Config(fields))
    table = rope_table(config.rope, head_dim, config.max_positions)
    oracle = LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(fields)))
    cos, sin = oracle(table, torch.arange(config.max_positions)[None])
    expected = torch.cat([cos[0, :, : head_dim // 2], sin[0, :, : head_dim // 2]], dim=1)
    torch.testing.assert_close(table, expected, rtol=0, atol=3e-7)


def test_llama3_with_equal_factors_has_no_ramp():
    scaling = {**SCALINGS["llama3"], "high_freq_factor": 1.0}
    rope = read_llama_like(Config({"rope_theta": 5e5, "rope_scaling": scaling})).rope
    table, plain = rope_table(rope, 64, 33), rope_table(RopeConfig(5e5), 64, 33)
    assert ((table[32] == plain[32]) | (table[32] == plain[1])).all()
    assert not torch.equal(table, plain)


@pytest.mark.parametrize("head_dim", [6, 64])
def test_a_row_depends_on_neither_length_nor_threads(head_dim):
    rope = read_llama_like(Config({"rope_scaling": YARN})).rope
    longest = rope_table(rope, head_dim, 9001)
    threads_before = torch.get_num_threads()
    try:
        for threads, positions in [(1, 1), (2, 7), (5, 4097), (1, 9000)]:
            torch.set_num_threads(threads)
            assert torch.equal(rope_table(rope, head_dim, positions), longest[:positions])
    finally:
        torch.set_num_threads(threads_before)
