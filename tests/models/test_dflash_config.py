import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from support.tiny import CONFIG, write_tiny_llama
from support.tiny_drafters import KINDS, write_tiny_drafter
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.models.dflash.config import (
    ConvolutionConfig,
    SelectorConfig,
    is_block_drafter,
    read_block_drafter,
    refuse_drafter_side_files,
)
from surefoot.ops.paged_attention import AttentionMask

FULL, SLIDING = "full_attention", "sliding_attention"
LAYERS = {"model_type": "qwen3", "vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
DFLASH2_PARTS = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 6, "selector_top_k": 5}


def dflash(options=None, **fields):
    options = {"mask_token_id": 3} | (options or {})
    return {"architectures": ["DFlashDraftModel"], **LAYERS, "dflash_config": options} | fields


def dflash2(options=None, **fields):
    return dflash(DFLASH2_PARTS | (options or {}), architectures=["DFlash2DraftModel"], **fields)


def dspark(**fields):
    own = {"block_size": 7, "mask_token_id": 3, "target_layer_ids": [-1, 4], "markov_rank": 8}
    return {"architectures": ["Qwen3DSparkModel"], **LAYERS, **own} | fields


def speculators(kind="dflash", layers=None, **fields):
    own = {"speculators_model_type": kind, "aux_hidden_state_layer_ids": [0, 5], "mask_token_id": 3}
    return {"transformer_layer_config": LAYERS | (layers or {}), **own} | fields


def read(fields, target_layers=12):
    return read_block_drafter(Config(fields), target_layers)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("target"), num_hidden_layers=4)


def test_block_drafters_are_told_from_other_models():
    assert all(is_block_drafter(Config(fields)) for fields in (dflash(), dflash2(), dspark(), speculators("dspark")))
    sparse = dspark(architectures=["DSparkDraftModel"], model_type="deepseek_v4")
    others = (CONFIG, {}, speculators("eagle3"), dspark(architectures=["K3DSparkModel"]), sparse)
    assert not any(is_block_drafter(Config(fields)) for fields in others)


def test_dflash_defaults():
    drafter = read(dflash())
    assert (drafter.method, drafter.block_size, drafter.most_drafts) == ("dflash", 16, 15)
    assert (drafter.target_hidden_size, drafter.draft_vocab_size, drafter.num_target_layers) == (64, 320, None)
    assert (drafter.embedding_scale, drafter.logit_multiplier, drafter.logit_cap) == (1, 1, None)
    assert drafter.convolution is drafter.selector is None


def test_absent_layer_fields_take_the_defaults_of_qwen3():
    from transformers import Qwen3Config

    decoder = read({"architectures": ["DFlashDraftModel"], "mask_token_id": 0}).decoder
    qwen3 = Qwen3Config()
    assert (decoder.vocab_size, decoder.hidden_size) == (qwen3.vocab_size, qwen3.hidden_size)
    assert decoder.mlp.intermediate_size == qwen3.intermediate_size
    assert decoder.num_hidden_layers == qwen3.num_hidden_layers
    assert (decoder.max_positions, decoder.rms_norm_eps) == (qwen3.max_position_embeddings, qwen3.rms_norm_eps)
    assert decoder.rope.theta == qwen3.rope_parameters["rope_theta"]
    assert read(dflash()).decoder.head_dim == read(speculators()).decoder.head_dim == qwen3.head_dim
    assert read(speculators(layers={"model_type": "llama", "num_attention_heads": 4})).decoder.head_dim == 16


def test_dflash_config_wins_over_the_top_level():
    options = {"block_size": 4, "input_embedding_scale": 2, "final_logit_softcapping": 30, "target_layer_ids": [7, 2]}
    drafter = read(dflash(options, block_size=10, output_multiplier=0.5, target_layer_ids=[1], target_hidden_size=96))
    assert (drafter.block_size, drafter.aux_layers, drafter.target_hidden_size) == (4, (7, 2), 96)
    assert (drafter.embedding_scale, drafter.logit_multiplier, drafter.logit_cap) == (2, 0.5, 30)
    assert read(dflash(logit_scale=0.25)).logit_multiplier == 0.25
    assert read(dflash(final_logit_softcapping=0)).logit_cap is None


def test_default_aux_layers_are_those_of_the_dflash_package():
    from dflash.model import build_target_layer_ids

    for depth in range(4, 65):
        for count in range(1, 9):
            expected = tuple(build_target_layer_ids(depth, count))
            assert read(dflash(num_hidden_layers=count), depth).aux_layers == expected
            assert read(dflash(num_hidden_layers=count, num_target_layers=depth), 99).aux_layers == expected


def test_aux_layers_that_count_inputs_are_shifted():
    assert read(speculators()).aux_layers == read(dflash(eagle_aux_hidden_state_layer_ids=[0, 5])).aux_layers == (-1, 4)
    assert read(speculators(aux_hidden_state_layer_ids=[12])).aux_layers == (11,)


@pytest.mark.parametrize(
    ("fields", "masks"),
    [
        (dflash(), [(False, None)] * 2),
        (dflash(sliding_window=9), [(False, None)] * 2),
        (dflash(layer_types=[SLIDING, FULL], **WINDOW), [(True, 9), (False, None)]),
        (dflash(layer_types=[SLIDING, FULL], is_causal=False, **WINDOW), [(False, 9), (False, None)]),
        (dflash({"causal": True}, layer_types=[SLIDING, FULL], **WINDOW), [(True, 9), (True, None)]),
        (dflash({"causal": True}, is_causal=False), [(False, None)] * 2),
        (dflash(max_window_layers=1, **WINDOW), [(False, None), (True, 9)]),
        (dflash({"use_swa": True}, **WINDOW), [(False, 9)] * 2),
        (dflash({"use_swa": True, "swa_window_size": 4}, layer_types=[FULL, FULL]), [(False, 4)] * 2),
        (dflash({"use_swa": True}, layer_types=[FULL, SLIDING], **WINDOW), [(False, None), (True, 9)]),
        (speculators(layers={"layer_types": [SLIDING, FULL], **WINDOW}), [(True, 9), (False, None)]),
        (speculators("dflash2", {"layer_types": [SLIDING, FULL], **WINDOW}), [(False, 9), (False, None)]),
        (
            speculators(
                layers={"model_type": "llama", "layer_types": [SLIDING] * 2, "sliding_window": 9},
                sliding_window_non_causal=True,
            ),
            [(False, 9)] * 2,
        ),
    ],
)
def test_masks(fields, masks):
    assert read(fields).masks == tuple(AttentionMask(*mask) for mask in masks)


def test_dflash2():
    drafter = read(dflash2())
    assert drafter.method == "dflash"
    assert (drafter.convolution, drafter.selector) == (ConvolutionConfig(3, 8), SelectorConfig(6, 5))
    drafter = read(speculators("dflash2"))
    assert (drafter.convolution, drafter.selector) == (ConvolutionConfig(2, 16), SelectorConfig(256, 16))


def test_dspark():
    drafter = read(dspark(enable_confidence_head=True, confidence_head_with_markov=True))
    assert (drafter.method, drafter.most_drafts, drafter.aux_layers, drafter.markov_rank) == ("dspark", 7, (-1, 4), 8)
    assert (drafter.confidence_head, drafter.confidence_with_markov) == (True, True)
    assert read(dspark(architectures=["DSparkDraftModel"])) == read(dspark())
    assert not read(dspark(confidence_head_with_markov=True)).confidence_with_markov


def test_dspark_without_a_markov_head_keeps_its_row_layout():
    drafter = read(dspark(markov_rank=0, markov_head_type="gated"))
    assert (drafter.method, drafter.sample_from_anchor, drafter.markov_rank) == ("dspark", True, 0)


def test_the_row_layout_defaults_by_format():
    assert read(speculators("dspark", block_size=7)).most_drafts == 6
    assert read(speculators("dspark", block_size=7, sample_from_anchor=True)).most_drafts == 7
    assert read(dspark(sample_from_anchor=False)).most_drafts == read(dspark(dspark_bonus_anchor=True)).most_drafts == 6


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"layers": "mixed"}, {"layers": "sliding", "causal": False}])
def test_both_formats_describe_the_same_drafter(tmp_path, target, kind, options):
    native, other = (
        read_block_drafter(Checkpoint.open(str(write_tiny_drafter(tmp_path, target, kind, **spelling))).config, 4)
        for spelling in (options, options | {"format": "speculators"})
    )
    assert native == replace(other, num_target_layers=4)


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("transformer_layer_config", speculators(transformer_layer_config=None)),
        ("dflash_config.attention_sink_bias", dflash({"attention_sink_bias": True})),
        ("add_swa_attention_sink_bias", dflash(add_swa_attention_sink_bias=True)),
        ("dflash_config.attention_value_scale", dflash({"attention_value_scale": 0.7})),
        ("is_neox_style", dflash(is_neox_style=False)),
        ("use_aux_hidden_state", speculators("dspark", use_aux_hidden_state=False)),
        ("kv_lora_rank", dspark(kv_lora_rank=512)),
        ("transformer_layer_config.num_experts", speculators(layers={"num_experts": 8})),
        ("transformer_layer_config.hidden_act", speculators(layers={"hidden_act": "gelu"})),
        ("dspark_draft_topk", dspark(dspark_draft_topk=64)),
        ("markov_head_type", dspark(markov_head_type="gated")),
        ("markov_head_type", speculators("dspark", markov_head_type="rnn")),
        ("confidence_head_with_markov", speculators("dspark", markov_rank=0)),
        ("logit_scale", dspark(logit_scale=0.5)),
        ("logit_scale", dflash2(logit_scale=0.5)),
        ("draft_vocab_size", dflash2(draft_vocab_size=100)),
        ("draft_vocab_size", dflash(draft_vocab_size=321)),
        ("dflash_config.conv_group_size", dflash2({"conv_group_size": 24})),
        ("dflash_config.selector_top_k", dflash2({"selector_top_k": 321})),
        ("selector_rank", dflash2({"selector_rank": None})),
        ("mask_token_id", dflash({"mask_token_id": None})),
        ("mask_token_id", dspark(mask_token_id=320)),
        ("block_size", dflash(block_size=1)),
        ("block_size", dspark(block_size=None)),
        ("target_layer_ids", dspark(target_layer_ids=[])),
        ("target_layer_ids", dspark(target_layer_ids=[-2])),
        ("target_layer_ids", dspark(target_layer_ids=[12])),
        ("target_layer_ids", dflash(num_target_layers=3)),
        ("aux_hidden_state_layer_ids", speculators(aux_hidden_state_layer_ids=[13])),
        ("aux_hidden_state_layer_ids", speculators(aux_hidden_state_layer_ids=None)),
        ("layer_types", dflash(layer_types=[FULL])),
        ("layer_types", dflash(layer_types=[FULL, "linear_attention"])),
        ("use_sliding_window", dflash(layer_types=[SLIDING, FULL], sliding_window=9)),
        ("sliding_window", dflash(layer_types=[SLIDING, FULL], use_sliding_window=True)),
    ],
)
def test_a_field_is_refused_by_name(refused, field, fields):
    with refused(f"config.json, {field} is "):
        read(fields)


def test_an_unsupported_feature_that_is_switched_off_is_accepted():
    assert read(dflash({"attention_sink_bias": False}, is_neox_style=True, num_experts=0)) == read(dflash())


def test_a_pickled_mask_embedding_is_refused(tmp_path, target, refused):
    checkpoint = Checkpoint.open(str(write_tiny_drafter(tmp_path, target, "dflash")))
    refuse_drafter_side_files(checkpoint)
    (tmp_path / "mask_embedding.pt").touch()
    with refused("mask_embedding.pt"):
        refuse_drafter_side_files(checkpoint)


def test_a_reduced_vocabulary_leaves_the_stored_dtype_alone(tmp_path, target):
    write_tiny_drafter(tmp_path, target, "dspark", dtype=torch.bfloat16, draft_vocab_size=100)
    assert Checkpoint.open(str(tmp_path)).stored_dtype() == torch.bfloat16


def test_ids_are_read_as_int64(tmp_path, refused):
    (tmp_path / "config.json").write_text(json.dumps(dflash()))
    tensors = {"wide": torch.tensor([0, 2**40]), "narrow": torch.tensor([3, 4]).int(), "real": torch.ones(2)}
    save_file(tensors, tmp_path / "model.safetensors")
    with Checkpoint.open(str(tmp_path)).weights() as weights:
        for name in ("wide", "narrow"):
            torch.testing.assert_close(weights.read_ids(name, 2), tensors[name].long())
        with refused("real is stored as F32.*int64"):
            weights.read_ids("real", 2)
        with refused(r"wide has shape \[2\] where the config needs \[3\]"):
            weights.read_ids("wide", 3)
        with refused("has no tensor d2t"):
            weights.read_ids("d2t", 2)
        weights.skip("real")
        weights.finish()
