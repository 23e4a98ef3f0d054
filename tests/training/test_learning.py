"""What training writes must draft well in the engine, and must owe that to the aux hidden states."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.engines import FIXED_DRAFTS, engine_for, play, reference
from surefoot import SamplingParams
from surefoot.bulk.prompt_file import Prompt
from surefoot.tokenizer.tokenizer import Tokenizer
from surefoot.training.loss import sampling_chances
from surefoot.training.prompts import encode_prompt
from surefoot.training.recipe import Recipe

METHODS = ["dflash", "dflash2", "dspark"]


@pytest.fixture(scope="module")
def unseen(cycling):
    tokenizer = Tokenizer.open(str(cycling))
    texts = [f"{key} {word}" for key in range(6) for word in ("fig", "plum")]
    params = [SamplingParams(temperature=index % 2 * 0.8, seed=index, max_tokens=48) for index in range(len(texts))]
    return [(encode_prompt(tokenizer, Prompt(text, "a test")), each) for text, each in zip(texts, params, strict=True)]


@pytest.fixture(scope="module")
def acceptance(cycling, unseen):
    def acceptance(method, folder):
        config = {"method": Recipe(method=method).engine_method, "model": str(folder), **FIXED_DRAFTS}
        with engine_for(cycling, speculative_config=config, max_num_seqs=16) as engine:
            assert play(engine, unseen) == reference(cycling, unseen)
            return engine.stats().acceptance.mean_acceptance_length

    return acceptance


def test_the_target_is_varied_and_follows_the_prompt(cycling, unseen):
    texts = [reply.text for reply in reference(cycling, unseen)[::2]]
    assert len(set(texts)) == 6
    assert all(len(set(text)) == 12 for text in texts)


@pytest.mark.parametrize("method", METHODS)
def test_a_trained_drafter_is_accepted_as_often_as_training_said(trained, acceptance, method):
    folder, outcome = trained(method)
    length = acceptance(method, folder)
    assert length > 3
    assert length == pytest.approx(outcome.acceptance_length, abs=0.4)


@pytest.mark.parametrize("method", METHODS)
def test_acceptance_falls_when_the_aux_hidden_states_are_zeroed(trained, acceptance, method):
    folder, _ = trained(method)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"fc.weight": torch.zeros_like(tensors["fc.weight"])}, folder / "model.safetensors")
    assert acceptance(method, folder) < 2


@pytest.mark.parametrize("method", METHODS)
def test_acceptance_falls_when_the_aux_hidden_states_are_shifted_by_a_layer(trained, acceptance, method):
    folder, _ = trained(method)
    config = json.loads((folder / "config.json").read_text())
    fields = config.get("dflash_config", config)
    fields["target_layer_ids"] = [layer + 1 for layer in fields["target_layer_ids"]]
    (folder / "config.json").write_text(json.dumps(config))
    assert acceptance(method, folder) < 2


def test_a_finished_run_can_be_published_again_with_a_small_vocabulary(trained, train, acceptance):
    folder, outcome = trained("dspark")
    whole = acceptance("dspark", folder)
    assert train(folder, seconds=160, draft_vocab_size=16).steps == outcome.steps
    assert load_file(folder / "model.safetensors")["lm_head.weight"].shape == (16, 64)
    assert acceptance("dspark", folder) >= whole - 0.05


def test_every_token_can_be_sampled_and_the_common_ones_always_are():
    counts = (3000 / torch.arange(1, 50_001) ** 0.9).long()
    chances = sampling_chances(counts)
    assert float(chances.sum()) == pytest.approx(2000, rel=0.01)
    assert chances.min() > 0
    assert float(chances[:100].min()) == pytest.approx(1)
