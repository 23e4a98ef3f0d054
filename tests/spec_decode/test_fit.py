"""Which drafters fit a target. One that does not is refused by name, before any weights are read."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.engines import FIXED_DRAFTS, crowd, engine_for, params, play, reference
from support.families import tiny_family, write_family
from support.oracle import load_oracle
from support.plain_chains import PlainEagle3, PlainMtp, PlainV4Mtp, add_to_checkpoint
from support.plain_v4_drafter import PlainV4DSpark
from support.tiny import write_tiny_llama, write_tokenizer
from support.tiny_drafters import write_tiny_drafter
from surefoot import ConfigError
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.safetensors_file import SafetensorsFile
from surefoot.config.options import EngineOptions
from surefoot.models.loader import ModelSource
from surefoot.spec_decode.drafter import Target, UnsupportedDrafterError
from surefoot.spec_decode.registry import open_drafter
from surefoot.tokenizer.tokenizer import Tokenizer

QWEN, GLM, V4 = "Qwen3_5ForCausalLM", "Glm4MoeLiteForCausalLM", "DeepseekV4ForCausalLM"
MTP = {"method": "mtp"}


def target_of(model):
    return Target(ModelSource(Checkpoint.open(str(model)), "auto"), Tokenizer.open(str(model)), "auto")


@pytest.fixture
def opened(monkeypatch):
    def opened(model, speculation):
        with monkeypatch.context() as patch:
            patch.setattr(SafetensorsFile, "read", lambda *_: pytest.fail("A tensor was read."))
            return open_drafter(
                EngineOptions(model=str(model), speculative_config=speculation).speculation, target_of(model)
            )

    return opened


def edit(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return folder


def drop(folder, name):
    tensors = load_file(folder / "model.safetensors")
    del tensors[name]
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def eagle(llama):
    return PlainEagle3(load_oracle(llama), [1, 2, 3], draft_vocab_size=100)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    model = write_family(tmp_path_factory.mktemp("qwen"), QWEN)
    PlainMtp(load_oracle(model)).save_into(model)
    return model


@pytest.fixture(params=["draft_model", "dflash", "dspark", "eagle3"])
def drafter(request, tmp_path, llama, eagle):
    if request.param == "draft_model":
        return write_tiny_llama(tmp_path)
    return eagle.save(tmp_path) if request.param == "eagle3" else write_tiny_drafter(tmp_path, llama, request.param)


def test_a_missing_tensor(opened, llama, drafter):
    speculation = {"model": drafter, "num_speculative_tokens": 2}
    assert opened(llama, speculation).weight_bytes > 0
    drop(drafter, name := next(name for name in load_file(drafter / "model.safetensors") if "up_proj" in name))
    with pytest.raises(ConfigError, match=f"{drafter} has no tensor {name}"):
        opened(llama, speculation)


def test_another_tokenizer(opened, llama, drafter):
    write_tokenizer(drafter)
    speculation, tokenizer = {"model": drafter, "num_speculative_tokens": 2}, drafter / "tokenizer.json"
    assert opened(llama, speculation).num_drafts == 2
    tokenizer.write_text(tokenizer.read_text().replace("<|pad|>", "<|gap|>"))
    with pytest.raises(ConfigError, match=rf"{drafter} has another vocabulary: its token 3 is '<\|gap\|>'"):
        opened(llama, speculation)


def test_a_tokenizer_that_the_drafter_does_not_need_may_be_unreadable(opened, tmp_path, llama, eagle, caplog):
    (eagle.save(tmp_path) / "tokenizer.json").write_text("{")
    assert opened(llama, {"model": tmp_path}).weight_bytes > 0
    assert "were not compared" in caplog.text


@pytest.mark.parametrize(
    ("format", "fields", "message"),
    [
        ("original", {"eagle_aux_hidden_state_layer_ids": [1, 2, 5]}, r"ids is \[1, 2, 5\], but the target has only 4"),
        ("speculators", {"eagle_aux_hidden_state_layer_ids": [-1, 2, 3]}, "whole numbers of at least 0"),
        ("original", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, r"fc.weight has shape \[64, 192\]"),
        ("original", {"vocab_size": 400}, "has vocab_size 400 and the target .* has 320"),
        ("speculators", {"target_hidden_size": 32}, "has a target hidden_size of 32 and the target .* has 64"),
        ("original", {"draft_vocab_size": 321}, "draft_vocab_size is 321, but the vocabulary has only 320"),
        ("original", {"fc_norm": True, "norm_before_fc": True}, "only one of the two"),
        ("original", {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "an EAGLE-3 must be one of"),
        ("speculators", {"transformer_layer_config": {"model_type": "gemma"}}, "model_type is .gemma., but only"),
    ],
)
def test_an_eagle3_that_does_not_fit(opened, tmp_path, llama, eagle, format, fields, message):
    with pytest.raises(ConfigError, match=message):
        opened(llama, {"method": "eagle3", "model": eagle.save(tmp_path, format, **fields)})


def test_a_target_too_shallow_for_the_default_aux_layers(opened, tmp_path, tiny, eagle):
    with pytest.raises(ConfigError, match="a target of 2 layers has no default"):
        opened(tiny, {"model": eagle.save(tmp_path, eagle_aux_hidden_state_layer_ids=None)})


def test_the_method_must_be_that_of_the_config(opened, tmp_path, llama, eagle):
    with pytest.raises(ConfigError, match="is that of an eagle3"):
        opened(llama, MTP | {"model": eagle.save(tmp_path)})
    with pytest.raises(ConfigError, match="is that of a draft_model"):
        opened(llama, {"method": "eagle3", "model": llama})


def test_the_default_number_of_drafts(opened, tmp_path, llama, eagle, qwen):
    assert opened(qwen, MTP).num_drafts == opened(llama, {"model": eagle.save(tmp_path)}).num_drafts == 15
    edit(tmp_path, speculators_config={"proposal_methods": [{"speculative_tokens": 5}]})
    assert opened(llama, {"model": tmp_path}).num_drafts == 5


@pytest.mark.parametrize("architecture", [QWEN, GLM, V4, "LlamaForCausalLM"])
def test_a_checkpoint_without_mtp_weights_says_so(opened, tmp_path, architecture):
    model = shutil.copytree(tiny_family(architecture), tmp_path / "model")
    edit(model, num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    with pytest.raises(ConfigError, match=f"{model} has no MTP weights") as refusal:
        opened(model, MTP)
    assert refusal.type is ConfigError


def test_an_mtp_module_with_a_missing_tensor(opened, tmp_path, qwen):
    drop(model := shutil.copytree(qwen, tmp_path / "model"), "mtp.norm.weight")
    with pytest.raises(ConfigError, match=r"has no tensor mtp\.norm\.weight"):
        opened(model, MTP)


def test_a_release_with_dspark_in_place_of_mtp(opened, tmp_path):
    PlainV4DSpark(load_oracle(write_family(tmp_path, V4))).save_into(tmp_path)
    with pytest.raises(ConfigError, match="use the method dspark"):
        opened(tmp_path, MTP)


def test_kinds_that_are_not_implemented(opened, tmp_path, llama):
    add_to_checkpoint(model := write_tiny_llama(tmp_path), {"model.mtp.fc.weight": torch.ones(3)})
    with pytest.raises(UnsupportedDrafterError, match="has MTP weights, but those of LlamaForCausalLM"):
        opened(model, MTP)
    with pytest.raises(UnsupportedDrafterError, match=r"of the kind .*EagleLlamaForCausalLM"):
        opened(llama, {"model": edit(model, architectures=["EagleLlamaForCausalLM"])})


def test_mtp_from_the_model_that_the_target_was_made_from(opened, tmp_path, llama, qwen):
    stripped, speculation = tiny_family(QWEN), MTP | {"model": qwen, **FIXED_DRAFTS}
    with engine_for(stripped, speculative_config=speculation, enforce_eager=True) as engine:
        assert play(engine, crowd(1)) == reference(stripped, crowd(1))
        assert engine.stats().acceptance.draft_tokens > 0
    PlainV4Mtp(load_oracle(write_family(tmp_path, V4))).save_into(tmp_path)
    with pytest.raises(ConfigError, match="takes hidden states of a shape that the target"):
        opened(llama, MTP | {"model": tmp_path})


def test_mtp_with_dummy_weights(tmp_path):
    model = shutil.copytree(tiny_family(GLM), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with engine_for(model, load_format="dummy", speculative_config=MTP | FIXED_DRAFTS, enforce_eager=True) as engine:
        play(engine, crowd(1))
        assert engine.stats().acceptance.draft_tokens > 0


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("padded", ["target", "drafter"])
def test_a_draft_model_with_other_padding(tmp_path, padded, tied):
    models = {name: write_tiny_llama(tmp_path / name, tie_word_embeddings=tied) for name in ("target", "drafter")}
    tensors = load_file(edit(models[padded], vocab_size=448) / "model.safetensors")
    tables = {name: rows for name, rows in tensors.items() if len(rows) == 320}
    add_to_checkpoint(models[padded], {name: torch.cat([rows, 0 * rows[:128]]) for name, rows in tables.items()})
    prompts = [([5, 447 if padded == "target" else 6, 7], params(index)) for index in range(2)]
    speculation = {"model": models["drafter"], "num_speculative_tokens": 3, **FIXED_DRAFTS}
    with engine_for(models["target"], speculative_config=speculation, enforce_eager=True) as engine:
        assert play(engine, prompts) == reference(models["target"], prompts)
        acceptance = engine.stats().acceptance
    assert acceptance.accepted_tokens == acceptance.draft_tokens > 15


def test_a_drafter_that_cannot_be_used_does_not_stop_a_start(tmp_path, qwen, llama, caplog):
    """Unless it was named and is broken."""
    drop(broken := shutil.copytree(qwen, tmp_path / "broken"), "mtp.norm.weight")
    eagle = edit(write_tiny_llama(tmp_path / "eagle"), architectures=["EagleLlamaForCausalLM"])
    for model, speculation, cause in ((broken, None, "no tensor mtp.norm"), (llama, {"model": eagle}, "of the kind")):
        with engine_for(model, speculative_config=speculation, enforce_eager=True) as engine:
            drafter, lookup = engine.stats().drafting.drafters.values()
        assert (drafter.in_use, drafter.reason, lookup.in_use) == (False, "unsupported", True)
        assert any(cause in message and "Only a lookup will draft" in message for message in caplog.messages)
