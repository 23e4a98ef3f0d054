"""Outputs that users hold must keep resuming, with the model that began them and no other. Do not update these."""

import hashlib
import json

import pytest

from support.fixed_model import CHANGES, edit_json, write_fixed_model
from support.tiny import SMOLLM
from surefoot.bulk.settings import Settings
from surefoot.config.options import EngineOptions
from surefoot.errors import ConfigError

PROMPTS = """\
{"prompt": "one", "id": 1.10, "big": 1e999, "gap": NaN}
{"messages": [{"role": "user", "content": "two"}]}
"three"
"""
SETTINGS = "88a6076f.0141c8ec.e62942e3.c753353c.2ce00ee5.6a366be7.48"
REST = '"finish_reason": "length", "prompt_tokens": %d, "completion_tokens": 4}\n'


def lines(settings, first, second):
    return [
        f'{{"settings": "{settings}", "index": 0, "input": {first}, "text": "eayi", ' + REST % 4,
        f'{{"settings": "{settings}", "index": 1, "input": {second}, "text": "pkch", ' + REST % 4,
        f'{{"settings": "{settings}", "index": 2, "input": "three", "text": "itvo", ' + REST % 6,
    ]


LINES = lines(SETTINGS, '{"prompt": "one", "id": 1.10, "big": 1e999, "gap": null}', PROMPTS.splitlines()[1])


def settings_of_0_2(model):
    asked = (
        '[{"max_model_len": 48, "model": %s}, {"max_tokens": 4, "seed": null, "stop": null, "temperature": 0.0}, false]'
    )
    return hashlib.sha256(asked.replace("%s", json.dumps(str(model))).encode()).hexdigest()[:12]


def lines_of_0_2(model):
    first = '{"big": Infinity, "gap": NaN, "id": 1.1, "prompt": "one"}'
    return lines(settings_of_0_2(model), first, '{"messages": [{"content": "two", "role": "user"}]}')


@pytest.fixture
def model(tmp_path):
    return write_fixed_model(tmp_path / "model")


@pytest.fixture
def resume(in_process, tmp_path):
    def resume(model, written, *flags, prompts=PROMPTS):
        source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_text(prompts)
        output.write_text("".join(written))
        usual = ["--temperature=0", "--max-tokens=4", "--max-model-len=48", "--max-num-seqs=2", "--enforce-eager"]
        try:
            in_process("generate", model, "--input", source, "--output", output, *usual, *flags)
        except ConfigError:
            assert output.read_text() == "".join(written)
            raise
        return output.read_text().splitlines(keepends=True)

    return resume


def test_the_same_content_resumes_wherever_it_lies_and_however_it_was_saved(resume, model, tmp_path):
    edit_json(model / "config.json", transformers_version="9.0", _name_or_path="elsewhere")
    edit_json(model / "generation_config.json", temperature=0.3)  # The flag overrides it.
    template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
    respelled = PROMPTS.replace('"prompt": "one", "id": 1.10', '"id":1.10,"prompt":"\\u006fne"')
    assert resume(model, LINES[:1], "--tokenizer", model, "--chat-template", template, prompts=respelled) == LINES


@pytest.mark.parametrize(
    ("words", "change"),
    [
        *CHANGES.items(),
        ("other sampling defaults", lambda model: edit_json(model / "generation_config.json", top_k=6)),
        ("other sampling defaults", lambda model: edit_json(model / "generation_config.json", suppress_tokens=[3])),
        ("other .* end tokens", lambda model: edit_json(model / "generation_config.json", eos_token_id=30)),
    ],
)
def test_a_change_to_the_model_is_refused_by_name(resume, model, words, change):
    change(model)
    with pytest.raises(ConfigError, match=rf"Line 1 of \S+ was made with {words}(?!.* and .*It was left)"):
        resume(model, [LINES[0], LINES[1][:90]])


def test_a_finished_file_of_other_weights_is_not_passed_off_as_this_runs(resume, model):
    CHANGES["other weights"](model)
    with pytest.raises(ConfigError, match="other weights"):
        resume(model, LINES)


def test_the_room_for_a_reply_counts_and_not_how_it_came_about(resume, model):
    small_cache = ["--max-model-len=auto", "--num-gpu-blocks-override"]
    with pytest.raises(ConfigError, match="a --max-model-len of 48, where it is now 32"):
        resume(model, LINES[:1], *small_cache, 2)
    assert resume(model, LINES[:1], *small_cache, 3) == LINES


def test_an_id_that_is_now_spelled_otherwise_is_another_id(resume, model):
    with pytest.raises(ConfigError, match=r"Line 1 .* does not answer"):
        resume(model, LINES[:1], prompts=PROMPTS.replace("1.10", "1.1"))


def test_an_output_of_0_2_resumes_and_is_compared_by_content_from_then_on(resume, model, tmp_path):
    old = lines_of_0_2(model)
    mixed = resume(model, [old[0], old[1][:70]])
    assert mixed == [old[0], *LINES[1:]]
    moved = model.rename(tmp_path / "moved")
    with pytest.raises(ConfigError, match="another name or path"):
        resume(moved, old[:2])
    assert resume(moved, mixed[:2]) == mixed
    with pytest.raises(ConfigError, match=r"Line 2 .* other settings than the line before"):
        resume(moved, [LINES[0], old[1]])
    CHANGES["other weights"](moved)
    with pytest.raises(ConfigError, match=r"Line 2 .* other weights"):
        resume(moved, mixed[:2])


def test_the_digest_that_0_2_gave_a_hub_model():
    assert (
        Settings(EngineOptions(model=SMOLLM, seed=1), {"seed": 1, "max_tokens": 12}, False).differences("86cdd5d5a9d3")
        == []
    )
    assert Settings(EngineOptions(model=SMOLLM, seed=1), {"seed": 1}, False).differences("86cdd5d5a9d3")


def test_a_reply_for_which_0_2_ignored_the_documents_is_not_kept(resume, model):
    record = '{"documents": [{"text": "four"}], "prompt": "one"}'
    with pytest.raises(ConfigError, match=r"Line 1 .* without its prompt's documents"):
        resume(model, lines(settings_of_0_2(model), record, "")[:1], prompts=record)
