"""Kimi-Linear against transformers, and Kimi-K3 against a plain reference, in the forms that their files take."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.engines import (
    FIXED_DRAFTS,
    REFERENCE,
    crowd,
    engine_for,
    make_requests,
    params,
    play,
    random_ids,
    reference,
    stream_updates,
)
from support.families import tiny_family, write_family
from support.families.building import save
from support.families.kimi import FIELDS, K3, LINEAR
from support.oracle import largest_error, load_oracle
from support.plain_kimi import PlainKimi
from support.scaled_weights import MXFP4_CONFIG, ROUTED_EXPERTS, compressed_mxfp4, write_scaled
from surefoot import LLM, ConfigError
from surefoot.config.options import EngineOptions
from surefoot.engine.core import EngineCore

QUICK = {"dtype": "float32", "prompt_len": 70, "cudagraph_capture_sizes": [64]}
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "cudagraph_capture_sizes": [28]}
DELTA = FIELDS[LINEAR]["linear_attn_config"]
GROUPS = {"num_experts": 8, "num_expert_group": 4, "topk_group": 2, "num_experts_per_token": 3}
OTHERWISE = {"moe_renormalize": False, "first_k_dense_replace": 0}
VARIANTS = {
    "groups, low rank": (LINEAR, GROUPS | OTHERWISE | {"q_lora_rank": 24, "num_shared_experts": 2}),
    "a kernel of two, second": (
        LINEAR,
        {"linear_attn_config": DELTA | {"short_conv_kernel_size": 2, "kda_layers": [2], "full_attn_layers": [1]}},
    ),
    "blocks of one": (
        K3,
        OTHERWISE | {"attn_res_block_size": 1, "latent_moe_use_norm": False, "num_shared_experts": 0},
    ),
    "tied, plain residual, wide experts": (
        K3,
        {"tie_word_embeddings": True, "attn_res_block_size": None, "routed_expert_hidden_size": None},
    ),
}


def edited_copy(model, folder, edit):
    file = shutil.copytree(model, folder) / "model.safetensors"
    save_file(edit(load_file(file)), file, {"format": "pt"})
    return folder


def test_the_plain_reference_agrees_with_transformers_where_both_apply():
    model, ids = tiny_family(LINEAR), torch.tensor([random_ids(40)])
    with torch.no_grad():
        torch.testing.assert_close(
            PlainKimi(model)(ids).logits.float(), load_oracle(model)(ids).logits, rtol=0, atol=1e-4
        )


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_their_oracles(tmp_path, variant):
    architecture, overrides = VARIANTS[variant]
    assert largest_error(write_family(tmp_path, architecture, **overrides), **QUICK) < 1e-4


@pytest.mark.parametrize(
    ("stacked", "telltale"), [(False, "0.block_sparse_moe.up_proj.weight"), (True, "0.self_attn.conv1d.weight")]
)
def test_a_model_that_transformers_saved_gives_the_same_bits(tmp_path, stacked, telltale):
    model = tiny_family(LINEAR)
    oracle = load_oracle(model)
    del oracle.config.linear_attn_config, oracle.config.first_k_dense_replace  # As in one that it trained from scratch.
    oracle._weight_conversions = None
    save(oracle, tmp_path, torch.bfloat16, stacked)
    assert f"model.layers.{telltale}" in load_file(tmp_path / "model.safetensors")
    assert "linear_attn_config" not in json.loads((tmp_path / "config.json").read_text())
    assert reference(tmp_path, crowd(2)) == reference(model, crowd(2))


def test_the_text_model_of_k3_alone_with_no_padding_gives_the_same_bits(tmp_path):
    def text_only(tensors):
        kept = {name.removeprefix("language_model."): tensors[name] for name in tensors if "language_model." in name}
        return kept | {name: kept[name][: DELTA["num_heads"]] for name in kept if name.endswith("A_log")}

    model = edited_copy(tiny_family(K3), tmp_path / "text", text_only)
    (model / "config.json").write_text(json.dumps(FIELDS[K3]))
    assert reference(model, crowd(2)) == reference(tiny_family(K3), crowd(2))


def test_k3_with_its_experts_in_mxfp4_as_released(tmp_path):
    scaled, expanded = write_scaled(tiny_family(K3), tmp_path, {ROUTED_EXPERTS: compressed_mxfp4}, MXFP4_CONFIG)
    assert "language_model.model.layers.1.block_sparse_moe.experts.3.w2.weight_packed" in load_file(
        scaled / "model.safetensors"
    )
    assert largest_error(scaled, oracle=PlainKimi(expanded), **QUICK) < 1e-4


def test_an_adapter_matches_peft(tmp_path):
    model = tiny_family(LINEAR)
    torch.manual_seed(0)
    config = peft.LoraConfig(init_lora_weights=False, target_modules=r".*(self_attn|shared_experts)\..*(proj|mqa)")
    oracle = peft.get_peft_model(load_oracle(model), config).eval()
    oracle.save_pretrained(tmp_path)
    assert any("forget_gate.f_b_proj" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert largest_error(model, adapter=tmp_path, oracle=oracle, enable_lora=True, **QUICK) < 1e-4


def test_an_adapter_of_k3_equals_the_merged_weights(tmp_path):
    """By the released names. The projections that score the residuals are never called, so theirs do nothing."""
    write_adapter(tmp_path, tiny_family(K3), modules=("_proj", "_mqa", "gate", "w1", "w2", "w3", "lm_head"))
    oracle, factors = PlainKimi(tiny_family(K3)), load_file(tmp_path / "adapter_model.safetensors")
    for name, down in factors.items():
        if "lora_A" in name and "_res_proj" not in name:
            merged = name.removeprefix("base_model.model.language_model.").replace("lora_A.", "")
            oracle.tensors[merged] += 2 * factors[name.replace("lora_A", "lora_B")] @ down
    assert largest_error(tiny_family(K3), adapter=tmp_path, oracle=oracle, enable_lora=True, **QUICK) < 1e-4


@pytest.mark.parametrize(("architecture", "quantization"), [(LINEAR, "int8"), (K3, "int4")])
def test_rejected_drafts_and_prefix_hits_change_no_bit(tmp_path, architecture, quantization):
    def damage(tensors):
        return tensors | {name: tensors[name] * 0.5 for name in tensors if "shared_experts.down_proj" in name}

    model, prompts = tiny_family(architecture), crowd(4)
    drafter = {"model": edited_copy(model, tmp_path / "drafter", damage), "num_speculative_tokens": 3, **FIXED_DRAFTS}
    with engine_for(model, speculative_config=drafter, quantization=quantization, **SMALL) as engine:
        for _ in range(2):
            assert play(engine, prompts) == reference(model, prompts, quantization=quantization)
        stats = engine.stats()
    assert 20 < stats.acceptance.accepted_tokens < stats.acceptance.draft_tokens - 20
    assert stats.counters.prefix_cache_hits == 16 + 32


def test_an_aux_hidden_state_of_k3_is_the_running_sum_of_its_residual_block():
    engine = EngineCore(EngineOptions(model=tiny_family(K3), dtype="float32", **REFERENCE), (1, 2))
    (request,) = make_requests(engine, [(random_ids(9), params(max_tokens=3))])
    list(stream_updates(engine, [request]))
    engine.close()
    sums = PlainKimi(tiny_family(K3))(torch.tensor([request.token_ids[:-1]])).sums
    assert np.concatenate(request.aux_hidden_states) == pytest.approx(torch.cat(sums[1:], 1).numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("field", "overrides"),
    [
        ("mla_use_nope", {"mla_use_nope": False}),
        ("hidden_act", {"hidden_act": "gelu"}),
        ("activation_situ_linear_beta", {"activation_situ_linear_beta": None}),
        ("dsa_config", {"dsa_config": {"index_topk": 2048}}),
        ("num_key_value_heads", {"num_key_value_heads": 2}),
        ("moe_router_activation_func", {"moe_router_activation_func": "softmax"}),
        ("topk_method", {"topk_method": "greedy"}),
        ("moe_layer_freq", {"moe_layer_freq": 2}),
        ("use_grouped_topk", GROUPS | {"use_grouped_topk": False}),
        ("num_expert_group", {"num_expert_group": 3}),
        ("num_experts_per_token", {"num_experts_per_token": 5}),
        ("kda_layers", {"linear_attn_config": DELTA}),
        ("kda_layers", {"linear_attn_config": DELTA | {"kda_layers": [1, 2, 3]}}),
        ("full_attn_layers", {"linear_attn_config": DELTA | {"kda_layers": [1, 2, 3], "full_attn_layers": []}}),
        ("gate_lower_bound", {"linear_attn_config": DELTA | {"kda_layers": [1, 3], "gate_lower_bound": 5}}),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, field, overrides):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [K3], "text_config": FIELDS[K3] | overrides}))
    with pytest.raises(ConfigError, match=f"{field} is "):
        LLM(tmp_path)
