"""Mistral's variants and its own files, beyond what every family is tested for."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.engines import crowd, engine_for, play, reference
from support.families import tiny_family, write_family
from support.families.dense import MINISTRAL, MINISTRAL3, MISTRAL, MISTRAL3, MIXTRAL
from support.families.voxtral import write_tiny_tekken
from support.oracle import largest_error
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.models.loader import ModelSource

SIZES = {"dim": 64, "n_layers": 2, "head_dim": 16, "hidden_dim": 128, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 320}
SIZES |= {"norm_eps": 1e-5, "rope_theta": 10000.0, "max_position_embeddings": 512}
PARAMS = {
    MINISTRAL: {"sliding_window": [None, 7]},
    MIXTRAL: {"rope_theta": 1e6, "hidden_dim": 40, "moe": {"num_experts": 4, "num_experts_per_tok": 2}},
    MINISTRAL3: {
        "rope_theta": 500.0,
        "yarn": {"factor": 32, "original_max_position_embeddings": 16, "alpha": 1, "beta": 32, "apply_scale": False},
        "llama_4_scaling": {"beta": 0.3, "original_max_position_embeddings": 16},
        "vision_encoder": {"hidden_size": 16},
    },
}
OWN_NAMES = {
    **{"model.embed_tokens": "tok_embeddings", "lm_head": "output", r"^model\.": ""},
    **{r"self_attn\.(.)_proj": r"attention.w\1", "mlp|block_sparse_moe": "feed_forward"},
    **{"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"},
    **{"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
}


def write_consolidated(folder, architecture):
    """The same model as Mistral releases it."""
    tensors = {"vision_encoder.ln_pre.weight": torch.ones(16)}
    for name, tensor in load_file(tiny_family(architecture) / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = torch.stack(tensor.view(-1, 16, 64).chunk(2, dim=1), dim=2).view(-1, 64)
        for pattern, own in OWN_NAMES.items():
            name = re.sub(pattern, own, name)
        tensors[name] = tensor
    save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(SIZES | PARAMS[architecture]))
    write_tiny_tekken(folder)
    return folder


def scores(replies):
    """Without the text, which is another tokenizer's."""
    return [[{token: each.logprob for token, each in entry.items()} for entry in reply.logprobs] for reply in replies]


@pytest.mark.parametrize("architecture", PARAMS)
def test_its_own_files_give_the_bits_of_transformers_files(tmp_path, architecture):
    own, prompts = write_consolidated(tmp_path, architecture), crowd(3)
    assert scores(reference(own, prompts)) == scores(reference(tiny_family(architecture), prompts))


def test_consolidated_weights_take_config_json_and_an_adapter_made_in_transformers(tmp_path):
    model, own = tiny_family(MINISTRAL), write_consolidated(tmp_path, MINISTRAL)
    (own / "params.json").unlink()
    shutil.copy(model / "config.json", own)
    adapter = write_adapter(tmp_path / "adapter", model)
    prompts = [(*prompt, adapter) for prompt in crowd(2)]
    with engine_for(own, enable_lora=True, enforce_eager=True) as engine:
        assert scores(play(engine, prompts)) == scores(reference(model, prompts, enable_lora=True))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dim": None}, "dim is missing"),
        ({"hidden_dim": 96}, "gate_proj.weight has shape"),
        ({"quantization": {"qformat_weight": "fp8_e4m3"}}, "quantization is "),
        ({"qk_nope_head_dim": 64}, "qk_nope_head_dim is 64"),
        ({"moe": {"num_experts": 4, "num_experts_per_tok": 2, "num_shared_experts": 1}}, "num_shared_experts is 1"),
        ({"sliding_window": [4, 8]}, r"sliding_window is \[4, 8\]"),
        ({"multimodal": {"whisper_model_args": {"a": 1}}}, "whisper_model_args is "),
    ],
)
def test_params_that_cannot_be_served_are_named(tmp_path, fields, message, refused):
    (write_consolidated(tmp_path, MINISTRAL) / "params.json").write_text(json.dumps(SIZES | fields))
    with refused(message):
        ModelSource(Checkpoint.open(str(tmp_path)), "auto").weight_bytes  # noqa: B018


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        (MISTRAL, {"sliding_window": None}),
        (MIXTRAL, {"sliding_window": 7, "stacked": True}),
        (MISTRAL3, {"model_type": "mistral", "rope_parameters": None, "stacked": True, "tie_word_embeddings": True}),
    ],
)
def test_variants_match_transformers(tmp_path, architecture, overrides):
    assert largest_error(write_family(tmp_path, architecture, **overrides), prompt_len=40, enforce_eager=True) < 1e-4


def test_layer_types_make_a_mistral_a_ministral(tmp_path):
    fields = json.loads((tiny_family(MINISTRAL) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {"architectures": [MISTRAL], "model_type": "mistral"}))
    config = ModelSource(Checkpoint.open(str(tmp_path)), "auto").config
    assert [config.attention_in(layer).sliding_window for layer in range(2)] == [None, 7]
