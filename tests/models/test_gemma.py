"""What the other families' tests do not reach: Gemma's released files, its large residuals, LoRAs and refusals."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.engines import engine_for
from support.families import tiny_family, write_family
from support.families.gemma import EXPERTS, GEMMA3, GEMMA3_VISION, KINDS, PER_LAYER
from support.oracle import largest_error, load_oracle
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.models.loader import ModelSource
from surefoot.models.registry import load_family

FLAGS = {"prompt_len": 40, "enforce_eager": True}


def read(architecture, **changes):
    fields = json.loads((tiny_family(architecture) / "config.json").read_text())
    text = fields.get("text_config", fields)
    for name, value in changes.items():
        text.pop(name) if value is ... else text.update({name: value})
    return load_family(architecture).read(Config(fields))


def test_gemma_3_s_released_spellings_read_alike():
    older = {"rope_theta": 5e4, "rope_local_base_freq": 500, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    config = read(GEMMA3_VISION, rope_parameters=..., layer_types=..., sliding_window_pattern=2, **older)
    assert config == read(GEMMA3_VISION)
    assert config.max_positions == 512


def test_gemma_4_s_released_spellings_read_alike():
    assert read(EXPERTS, per_layer_config=..., global_head_dim=32, num_global_key_value_heads=1) == read(EXPERTS)
    assert read(PER_LAYER, per_layer_config=..., global_head_dim=32, num_global_key_value_heads=1) == read(PER_LAYER)
    assert read(PER_LAYER, use_bidirectional_attention="vision") == read(PER_LAYER)


def test_layers_that_share_a_cache_have_none_and_skip_their_stored_keys(tmp_path):
    file = shutil.copytree(tiny_family(PER_LAYER), tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    unused = {
        name.replace("layers.0.", "layers.2."): tensor.clone()
        for name, tensor in tensors.items()
        if "language_model.layers.0.self_attn" in name
    }
    save_file(unused | tensors, file)
    assert len(unused.keys() - tensors.keys()) == 3
    caches = ModelSource(Checkpoint.open(str(file.parent)), "auto").shape_only.needs.kv_caches
    assert [(spec.head_dim, spec.sliding_window) for spec in caches] == [(16, 9), (32, None)]


def test_tied_with_biases_and_scaled_proportional_rope(tmp_path):
    proportional = {"rope_type": "proportional", "partial_rotary_factor": 0.375, "factor": 2.0, "rope_theta": 100.0}
    ropes = {KINDS[0]: {"rope_type": "default", "rope_theta": 50.0}, KINDS[1]: proportional}
    fields = {"tie_word_embeddings": True, "attention_bias": True, "attention_k_eq_v": True, "rope_parameters": ropes}
    assert largest_error(write_family(tmp_path, PER_LAYER, **fields), **FLAGS) < 1e-4


def test_the_embeddings_scale_is_rounded_to_the_dtype():
    for dtype in ("bfloat16", "float32"):
        model = ModelSource(Checkpoint.open(str(tiny_family(GEMMA3))), dtype).shape_only
        theirs = load_oracle(tiny_family(GEMMA3)).model.embed_tokens.embed_scale.to(getattr(torch, dtype))
        assert model.embed_tokens._scale == float(theirs)


def test_residuals_beyond_the_range_of_float16(tmp_path):
    """Those of Gemma 3's releases are."""
    file = write_family(tmp_path, GEMMA3, dtype=torch.float16) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.0.post_feedforward_layernorm.weight"][:] = 60000
    save_file(tensors, file, {"format": "pt"})
    states = load_oracle(tmp_path)(torch.tensor([[5, 6, 7]]), output_hidden_states=True).hidden_states
    assert states[1].abs().max() > 1.5 * torch.finfo(torch.float16).max
    assert largest_error(tmp_path, **FLAGS) < 0.02


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("architecture", "modules"),
    [
        (GEMMA3_VISION, ["q_proj", "v_proj", "down_proj"]),  # Its tower has some of these too.
        (EXPERTS, ["q_proj", "k_proj", "v_proj", "proj", "embed_tokens", "lm_head"]),
        (PER_LAYER, r".*language_model.*([qk]_proj|input_gate|projection|embed_tokens_per_layer)"),
    ],
    ids=["Gemma 3", "experts, and keys as values", "per-layer inputs"],
)
def test_a_lora_matches_peft(tmp_path, architecture, modules):
    model = tiny_family(architecture)
    torch.manual_seed(0)
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if architecture == EXPERTS else None
    settings = peft.LoraConfig(init_lora_weights=False, target_modules=modules, target_parameters=stacks)
    oracle = peft.get_peft_model(load_oracle(model), settings)
    for name, factor in oracle.named_parameters():
        factor.data *= 0.1 if "lora_embedding_A" in name else 1
    oracle.eval().save_pretrained(tmp_path)
    assert largest_error(model, adapter=tmp_path, oracle=oracle, enable_lora=True, dtype="float32", **FLAGS) < 1e-4


@pytest.mark.parametrize(("kind", "method"), [("Gemma4AssistantForCausalLM", "mtp"), ("Gemma4DSparkModel", "dspark")])
def test_its_own_drafters_are_passed_over_with_a_warning(tmp_path, caplog, kind, method):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [kind]}))
    speculation = {"method": method, "model": tmp_path, "num_speculative_tokens": 2}
    with engine_for(tiny_family(EXPERTS), speculative_config=speculation, enforce_eager=True) as engine:
        drafter, _ = engine.stats().drafting.drafters.values()
    assert drafter.reason == "unsupported"
    assert any(kind in message and "Only a lookup will draft" in message for message in caplog.messages)


@pytest.mark.parametrize(
    ("architecture", "field", "value"),
    [
        (GEMMA3, "attn_logit_softcapping", 50.0),
        (GEMMA3, "use_bidirectional_attention", True),
        (GEMMA3, "hidden_activation", "gelu"),
        (GEMMA3, "rope_parameters", {"rope_theta": 1e4}),
        (GEMMA3, "sliding_window", None),
        (GEMMA3_VISION, "final_logit_softcapping", 30.0),
        (EXPERTS, "use_bidirectional_attention", "all"),
        (EXPERTS, "num_kv_shared_layers", 1),
        (EXPERTS, "top_k_experts", 9),
        (EXPERTS, "per_layer_config", {"2": {"head_dim": 32}}),
        (PER_LAYER, "per_layer_config", {"1": {"head_dim": 32}}),
        (PER_LAYER, "vocab_size_per_layer_input", 319),
        (PER_LAYER, "rope_scaling", {"rope_type": "linear", "factor": 2.0}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(refused, architecture, field, value):
    with refused(f"{field} is "):
        read(architecture, **{field: value})
