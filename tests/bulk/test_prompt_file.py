import json
import logging
import os
import threading
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surefoot.bulk import prompt_file
from surefoot.bulk.prompt_file import PromptFile, strict_json
from surefoot.errors import ConfigError

HI = [{"role": "user", "content": "Hi"}]
BEGUN = [*HI, {"role": "assistant", "content": "Well,"}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prompts.jsonl"


def only_prompt(path, record):
    path.write_text("\n" + (record if isinstance(record, str) else json.dumps(record)))
    (prompt,) = PromptFile(path)
    return prompt


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "Other", "messages": HI}, "both prompt and messages"),
        ({"prompt": "Well,", "messages": BEGUN}, "both prompt and messages"),
        ('{"prompt": "One", "prompt": "Two"}', "the key 'prompt' twice"),
        ('{"messages": [{"role": "user", "content": "a", "content": "b"}]}', "the key 'content' twice"),
        ({"prompt": "Hi", "system": "Be brief."}, "system would have no effect. Put it in messages"),
        ({"prompt": "Hi", "images": ["cat.png"]}, "images would have no effect"),
        ({"prompt": "Hi", "prompt_token_ids": [1]}, "prompt_token_ids would have no effect"),
        ({"prompt": "Hi", "reasoning_effort": "low"}, "Put it in chat_template_kwargs"),
        ({"prompt": "Hi", "documents": ["a text"]}, "documents must be a list of objects"),
        ({"prompt": "Hi", "tools": "[{}]"}, "tools must be a list of objects"),
        ({"prompt": "Hi", "continue_final_message": "yes"}, "must be true or false"),
        ({"prompt": "Hi", "tools": [{}], "chat_template_kwargs": {"tools": []}}, "tools is given both"),
    ],
)
def test_what_would_be_dropped_is_refused_by_its_number(path, record, cause):
    with pytest.raises(ConfigError, match=f"line 2: .*{cause}"):
        only_prompt(path, record)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'{"question": "why"}', "holds no prompt"),
        (b'{"prompt": " "}', "holds no prompt"),
        (b"12", "holds no prompt"),
        (b'"caf\xe9"', "not Unicode text"),
        (b'"a\0b"', "NUL"),
    ],
)
def test_a_bad_line_is_reported_by_its_number(path, line, cause):
    path.write_bytes(b'"fine"\r\n\r\n' + line + b'\r\n"also fine"')
    with pytest.raises(ConfigError, match=f"prompts.jsonl, line 3: .*{cause}"):
        list(PromptFile(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding):
    texts = ['"Café" means what?', "A line\u2028separator", "{x} is a set"]
    as_json = [json.dumps({"prompt": text}, ensure_ascii=False) for text in texts]
    for lines, line_end in product([texts, as_json], ["\n", "\r\n", "\r", "\r\r\n", " \n\n"]):
        (tmp_path / "prompts").write_bytes(line_end.join(["", *lines, "  ", ""]).encode(encoding))
        assert [prompt.content for prompt in PromptFile(tmp_path / "prompts")] == texts


def test_empty_cells_usual_values_and_a_repeated_first_message_drop_nothing(path):
    cells = {"tools": None, "images": [], "system": "", "seed": float("nan"), "tool_choice": "auto", "model": "other"}
    prompt = only_prompt(path, {"prompt": "Hi", "messages": BEGUN, "add_generation_prompt": True, **cells})
    assert (prompt.content, prompt.chat_fields, prompt.sampling_fields) == (HI, {}, ())


def test_a_command_that_samples_in_its_own_way_says_once_what_it_ignores(path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("surefoot"), "propagate", True)
    path.write_text('{"prompt": "a", "seed": 0}\n{"prompt": "b", "seed": 1, "max_tokens": 5}')
    assert len(list(PromptFile(path).read_once())) == 2
    assert caplog.messages == [f"No effect, as only the prompts of {path} are used: seed, max_tokens."]


@settings(deadline=None, max_examples=60)
@given(st.lists(st.floats() | st.lists(st.sampled_from(['"', "\\", "NaN", "Infinity", "é"])).map("".join)))
def test_only_what_is_not_json_is_respelled(values):
    read = json.loads(strict_json(json.dumps(values)), parse_constant=pytest.fail)
    assert read == [value if value == value else None for value in values]


EDITS = {
    "shortened": lambda data: data[:1000],
    "cut at a chunk's end": lambda data: data[:1024],
    "changed": lambda data: data.replace(b"0150", b"9999"),
    "grown": lambda data: data + b"0200\n",
    "emptied": lambda data: b"",
}


@pytest.mark.parametrize("edit", EDITS)
def test_no_prompt_of_a_changed_file_is_ever_given(tmp_path, monkeypatch, edit):
    monkeypatch.setattr(prompt_file, "CHUNK_BYTES", 64)
    texts = [f"{number:04}-xy" for number in range(200)]
    (path := tmp_path / "prompts.txt").write_text("".join(f"{text}\n" for text in texts))
    file, seen = PromptFile(path), []
    assert [prompt.content for prompt in file] == texts
    path.write_bytes(data := path.read_bytes())  # Saved again, and the same.
    file.check_unchanged()
    path.write_bytes(EDITS[edit](data))
    with pytest.raises(ConfigError, match="changed while it was in use"):
        seen.extend(prompt.content for prompt in file)
    assert seen == texts[: len(seen)]


def test_a_file_that_is_read_once_may_not_change_meanwhile_and_may_be_a_pipe(path, tmp_path):
    path.write_text('"a"\n"b"\n')
    prompts = PromptFile(path, 1 << 20).read_once()
    next(prompts)
    path.write_text('"a"\n')
    with pytest.raises(ConfigError, match="changed while it was in use"):
        list(prompts)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["a\nb\n"], daemon=True).start()
    assert [prompt.content for prompt in PromptFile(pipe, 1 << 20).read_once()] == ["a", "b"]


def test_the_limit_of_nesting(path):
    lines = ['{"prompt": "Hi", "id": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}" for depth in (64, 65, 100_000)]
    assert only_prompt(path, lines[0]).content == "Hi"
    for line in lines[1:]:
        with pytest.raises(ConfigError, match="line 2: It is nested more than 64 levels"):
            only_prompt(path, line)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_joined_files_are_read_and_one_cut_in_a_character_is_refused(path, encoding):
    path.write_bytes(data := '"你好"\r\n'.encode(encoding) * 2)
    assert [prompt.content for prompt in PromptFile(path)] == ["你好", "你好"]
    path.write_bytes(data[:5])
    with pytest.raises(ConfigError, match=r"prompts.jsonl.* is not Unicode text"):
        list(PromptFile(path))


def test_the_limits_of_a_line_and_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_file, "MAX_LINE_CHARS", 1 << 19)
    (path := tmp_path / "prompts.txt").write_text("a" * (1 << 19) + "\n" + "b" * ((1 << 19) - 1))
    assert len(list(PromptFile(path, 1 << 20))) == 2
    path.write_text("a" * (1 << 19) + "\n" + "b" * (1 << 19))
    with pytest.raises(ConfigError, match="over the limit of 1 MiB"):
        next(iter(PromptFile(path, 1 << 20)))
    path.write_text("a" * ((1 << 19) + 1) + "\n")
    with pytest.raises(ConfigError, match="line 1: It is over the limit of 524,288 characters"):
        list(PromptFile(path))
