"""Inkling's file layouts and options, and the paths that its convolutions' state takes."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.engines import FIXED_DRAFTS, crowd, engine_for, params, play, random_ids, reference
from support.families import tiny_family, write_family
from support.families.inkling import FIELDS, MULTIMODAL, TEXT
from support.oracle import largest_error, load_oracle
from support.tiny_drafters import write_tiny_drafter
from surefoot import LLM, ConfigError, RequestError

SMALL = {"max_num_seqs": 4, "cudagraph_capture_sizes": [64]}
SHORT = {"prompt_len": 30, "dtype": "float32", "enforce_eager": True}  # Still past the window, extent and floor.
# Spelt as in the released config, whose end of a turn is outside text_config.
RELEASED = {name: value for name, value in FIELDS.items() if name not in ("moe_intermediate_size", "eos_token_id")}
RELEASED |= {"dense_intermediate_size": 128, "intermediate_size": 24, "sconv_kernel_size": 4, "model_max_length": 99}
RELEASED |= {"use_sconv": True, "gate_activation": "sigmoid", "q_bias": False, "final_logit_softcapping": None}


def copy_with(folder, architecture, tensors=dict, **fields):
    """`tensors` edits the dict of them, and `fields` go into the top level of the config."""
    for file in tiny_family(architecture).iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return folder


def halved(name):
    return lambda tensors: tensors | {name: tensors[name] / 2}


def test_the_released_layout(tmp_path):
    def add_prediction_layer(tensors):
        assert {"model.llm.layers.0.mlp.w13_dn.weight", "model.llm.layers.1.mlp.experts.w13_weight"} < set(tensors)
        return tensors | {"model.mtp.layers.0.input_proj.weight": torch.ones(3)}

    copy_with(tmp_path, MULTIMODAL, add_prediction_layer, text_config=RELEASED, eos_token_id=7)
    (tmp_path / "generation_config.json").unlink()
    with engine_for(tmp_path, enforce_eager=True) as engine:
        assert play(engine, crowd(2)) == reference(tiny_family(MULTIMODAL), crowd(2))
        (reply,) = play(engine, [([5], params(ignore_eos=False, logit_bias={7: 100}))])
    assert reply.token_ids == [7]
    with pytest.raises(ConfigError, match="only 99 positions"):
        LLM(tmp_path, max_model_len=100)


def test_the_names_of_transformers_modules_and_other_sizes(tmp_path):
    sizes = {"conv_kernel_size": 2, "n_shared_experts": 1, "log_scaling_n_floor": None, "unpadded_vocab_size": None}
    layers = {"local_layer_ids": [1], "dense_mlp_idx": 0, "logits_mup_width_multiplier": 2.0}
    write_family(tmp_path, MULTIMODAL, stacked=True, **sizes, **layers)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert largest_error(tmp_path, attention_backend="torch", **SHORT) < 1e-4


@pytest.mark.parametrize("fault", [{"log_scaling_n_floor": 9}, {"route_scale": 3.01}], ids=str)
def test_the_comparison_shows_a_small_fault(tmp_path, fault):
    assert largest_error(copy_with(tmp_path, TEXT, **fault), oracle=load_oracle(tiny_family(TEXT)), **SHORT) > 1e-3


def test_an_adapter_matches_peft(tmp_path):
    model = tiny_family(MULTIMODAL)
    modules = r".*(self_attn\.[qkvro]_proj|mlp\.(gate|up|down)_proj|lm_head|vision_tower.*projection)"
    oracle = peft.get_peft_model(load_oracle(model), peft.LoraConfig(init_lora_weights=False, target_modules=modules))
    oracle.save_pretrained(tmp_path, save_embedding_layers=True)
    assert largest_error(model, adapter=tmp_path, oracle=oracle, enable_lora=True, **SHORT) < 1e-4


@pytest.mark.cpu_backend
def test_ranks_cut_the_released_tensors_and_an_adapter_by_their_names(tmp_path):
    model = tiny_family(MULTIMODAL)
    adapter = write_adapter(tmp_path, model, modules=("_du", "_dv", "_ud", "_md", "unembed"))
    prompts = [(*crowd(1)[0], folder) for folder in (None, adapter)]
    flags = {"enable_lora": True, "quantization": "int4"}
    with engine_for(model, "NONE", tensor_parallel_size=2, **flags) as engine:
        plain, adapted = play(engine, prompts)
    assert [plain, adapted] == reference(model, prompts, **flags) and plain != adapted


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_rejected_drafts_and_prefix_hits_leave_no_trace(tmp_path, quantization):
    model, prompts = tiny_family(TEXT), [*crowd(3), (random_ids(40), params(3))]
    copy_with(tmp_path, TEXT, halved("model.layers.1.mlp.gate.global_scale"))
    drafter = {"model": tmp_path, "num_speculative_tokens": 4, **FIXED_DRAFTS}
    with engine_for(model, speculative_config=drafter, quantization=quantization, **SMALL) as engine:
        assert play(engine, prompts) == play(engine, prompts) == reference(model, prompts, quantization=quantization)
        stats = engine.stats()
    assert 10 < stats.acceptance.accepted_tokens < stats.acceptance.draft_tokens - 10
    assert stats.counters.prefix_cache_hits >= 32


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *((f"use_{name}", False) for name in ("sconv", "embed_norm", "gate_bias", "global_scale")),
        *((name, False) for name in ("norm_after_topk", "shared_expert_sink", "inference_moe_w13_interleaved")),
        *((name, True) for name in ("q_bias", "o_bias")),
        *((name, 5) for name in ("v_head_dim", "swa_v_head_dim", "swa_head_dim", "swa_num_key_value_heads")),
        ("shared_experts_size", 2),
        ("n_shared_experts", 0),
        ("gate_activation", "softmax"),
        ("hidden_act", "gelu"),
        ("final_logit_softcapping", 30),
        ("sconv_kernel_size", 1),
        ("layer_types", ["hybrid", "linear_attention"]),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, field, value):
    config = {"architectures": [MULTIMODAL], "text_config": RELEASED | {field: value}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=f"text_config.{field} is "):
        LLM(tmp_path)


def test_a_quantized_checkpoint_is_refused(tmp_path):
    copy_with(tmp_path, TEXT, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    with pytest.raises(ConfigError, match="Inkling must be stored unquantized"):
        LLM(tmp_path)


def test_images_and_audio_are_refused():
    parts = {"image_url": {"url": "data:image/png;base64,"}, "input_audio": {"data": "", "format": "wav"}}
    with LLM(tiny_family(MULTIMODAL), enforce_eager=True) as llm:
        for kind, part in parts.items():
            with pytest.raises(RequestError, match=r"takes only text|audio"):
                llm.chat([{"role": "user", "content": [{"type": kind, kind: part}]}])


def test_a_block_drafter_borrows_the_vocabulary_without_its_padding(tmp_path):
    model = tiny_family(TEXT)
    drafter = {"model": write_tiny_drafter(tmp_path, model, "dflash", vocab_size=320), **FIXED_DRAFTS}
    with engine_for(model, speculative_config=drafter, **SMALL) as engine:
        assert play(engine, crowd(2)) == reference(model, crowd(2))
        assert engine.stats().acceptance.draft_tokens > 50
