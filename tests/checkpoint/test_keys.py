"""Every key of config.json that transformers acts on is read, refused or known to be harmless."""

import copy
import dataclasses
import inspect
import json
import logging
import re

import pytest
import torch
import transformers
from transformers import PreTrainedConfig, modeling_rope_utils

from support.families import tiny_family
from support.families.kimi import K3
from support.oracle import load_oracle
from support.scaled_weights import fp8_config
from support.tiny import CONFIG, write_tiny_llama
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.generation_config import read_eos_token_ids
from surefoot.checkpoint.keys import is_harmless
from surefoot.checkpoint.quant_methods import read_quant_method
from surefoot.errors import CheckpointError
from surefoot.models.dflash.config import read_block_drafter
from surefoot.models.loader import ModelSource
from surefoot.models.registry import ARCHITECTURES, load_family

IN_TRANSFORMERS = [name for name in ARCHITECTURES if name != K3]
LLAMA, QWEN2, QWEN3, MOE = (f"{name}ForCausalLM" for name in ("Llama", "Qwen2", "Qwen3", "Qwen3Moe"))
DEEPSEEK, V4, VOXTRAL = "DeepseekV2ForCausalLM", "DeepseekV4ForCausalLM", "VoxtralForConditionalGeneration"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def fields_of(architecture):
    return json.loads((tiny_family(architecture) / "config.json").read_text())


def read(fields):
    return load_family(fields["architectures"][0]).read(Config(fields))


def sections(architecture, theirs):
    """Of transformers' config, those that describe what Surefoot runs, by their prefix."""
    names = ["text_config", *["audio_config"] * (architecture == VOXTRAL)]
    return {"": theirs} | {f"{name}.": getattr(theirs, name) for name in names if hasattr(theirs, name)}


def declared_keys(config_class):
    """Its fields, their aliases, and the older spellings that it takes out of its keywords."""
    source = "".join(inspect.getsource(each.__post_init__) for each in (config_class, PreTrainedConfig))
    older = re.findall(r'kwargs\.(?:pop|get|setdefault)\(\s*"([a-z]\w+)"', source)
    aliases = config_class.attribute_map
    return {*(field.name for field in dataclasses.fields(config_class)), *aliases, *aliases.values(), *older}


def looked_up_keys(architecture, monkeypatch):
    """What transformers asks its configs for as it loads and generates, declared or not. By the config's class."""
    found, usual = {}, PreTrainedConfig.__getattribute__

    def noting(config, name):
        if name[0] != "_" and not hasattr(type(config), name):
            found.setdefault(type(config), set()).add(name)
        return usual(config, name)

    with monkeypatch.context() as patch:
        patch.setattr(PreTrainedConfig, "__getattribute__", noting)
        model = load_oracle(tiny_family(architecture))
        model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2, do_sample=False)
    # It also looks for the settings of `generate`, which generation_config.py deals with.
    settings = set(transformers.GenerationConfig().to_dict())
    return model.config, {config_class: names - settings for config_class, names in found.items()}


def probed(prefix, theirs):
    """What code for all models looks for, to find the text model, check a config or lay out a cache."""
    names = {"decoder", "generator", "text_encoder", "text_config", "gguf_file"}
    names |= {"num_heads", "number_of_conv_states", "mlp_layer_types"}
    if prefix != ("text_config." if hasattr(theirs, "text_config") else ""):
        names |= {"rope_parameters", "rope_scaling", "rope_theta", "head_dim", "layer_types", "max_position_embeddings"}
        names |= {"tie_word_embeddings", "quantization_config", "is_encoder_decoder"}
    return names


def unknown(keys, config):
    return sorted(key for key in keys if key not in config.asked and not is_harmless(key))


@pytest.mark.parametrize("architecture", IN_TRANSFORMERS)
def test_each_key_that_transformers_knows_is_read_or_harmless(architecture, monkeypatch):
    theirs, looked_up = looked_up_keys(architecture, monkeypatch)
    load_family(architecture).read(ours := Config(fields_of(architecture)))
    read_quant_method("model", ours)
    read_eos_token_ids(ours, Config({}))
    keys = {
        prefix + name
        for prefix, section in sections(architecture, theirs).items()
        for name in (declared_keys(type(section)) | looked_up[type(section)]) - probed(prefix, theirs)
    }
    assert len(keys) > 30
    assert unknown(keys, ours) == []


@pytest.mark.parametrize("kind", ["linear", "dynamic", "llama3", "yarn"])
def test_so_is_each_key_of_rope(kind):
    source = inspect.getsource(modeling_rope_utils.ROPE_INIT_FUNCTIONS[kind])
    keys = {f"rope_scaling.{name}" for name in re.findall(r'rope_parameters\w*(?:\[|\.get\()"(\w+)"', source)}
    config = Config(CONFIG | {"rope_scaling": YARN | {"rope_type": kind, "low_freq_factor": 1, "high_freq_factor": 4}})
    load_family(LLAMA).read(config)
    assert "rope_scaling.factor" in keys
    assert unknown(keys, config) == []


def test_so_is_each_key_of_fp8_and_of_a_drafters_layers():
    names = inspect.signature(transformers.FineGrainedFP8Config).parameters.keys() - {"kwargs"}
    read_quant_method("model", config := Config({"quantization_config": fp8_config()}))
    assert unknown({f"quantization_config.{name}" for name in names}, config) == []
    config = Config(CONFIG | {"architectures": ["DFlashDraftModel"], "mask_token_id": 3})
    read_block_drafter(config, 8)
    assert unknown(declared_keys(transformers.Qwen3Config), config) == []


# The tensors bear these out, so one that is read otherwise than in transformers is refused at load.
SIZES = re.compile(
    r"(vocab|hidden|intermediate)_size|num_\w+_(layers|heads)|num_(local_)?experts|q_lora_rank|head_dim|mamba_\w+"
)


def edits(architecture, theirs):
    """Each key left out, and each number or flag changed, under each of its names."""
    for prefix, section in sections(architecture, theirs).items():
        for name in sorted(declared_keys(type(section)) - {"architectures"}):
            if not SIZES.fullmatch(name):
                yield prefix, name, ...
                if isinstance(value := getattr(section, name, None), int | float):
                    yield prefix, name, not value if isinstance(value, bool) else 2 * value or 1


@pytest.mark.parametrize("architecture", IN_TRANSFORMERS)
def test_defaults_aliases_and_their_precedence_are_those_of_transformers(architecture):
    """A config must read the same before and after transformers has put it in its own words."""
    config_class, fields, compared = getattr(transformers, architecture).config_class, fields_of(architecture), 0
    for prefix, name, value in edits(architecture, config_class(**copy.deepcopy(fields))):
        edited = copy.deepcopy(fields)
        section = edited[prefix[:-1]] if prefix else edited
        if is_harmless(name) or (value is ... and name not in section):
            continue
        section.pop(name) if value is ... else section.update({name: value})
        try:
            ours = read(edited)
        except CheckpointError:
            continue
        assert ours == read(config_class(**edited).to_dict()), f"{prefix}{name}: {value}"
        compared += 1
    assert compared >= 8


def with_text_fields(architecture, fields):
    config = fields_of(architecture)
    config.get("text_config", config).update(fields)
    return config


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_options_of_every_family_are_refused_by_name(architecture, refused):
    options = {"is_causal": False, "attention_chunk_size": 8, "per_layer_config": {"0": {"rms_norm_eps": 1.0}}}
    for name, value in options.items():
        with refused(f"{name} is "):
            read(with_text_fields(architecture, {name: value}))
    with refused('model_type is "gpt2"'):
        read(fields_of(architecture) | {"model_type": "gpt2"})


@pytest.mark.parametrize(
    ("architecture", "fields", "name"),
    [
        (LLAMA, {"logit_scale": 0.5}, "logit_scale"),
        (LLAMA, {"model_type": "mistral", "max_position_embeddings": 8192}, "sliding_window"),
        (LLAMA, {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000}}, "rope_scaling.alpha"),
        (LLAMA, {"rope_scaling": {"rope_dim": 8}}, "rope_scaling.rope_dim"),
        (DEEPSEEK, {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        (DEEPSEEK, {"rope_scaling": {"type": "linear", "factor": 2, "mscale_all_dim": 1}}, "mscale_all_dim"),
        (V4, {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        (
            V4,
            {"rope_parameters": {"main": {}, "compress": {"partial_rotary_factor": 1}}, "rope_scaling": None},
            "factor",
        ),
    ],
)
def test_options_of_one_family_are_refused_by_name(architecture, fields, name, refused):
    config = with_text_fields(architecture, fields | {"layer_types": ...})
    with refused(f"{name} is "):
        read({key: value for key, value in config.items() if value is not ...})


@pytest.mark.parametrize(
    ("architecture", "fields"),
    [
        (QWEN3, {"logit_scale": 0.5, "mlp_bias": True, "embedding_multiplier": 12.0}),
        (QWEN2, {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2, "layer_types": None}),
        (MOE, {"num_experts_per_token": 1}),
        (MOE, {"use_sliding_window": True, "sliding_window": None}),
    ],
)
def test_a_key_that_does_nothing_in_transformers_does_nothing(architecture, fields):
    assert read(with_text_fields(architecture, fields)) == read(fields_of(architecture))


def test_a_drafters_causal_head_is_applied():
    fields = CONFIG | {
        "architectures": ["DFlashDraftModel"],
        "dflash_config": {"mask_token_id": 3, "causal_head": True},
    }
    assert [mask.causal for mask in read_block_drafter(Config(fields), 8).masks] == [True, True]


def test_unknown_keys_are_taken_and_named_once(folder, edit, caplog):
    caplog.set_level(logging.INFO)
    expected = ModelSource(Checkpoint.open(str(folder)), "auto").config
    assert caplog.messages == []
    extras = {"unsloth_version": "2025.1", "transformers.js_config": {"a": 1}, "rope_interleaved": False}
    edit("config.json", **extras, pretraining_tp=2, rope_scaling={"type": "default", "finetuned": True})
    assert ModelSource(Checkpoint.open(str(folder)), "auto").config == expected
    (message,) = caplog.messages
    assert message.endswith(f"no effect: {', '.join(map(repr, [*extras, 'rope_scaling.finetuned']))}")


def test_the_file_that_transformers_weights_names_is_loaded(folder, edit, refused):
    other = write_tiny_llama(folder / "other", dtype=torch.bfloat16)
    (other / "model.safetensors").rename(folder / "best.safetensors")
    edit("config.json", transformers_weights="best.safetensors")
    assert Checkpoint.open(str(folder)).stored_dtype() == torch.bfloat16
    edit("config.json", transformers_weights="../best.safetensors")
    with refused("transformers_weights is .*not a safetensors file inside"):
        Checkpoint.open(str(folder)).stored_dtype()
