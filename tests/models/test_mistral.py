"""Mistral's variants and its own files, beyond what every family is tested for."""

import json
import shutil

import pytest

from support.adapters import write_adapter
from support.engines import crowd, engine_for, play, reference
from support.families import tiny_family, write_family
from support.families.dense import (
    MINISTRAL,
    MISTRAL,
    MISTRAL3,
    MIXTRAL,
    OWN_PARAMS,
    OWN_SIZES,
    write_consolidated,
)
from support.oracle import largest_error
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.models.loader import ModelSource


def scores(replies):
    """Without the text, which is another tokenizer's."""
    return [[{token: each.logprob for token, each in entry.items()} for entry in reply.logprobs] for reply in replies]


@pytest.mark.parametrize("architecture", OWN_PARAMS)
def test_its_own_files_give_the_bits_of_transformers_files(tmp_path, architecture):
    own, prompts = write_consolidated(tmp_path, tiny_family(architecture), architecture), crowd(3)
    assert scores(reference(own, prompts)) == scores(reference(tiny_family(architecture), prompts))


def test_consolidated_weights_take_config_json_and_an_adapter_made_in_transformers(tmp_path):
    model, own = tiny_family(MINISTRAL), write_consolidated(tmp_path, tiny_family(MINISTRAL), MINISTRAL)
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
    (write_consolidated(tmp_path, tiny_family(MINISTRAL), MINISTRAL) / "params.json").write_text(
        json.dumps(OWN_SIZES | fields)
    )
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
