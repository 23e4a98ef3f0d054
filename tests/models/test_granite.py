"""What Granite has beyond a Llama: its multipliers, and the hybrid's fused MLP, optional RoPE and refused layers."""

import json

import peft
import pytest
import torch

from support.families import tiny_family, write_family
from support.oracle import largest_error, load_oracle
from surefoot.checkpoint.config import Config
from surefoot.models.granite import GRANITE_HYBRID

DENSE, HYBRID = "GraniteForCausalLM", "GraniteMoeHybridForCausalLM"
FLAGS = {"dtype": "float32", "prompt_len": 40, "enforce_eager": True}


def read_hybrid(**fields):
    return GRANITE_HYBRID.read(Config(json.loads((tiny_family(HYBRID) / "config.json").read_text()) | fields))


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        (DENSE, {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        (HYBRID, {"position_embedding_type": "nope"}),
    ],
    ids=["tied, with biases", "no RoPE"],
)
def test_variants_match_transformers(tmp_path, architecture, overrides):
    assert largest_error(write_family(tmp_path, architecture, **overrides), **FLAGS) < 1e-4


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_lora_of_the_fused_mlp_and_the_scaled_tables_matches_peft(tmp_path):
    model = tiny_family(HYBRID)
    torch.manual_seed(0)
    modules = ["input_linear", "output_linear", "q_proj", "o_proj", "embed_tokens", "lm_head"]
    oracle = peft.get_peft_model(load_oracle(model), peft.LoraConfig(init_lora_weights=False, target_modules=modules))
    oracle.base_model.model.model.embed_tokens.lora_embedding_A["default"].data *= 0.1
    oracle.eval().save_pretrained(tmp_path)
    assert largest_error(model, adapter=tmp_path, oracle=oracle, enable_lora=True, **FLAGS) < 1e-4
    assert largest_error(model, oracle=oracle, **FLAGS) > 0.01


def test_released_and_saved_layer_types_read_alike():
    assert read_hybrid(layer_types=["attention"] * 2) == read_hybrid(layer_types=["full_attention"] * 2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layer_types": ["attention", "mamba"]}, "layer_types is .*Mamba layers"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "layer_types is .*Mamba layers"),
        ({"layer_types": None}, "layer_types is missing.*Mamba layers"),
        ({"layers_block_type": ["mamba"] * 2}, "layers_block_type is .*Mamba layers"),
        ({"layer_types": ["attention", "sliding_attention"]}, "layer_types is .*only attention and full_attention l"),
        ({"num_local_experts": 4}, "num_local_experts is 4.*experts"),
        ({"num_local_experts": None}, "num_local_experts is missing.*experts"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type is"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(refused, fields, message):
    with refused(message):
        read_hybrid(**fields)
