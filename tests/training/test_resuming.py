import json
import weakref

import pytest
import torch
from safetensors.torch import load_file

from surefoot.errors import ConfigError
from surefoot.models.loader import ModelSource
from surefoot.training import replies
from surefoot.training.folder import claimed
from surefoot.training.replies import ReplyStore
from surefoot.training.trainer import Trainer


def stored_replies(folder):
    return {reply.number: reply for reply in ReplyStore(folder / "training/replies").replies}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_stopped_while_training_ends_with_the_same_weights(train, tmp_path):
    whole = train(tmp_path / "whole", seconds=20)
    assert train(tmp_path / "parts", seconds=20, stop_at=len(stored_replies(tmp_path / "whole")) + 6) is None
    halfway = load_file(tmp_path / "parts/model.safetensors")
    assert train(tmp_path / "parts", seconds=20) == whole
    expected, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts"))
    torch.testing.assert_close(resumed, expected, atol=0, rtol=0)
    assert not halfway["fc.weight"].equal(expected["fc.weight"])


@pytest.mark.parametrize("invented", [False, True])
def test_a_run_stopped_while_writing_keeps_its_replies_and_writes_the_rest(train, tmp_path, invented):
    options = {"seconds": 10, "anchors": 1} | ({"prompts_file": None} if invented else {})
    train(tmp_path / "whole", **options)
    assert train(tmp_path / "parts", stop_at=1, **options) is None
    kept = contents(tmp_path / "parts")
    assert 0 < len(stored_replies(tmp_path / "parts")) < 48
    assert train(tmp_path / "parts", **options | {"seconds": 60}).steps > 0
    assert kept.items() <= contents(tmp_path / "parts").items()
    expected, resumed = stored_replies(tmp_path / "whole"), stored_replies(tmp_path / "parts")
    assert all(resumed[number].token_ids.equal(reply.token_ids) for number, reply in expected.items())
    assert len({tuple(reply.token_ids[: reply.prompt_length].tolist()) for reply in expected.values()}) > 40


def test_more_minutes_add_replies_and_steps(train, tmp_path):
    first = train(tmp_path, seconds=10)
    assert train(tmp_path, seconds=10) == first
    longer = train(tmp_path, seconds=140, anchors=1)
    assert longer.steps > first.steps
    assert longer.reply_tokens > first.reply_tokens


def test_the_model_is_freed_before_training(train, tmp_path, monkeypatch):
    loaded, alive, load, step = [], [], ModelSource.load, Trainer.step

    def watched_load(*arguments):
        loaded.append(weakref.ref(model := load(*arguments)))
        return model

    def watched_step(*arguments):
        alive.extend(model() is not None for model in loaded)
        return step(*arguments)

    monkeypatch.setattr(ModelSource, "load", watched_load)
    monkeypatch.setattr(Trainer, "step", watched_step)
    train(tmp_path, seconds=1, anchors=1)
    assert alive == [False]


def test_a_held_out_prompt_is_never_trained_on_when_prompts_come_round_again(train, tmp_path):
    (tmp_path / "few.txt").write_text("1 one\n2 two\n3 three\n")
    train(tmp_path / "out", seconds=5, prompts_file=tmp_path / "few.txt")
    store = ReplyStore(tmp_path / "out/training/replies")
    held_out, training = (
        {tuple(reply.token_ids[: reply.prompt_length].tolist()) for reply in part}
        for part in (store.held_out, store.training)
    )
    assert (len(held_out), len(training), len(held_out | training)) == (1, 2, 3)


def test_writing_ends_at_the_limit_of_the_disk_and_training_gets_its_time(train, tmp_path, monkeypatch):
    monkeypatch.setattr(replies, "MAX_STORED_BYTES", 1)
    train(tmp_path, seconds=1)
    count = len(stored_replies(tmp_path))
    assert train(tmp_path, seconds=140, anchors=1).steps == 140 - count
    assert len(stored_replies(tmp_path)) == count


def test_a_resume_with_other_choices_is_refused_by_name(trained, train, tiny, tmp_path):
    folder, _ = trained("dspark")
    before = contents(folder)
    (tmp_path / "other.txt").write_text("one\ntwo\n")
    for changes, message in [
        ({"method": "dflash"}, "--method dspark, not dflash"),
        ({"seed": 1}, "--seed 0, not 1"),
        ({"model": tiny}, "other weights"),
        ({"prompts_file": tmp_path / "other.txt"}, "other --prompts"),
        ({"prompts_file": None}, "other --prompts"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train(folder, seconds=1, **changes)
    assert contents(folder) == before


def test_a_later_format_is_refused(trained, train):
    folder, _ = trained("dspark")
    marker = folder / "surefoot-training.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format_version": 2}))
    with pytest.raises(ConfigError, match="format_version 2, and this release reads 1"):
        train(folder, seconds=1)


@pytest.mark.parametrize("name", ["state.safetensors", "replies/000000.safetensors"])
def test_a_damaged_file_is_named_and_the_run_goes_on_without_it(trained, train, name):
    folder, _ = trained("dspark")
    path = folder / "training" / name
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=f"{name} is damaged .* Delete it"):
        train(folder, seconds=5)
    path.unlink()
    if name == "state.safetensors":  # Training begins again, so the finished drafter must first be put away.
        for file in ("config.json", "model.safetensors"):
            (folder / file).unlink()
    assert train(folder, seconds=5).steps > 0


def test_a_folder_of_other_files_is_left_alone(train, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ConfigError, match="holds files that train-drafter did not write"):
        train(tmp_path, seconds=1)
    with pytest.raises(ConfigError, match=r"Cannot use .* as a folder"):
        train(tmp_path / "config.json", seconds=1)
    assert contents(tmp_path) == {tmp_path / "config.json": b"{}"}


def test_a_folder_in_use_is_refused(train, tmp_path):
    with claimed(tmp_path), pytest.raises(ConfigError, match="Another run is training"):
        train(tmp_path, seconds=1)
