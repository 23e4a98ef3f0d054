"""Every family against transformers, through the variants and file layouts that real checkpoints have."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.engines import params, reference
from support.families import tiny_family, write_family
from support.oracle import largest_error
from surefoot import LLM, ConfigError
from surefoot.checkpoint.config import Config
from surefoot.models.registry import ARCHITECTURES, load_family

QWEN3, QWEN3_MOE, DEEPSEEK, GLM = (f"{name}ForCausalLM" for name in ("Qwen3", "Qwen3Moe", "DeepseekV2", "Glm4MoeLite"))
QWEN35, QWEN35_MOE = "Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"
V3, GLM4, NEXT = (f"{name}ForCausalLM" for name in ("DeepseekV3", "Glm4Moe", "Qwen3Next"))
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
K2_YARN = {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
GROUPS = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
VARIANTS = {
    "a window in the last layer": ("Qwen2ForCausalLM", WINDOW | {"max_window_layers": 1}),
    "a window in the first layer": (QWEN3, WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "a window in every layer": (QWEN3_MOE, WINDOW | {"max_window_layers": 1}),
    "tied, with biases": (QWEN3, {"tie_word_embeddings": True, "attention_bias": True}),
    "yarn": (QWEN3, {"rope_parameters": YARN}),
    "stacked, not renormalised": (QWEN3_MOE, {"stacked": True, "norm_topk_prob": False, "mlp_only_layers": []}),
    "every other layer": (QWEN3_MOE, {"decoder_sparse_step": 2, "num_hidden_layers": 4, "mlp_only_layers": [3]}),
    "MLA with yarn": (DEEPSEEK, {"rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.707}}),
    "low rank, in groups": (DEEPSEEK, GROUPS | {"q_lora_rank": 24, "topk_method": "group_limited_greedy"}),
    "no dense layer, biases": (DEEPSEEK, {"first_k_dense_replace": 0, "attention_bias": True, "mlp_bias": True}),
    "groups of the best two": (GLM, GROUPS | {"stacked": True}),
    "halves, full rank": (GLM, {"rope_interleave": False, "q_lora_rank": None, "norm_topk_prob": False}),
    "tied, one key head": (QWEN35, {"tie_word_embeddings": True, "linear_num_key_heads": 1}),
    "partial yarn": (QWEN35, {"rope_parameters": YARN | {"mrope_section": [2, 1, 1]}, "linear_conv_kernel_dim": 2}),
    "Kimi-K2": (V3, {"n_group": 1, "topk_group": 1, "rope_parameters": YARN | K2_YARN, "routed_scaling_factor": 2.827}),
    "Air": (GLM4, {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "n_shared_experts": 2, "stacked": True}),
    "a dense layer, not renormalised": (NEXT, {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "stacked as released": (QWEN35_MOE, {"stacked": True}),
}


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config.get("text_config", config))
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_float32_matches_transformers(architecture):
    assert largest_error(tiny_family(architecture), dtype="float32") < 1e-4


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_transformers(tmp_path, variant):
    architecture, overrides = VARIANTS[variant]
    names = load_file(write_family(tmp_path, architecture, **overrides) / "model.safetensors")
    assert any(name.endswith("experts.gate_up_proj") for name in names) == ("stacked" in overrides)
    assert largest_error(tmp_path, prompt_len=150) < 1e-4


@pytest.mark.parametrize(("architecture", "windows"), [(QWEN3, [None, 4096]), (QWEN3_MOE, [4096, 4096])])
def test_qwens_window_and_its_layers_by_default(architecture, windows):
    fields = json.loads((tiny_family(architecture) / "config.json").read_text())
    fields |= {"use_sliding_window": True, "max_window_layers": 1, "layer_types": None, "max_position_embeddings": 8192}
    del fields["sliding_window"]
    config = load_family(architecture).read(Config(fields))
    assert [config.attention_in(layer).sliding_window for layer in range(2)] == windows


def test_torch_mla_matches_transformers():
    assert largest_error(tiny_family(GLM), prompt_len=40, dtype="float32", attention_backend="torch") < 1e-4


@pytest.mark.parametrize(
    ("architecture", "extra", "derived"),
    [(GLM, "model.layers.2.eh_proj.weight", "mlp_layer_types"), (QWEN35, "mtp.fc.weight", "layer_types")],
)
def test_released_files_have_prediction_layers_and_no_list_of_layers(tmp_path, architecture, extra, derived):
    file = write_family(tmp_path, architecture, dtype=torch.bfloat16) / "model.safetensors"
    save_file(load_file(file) | {extra: torch.ones(3)}, file)
    edit_config(tmp_path, lambda config: config.update({derived: None, "full_attention_interval": 2}))
    prompts = [("A prompt", params())]
    assert reference(tmp_path, prompts) == reference(tiny_family(architecture), prompts)


@pytest.mark.parametrize(
    ("architecture", "field", "value"),
    [
        (QWEN3, "dual_chunk_attention_config", {"chunk_size": 64}),
        (QWEN3, "layer_types", ["sliding_attention", "full_attention"]),
        (QWEN3, "partial_rotary_factor", 0.5),
        (QWEN3_MOE, "num_experts_per_tok", 9),
        (QWEN3_MOE, "layer_types", ["sliding_attention", "full_attention"]),
        (DEEPSEEK, "scoring_func", "sigmoid"),
        (DEEPSEEK, "topk_method", "noaux_tc"),
        (DEEPSEEK, "norm_topk_prob", True),
        (DEEPSEEK, "moe_layer_freq", 2),
        (V3, "moe_layer_freq", 2),
        (V3, "topk_method", "greedy"),
        (GLM4, "scoring_func", "softmax"),
        (NEXT, "attn_output_gate", False),
        (GLM, "n_group", 3),
        (GLM, "topk_group", 2),
        (GLM, "mlp_layer_types", ["dense"]),
        (QWEN35, "attn_output_gate", False),
        (QWEN35, "hidden_act", "gelu"),
        (QWEN35, "layer_types", ["linear_attention"] * 3),
        (QWEN35, "linear_num_key_heads", 3),
        (QWEN35_MOE, "mlp_only_layers", [1]),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, architecture, field, value):
    (tmp_path / "config.json").write_text((tiny_family(architecture) / "config.json").read_text())
    edit_config(tmp_path, lambda config: config.update({field: value}))
    with pytest.raises(ConfigError, match=f"{field} is "):
        LLM(tmp_path)
