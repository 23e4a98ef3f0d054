"""What a run may do to its folder, and which runs may resume there. Do not update the stored markers."""

import itertools
import json
import os
import shutil
import stat
from functools import partial

import pytest

from support.fixed_model import CHANGES, edit_json, write_fixed_model
from support.full_disk import files_limited_to
from surefoot import LLM
from surefoot.errors import ConfigError
from surefoot.training import run, writing
from surefoot.training.storage import write_together

RECIPE = {"format_version": 1, "method": "dspark", "num_speculative_tokens": 3, "layers": 2, "seed": 0}
MARKER_OF_0_2 = RECIPE | {
    "model_digest": "3d5e57ca5173b7f05bccf1b55e07a5c942c8a9b4772451bc39bff1d90ff30a12",
    "prompts_digest": "1fc3a319a1f289ea3a6b8bd38d573b626cba891fd805135b4ffacf20127be455",
}
MARKER = RECIPE | {
    "prompt_lines_digest": "0f677b911b694a13608d7df351dc57c4e219cefb75ce3a9c0ec0682fabd60639",
    "weights_digest": "0141c8ec901dec978481ab0c9653a929ec8f2d945d65be60da733ccefb5f7907",
    "config_digest": "e62942e3382d8de08079f4771f05b61d4ddeecb9a249c260b50d315e26246a78",
    "tokenizer_digest": "c753353c6e941651a20392bbfe9fa5bf7ad9e8c67be641b79d6423574ada2263",
    "chat_template_digest": "2ce00ee55f2a7331aacd3585f7580f2fea36f18304656fb7d49c155fb863e30a",
}


@pytest.fixture
def model(tmp_path):
    return write_fixed_model(tmp_path / "model")


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo\nthree\n")
    (tmp_path / "prompts.txt").chmod(0o644)
    return tmp_path / "prompts.txt"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "drafter"


@pytest.fixture
def go(train, model, prompts, output, monkeypatch):
    monkeypatch.setattr(writing, "REQUESTS_AT_ONCE", 3)
    monkeypatch.setattr(run, "REQUESTS_AT_ONCE", 3)

    def go(seconds=3, model=model, **options):
        return train(output, seconds=seconds, model=model, prompts_file=prompts, anchors=1, **options)

    return go


def begin(output, marker):
    output.mkdir()
    (output / "surefoot-training.json").write_text(json.dumps(marker))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_of_0_2_resumes_and_is_compared_by_content_from_then_on(go, model, prompts, output, tmp_path):
    begin(output, MARKER_OF_0_2 | {"model": str(model)})
    prompts.write_text("one\ntwo\nfour\n")
    with pytest.raises(ConfigError, match="other --prompts"):
        go()
    prompts.write_text("one\ntwo\nthree\n")
    first = go()
    assert json.loads((output / "surefoot-training.json").read_text()) == MARKER
    assert go(5, model.rename(tmp_path / "moved")).steps > first.steps > 0


def test_a_run_of_0_2_resumes_though_its_prompts_have_fields_that_it_ignored(go, model, prompts, output):
    begin(output, MARKER_OF_0_2 | {"model": str(model)})
    begun = [{"role": "user", "content": "two"}, {"role": "assistant", "content": "tw"}]
    records = [{"prompt": "one", "seed": 1}, {"messages": begun, "continue_final_message": True}, "three"]
    prompts.write_text("\n".join(map(json.dumps, records)))
    assert go().steps > 0


@pytest.mark.parametrize("words", CHANGES)
def test_a_change_to_the_target_is_refused_by_name(go, model, output, words):
    begin(output, MARKER)
    before = contents(output)
    CHANGES[words](model)
    with pytest.raises(ConfigError, match=f"was started with {words}"):
        go()
    assert contents(output) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda output: shutil.rmtree(output / "training"), "the state to resume from is gone"),
        (lambda output: (output / "training/state.safetensors").unlink(), "the state to resume from is gone"),
        (lambda output: edit_json(output / "config.json", note="mine"), "config.json, and it was changed"),
        (lambda output: (output / "model.safetensors").write_text("mine"), "safetensors, and it was changed"),
    ],
)
def test_a_drafter_that_the_state_does_not_lead_on_from_is_never_overwritten(go, output, change, cause):
    go()
    change(output)
    before = contents(output)
    with pytest.raises(ConfigError, match=f"would overwrite .*{cause}"):
        go(5)
    assert contents(output) == before


class Killed(BaseException):
    pass


def kill_when(patch, is_time):
    """It is asked before each change to a folder. From its first yes on none is made, so no clean-up runs either."""
    dead = False

    def change(real, *arguments, **options):
        nonlocal dead
        if dead := dead or is_time():
            raise Killed
        return real(*arguments, **options)

    for name in ("replace", "link", "symlink", "unlink", "mkdir", "rmdir"):
        patch.setattr(os, name, partial(change, getattr(os, name)))


@pytest.mark.parametrize("old", [{}, {"config": b"1", "weights": b"1"}, {"config": b"2", "weights": b"1"}])
def test_a_kill_at_any_moment_leaves_the_old_files_or_the_new(tmp_path, old):
    new, later, seen = {"config": b"2", "weights": b"2"}, {"config": b"3", "weights": b"3"}, []
    for moment in itertools.count():
        (folder := tmp_path / str(moment)).mkdir()
        for name, data in old.items():
            (folder / name).write_bytes(data)
        try:
            with pytest.MonkeyPatch.context() as patch:
                kill_when(patch, itertools.chain([False] * moment, [True]).__next__)
                write_together(folder, new)
            break
        except Killed:
            seen.append({name: (folder / name).read_bytes() for name in new if (folder / "weights").exists()})
        write_together(folder, later)
        assert {path.name: path.is_symlink() or path.read_bytes() for path in folder.iterdir()} == later
    assert seen == [old] * seen.count(old) + [new] * seen.count(new) and seen[0] == old and seen[-1] == new


@pytest.mark.parametrize("size", [8, 16])
def test_a_drafter_killed_while_its_vocabulary_changes_loads_and_resumes(go, model, output, monkeypatch, size):
    go(draft_vocab_size=8)
    config = output / "config.json"

    def write_until_killed(*arguments):
        with monkeypatch.context() as patch:
            kill_when(patch, lambda: config.is_symlink() and json.loads(config.read_text())["draft_vocab_size"] == size)
            write_together(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(run, "write_together", write_until_killed)
        go(draft_vocab_size=16)
    LLM(model, speculative_config={"method": "dspark", "model": output}, max_num_seqs=1, enforce_eager=True).close()
    go(draft_vocab_size=16)
    assert not [path for path in output.rglob("*") if path.is_symlink() or path.suffix == ".partial"]


def test_all_that_comes_from_private_prompts_is_private_from_the_start(go, prompts, output, monkeypatch):
    def modes():
        return {stat.S_IMODE(path.stat().st_mode) for path in contents(output)}

    created, fsync, umask = set(), os.fsync, os.umask(0o022)
    monkeypatch.setattr(os, "fsync", lambda file: created.add(stat.S_IMODE(os.fstat(file).st_mode)) or fsync(file))
    try:
        go()
        assert modes() == created == {0o644}
        created.clear()
        prompts.chmod(0o640)
        go(12)
        assert modes() == created == {0o600}
    finally:
        assert os.umask(umask) == 0o022


def test_a_full_disk_leaves_whole_files_and_the_run_resumes(go, output):
    first, before = go(), contents(output)
    with files_limited_to(100_000), pytest.raises(ConfigError, match=r"Cannot write .*state.safetensors: File too"):
        go(5)
    assert contents(output) == before
    assert go(5).steps > first.steps
