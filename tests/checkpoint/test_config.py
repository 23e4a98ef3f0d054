import json
import math

import pytest
from transformers import AutoConfig

from support.tiny import SMOLLM
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.layers.attention import AttentionConfig
from surefoot.layers.mlp import MLPConfig
from surefoot.layers.rope import LinearScaling, RopeConfig
from surefoot.models.llama import LlamaConfig, read_llama_like

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def read(model):
    checkpoint = Checkpoint.open(str(model))
    llama = read_llama_like(checkpoint.config)
    assert checkpoint.generation
    return llama


def assert_agrees_with_transformers(model):
    ours, theirs = read(model), AutoConfig.from_pretrained(model)
    assert ours == LlamaConfig(
        vocab_size=theirs.vocab_size,
        hidden_size=theirs.hidden_size,
        num_hidden_layers=theirs.num_hidden_layers,
        num_attention_heads=theirs.num_attention_heads,
        head_dim=theirs.head_dim,
        rms_norm_eps=theirs.rms_norm_eps,
        max_positions=theirs.max_position_embeddings,
        tie_word_embeddings=theirs.tie_word_embeddings,
        attention=AttentionConfig(
            theirs.num_attention_heads,
            theirs.num_key_value_heads,
            theirs.head_dim,
            scale=1 / math.sqrt(theirs.head_dim),
            qkv_bias=theirs.attention_bias,
            o_bias=theirs.attention_bias,
        ),
        mlp=MLPConfig(theirs.intermediate_size, theirs.mlp_bias),
        rope=RopeConfig(theirs.rope_parameters["rope_theta"]),
    )


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"head_dim": 32, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"head_dim": None, "num_key_value_heads": None, "rope_scaling": None},
        {"rope_theta": ..., "rope_parameters": {"rope_type": "default", "rope_theta": 500000}},
    ],
)
def test_fields_agree_with_transformers(folder, edit, fields):
    edit("config.json", **fields)
    assert_agrees_with_transformers(folder)


def test_defaults_agree_with_transformers(folder):
    (folder / "config.json").write_text('{"model_type": "llama"}')
    assert_agrees_with_transformers(folder)


def test_real_config_agrees_with_transformers():
    assert_agrees_with_transformers(SMOLLM)
    checkpoint = Checkpoint.open(SMOLLM)
    assert (checkpoint.config.architecture, checkpoint.eos_token_ids) == ("LlamaForCausalLM", {2})


def test_old_config_reads_the_same_after_transformers_saves_it(folder, edit):
    edit("config.json", rope_theta=5e5, rope_scaling={"rope_type": "llama3", **LLAMA3})
    old = read(folder)
    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert "rope_parameters" in Checkpoint.open(str(folder)).config
    assert read(folder) == old


def test_scaling_added_to_a_new_config_keeps_its_theta():
    fields = {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"type": "linear", "factor": 2}}
    assert read_llama_like(Config(fields)).rope == RopeConfig(5e5, LinearScaling(2.0))


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"type": "linear", "factor": 2.5}, 1280),
        ({"type": "dynamic", "factor": 4}, 512),
        ({"rope_type": "llama3", **LLAMA3}, 512),
        ({"rope_type": "yarn", "factor": 4}, 2048),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256}, 1024),
        ({"rope_type": "yarn", "original_max_position_embeddings": 128}, 512),
    ],
)
def test_usable_context(scaling, context):
    config = Config({"max_position_embeddings": 512, "rope_scaling": scaling})
    assert read_llama_like(config).max_positions == context


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": "64"}, 'config.json, hidden_size is "64", but it must be a whole number'),
        ({"hidden_size": 64.5}, "hidden_size is 64.5"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_hidden_layers": True}, "num_hidden_layers is true"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps is 1000"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings .* true or false"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3, which does not divide"),
        ({"hidden_size": 66}, "does not divide into 4 heads"),
        ({"head_dim": 15}, "odd width 15"),
        ({"hidden_size": 60}, "odd width 15"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"sliding_window": 128}, "sliding_window is 128"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 10}}}, "differs by layer"),
        ({"rope_theta": 1}, "rope_theta is 1"),
        ({"rope_scaling": "linear"}, "rope_scaling .* an object"),
        ({"rope_scaling": {"type": "fope"}}, 'rope_scaling.type is "fope", which is not supported'),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "must have 8 numbers"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [0]}}, "short_factor .* numbers above 0"),
        ({"rope_scaling": {"type": "longrope", "long_mscale": 1.2}}, "long_mscale is 1.2"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": {"factor": 4.0}}, "rope_scaling.rope_type is missing"),
        ({"rope_scaling": {"type": "llama3", **LLAMA3, "low_freq_factor": 9}}, "high_freq_factor is 4.0"),
        ({"eos_token_id": [1, "2"]}, "eos_token_id .* a token id or a list"),
        ({"eos_token_id": 320}, "only 320 tokens"),
    ],
)
def test_refusals_name_the_field(folder, edit, refused, fields, message):
    edit("config.json", **fields)
    with refused(message):
        read(folder)


@pytest.mark.parametrize("names", [None, [], "LlamaForCausalLM", [3]])
def test_architecture_must_be_listed(refused, names):
    with refused("architectures is"):
        _ = Config({"architectures": names}).architecture


def test_typed_access():
    config = Config({"size": 8.0, "dense_layers": 0, "gone": None, "text_config": {"name": "x"}})
    assert type(config.integer("size")) is int
    assert config.integer("dense_layers", minimum=0) == 0
    assert config.integer("gone", default=3) == 3
    assert config.section("text_config").text("name") == "x"
    assert list(config.section("gone")) == []


def test_end_of_sequence_ids_come_from_both_files(folder, edit):
    edit("generation_config.json", eos_token_id=[0, 7])
    assert Checkpoint.open(str(folder)).eos_token_ids == {0, 1, 7}
    (folder / "generation_config.json").unlink()
    assert Checkpoint.open(str(folder)).eos_token_ids == {1}


def test_sampling_defaults(folder, edit):
    assert Checkpoint.open(str(folder)).generation_defaults.sampling == {}
    shared = {"temperature": 0, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1}
    edit("generation_config.json", **shared, max_new_tokens=77, max_length=20, do_sample=False)
    assert Checkpoint.open(str(folder)).generation_defaults.sampling == {**shared, "max_tokens": 77}


def test_a_bias_too_large_for_a_float_counts_as_infinite(folder, edit, refused):
    edit("generation_config.json", sequence_bias=[[[5], -(10**400)], [[6], 10**400], [[7], 2]])
    defaults = Checkpoint.open(str(folder)).generation_defaults
    assert (defaults.suppress_tokens, defaults.logit_bias, defaults.lacking) == ([5], {7: 2}, ["part of sequence_bias"])
    edit("generation_config.json", sequence_bias=[[[5], math.nan]])
    with refused("sequence_bias is"):
        read(folder)


@pytest.mark.parametrize("field", [{"top_p": 7}, {"repetition_penalty": 0}, {"temperature": -1}, {"top_k": 1.5}])
def test_bad_sampling_defaults(folder, edit, refused, field):
    edit("generation_config.json", **field)
    with refused(f"generation_config.json, {next(iter(field))} is"):
        read(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_config_as_editors_save_it(folder, encoding):
    expected, path = read(folder), folder / "config.json"
    path.write_bytes(json.dumps(json.loads(path.read_bytes()), indent=1).replace("\n", "\r\n").encode(encoding))
    assert read(folder) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON.*the end of the file"),
        (b'{"a": 1,\n}', "not valid JSON.*trailing comma"),
        (b"{\n// note\n}", "line 2, column 1 has '// note"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "does not hold a JSON object"),
        ('{"name": "caf\xe9"}'.encode("cp1252"), "Save it as UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["empty", "comma", "comment", "deep", "list", "cp1252", "pointer"],
)
def test_unreadable_config(folder, refused, content, message):
    (folder / "config.json").write_bytes(content)
    with refused(message):
        read(folder)


def test_oversized_config(folder, refused):
    with (folder / "config.json").open("ab") as file:
        file.truncate((256 << 20) + 1)
    with refused("limit of 256 MiB"):
        read(folder)


def test_dangling_link_is_not_taken_for_an_absent_file(folder, refused):
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("../blobs/gone")
    with refused("Cannot open .*generation_config.json"):
        read(folder)


def test_paths_that_are_not_models(folder, refused):
    with refused("has no config.json"):
        read(folder.parent)
    with refused("is not a folder"):
        read(folder / "model.safetensors")
    for name in (folder / "typo", "./typo", "a/b/c", "", "/" + "x" * 5000):
        with refused("There is no folder"):
            read(name)
