"""The fused projections, whose rows are reordered wherever they are read."""

import pytest
import torch
from peft import PeftModel

from support.adapters import write_adapter
from support.engines import crowd, engine_for, play, reference
from support.families import tiny_family
from support.oracle import largest_error, load_oracle
from support.scaled_weights import PROJECTIONS, fp8_config, fp8_style, write_scaled

TILE = (24, 32)  # Its rows straddle the heads, and the ranks' shares.


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """In FP8, the expansion of that, and an adapter."""
    folder, model = tmp_path_factory.mktemp("next"), tiny_family("Qwen3NextForCausalLM")
    scaled, expanded = write_scaled(model, folder, {PROJECTIONS: fp8_style(tile=TILE)}, fp8_config(TILE))
    return scaled, expanded, write_adapter(folder / "adapter", model, modules=("in_proj_qkvz", "in_proj_ba"))


def test_fp8_with_a_lora_matches_peft(files):
    scaled, expanded, adapter = files
    oracle = PeftModel.from_pretrained(load_oracle(expanded), adapter)
    flags = {"adapter": adapter, "prompt_len": 40, "dtype": "float32", "enable_lora": True}
    assert largest_error(scaled, oracle=oracle, **flags) < 1e-4
    with torch.no_grad():
        token_ids = torch.tensor([[5, 6, 7]])
        assert (oracle(token_ids).logits - load_oracle(expanded)(token_ids).logits).abs().max() > 0.1


@pytest.mark.cpu_backend
def test_three_ranks_share_two_key_heads(files):
    scaled, _, adapter = files
    prompts = [(*prompt, adapter) for prompt in crowd(2)]
    with engine_for(scaled, "NONE", tensor_parallel_size=3, enable_lora=True) as engine:
        assert play(engine, prompts) == reference(scaled, prompts, enable_lora=True)
        assert len(engine.graph_report()["ranks"]) == 3
