import fcntl
import json
import os
import re
import signal
import stat
from subprocess import PIPE

import pytest

from support.audio import saying, sound
from support.families import tiny_family
from support.families.voxtral import VOXTRAL
from support.full_disk import files_limited_to
from support.serving import started, wait_until
from surefoot import SamplingParams
from surefoot.bulk import job
from surefoot.bulk.prompt_file import PromptFile
from surefoot.bulk.reply_file import open_reply_file
from surefoot.bulk.settings import Settings
from surefoot.cli.parser import UsageError
from surefoot.config.options import EngineOptions
from surefoot.engine.core import EngineCore
from surefoot.errors import ConfigError

TEXTS = [f"Café number {number}" + " and more" * (number % 5) for number in range(12)]
# The stop strings give the replies different lengths, so they end out of order.
FLAGS = ["--seed=5", "--max-tokens=24", "--stop=a", "--stop=e"]
LIGHT = ["--max-num-seqs=2", "--cudagraph-capture-sizes=2"]


def records(data):
    return [json.loads(line) for line in data.split(b"\n")[:-1]]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def finished(in_process, cli_model, tmp_path_factory):
    """The bytes of an unbroken run."""
    folder = tmp_path_factory.mktemp("finished")
    (folder / "in.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    in_process("generate", cli_model, "--input", folder / "in.txt", "--output", folder / "out", *FLAGS, *LIGHT)
    return (folder / "out").read_bytes()


@pytest.fixture
def output(tmp_path):
    return tmp_path / "replies.jsonl"


@pytest.fixture
def answer(in_process, cli_model, tmp_path, output):
    def answer(*flags, lines=TEXTS, name="prompts.txt"):
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
        in_process("generate", cli_model, "--input", tmp_path / name, "--output", output, *FLAGS, *LIGHT, *flags)
        return output.read_bytes()

    return answer


def test_replies_are_those_of_single_requests_in_order(finished, cli_llm):
    params = [SamplingParams(seed=5 + index, max_tokens=24, stop=["a", "e"]) for index in range(len(TEXTS))]
    expected = [
        {
            "index": index,
            "input": TEXTS[index],
            "text": result.outputs[0].text,
            "finish_reason": result.outputs[0].finish_reason,
            "prompt_tokens": len(result.prompt_token_ids),
            "completion_tokens": len(result.outputs[0].token_ids),
        }
        for index, result in enumerate(cli_llm.chat([user(text) for text in TEXTS], params))
    ]
    assert [{name: record[name] for name in expected[0]} for record in records(finished)] == expected
    assert len({record["completion_tokens"] for record in expected}) > 3


def test_json_lines_take_three_forms_and_keep_their_other_fields(answer, finished):
    given = [
        TEXTS[0],
        {"prompt": TEXTS[1], "id": "a\ud800"},
        {"messages": [*user(TEXTS[2]), {"role": "assistant", "content": "The data set's own."}]},
    ]
    written = records(answer(lines=map(json.dumps, given), name="prompts.jsonl"))
    assert [record["input"] for record in written] == given
    assert [record["text"] for record in written] == [record["text"] for record in records(finished)[:3]]


def test_a_line_comes_back_as_it_was_written_inside_valid_json(answer):
    own = '{"text":"mine", "index": 1.10, "big": 1e999, "input": [-0, 1E2], "prompt": "a\u2028NaN"}'
    data = answer(lines=[own, '{"prompt": "Hi", "score": [NaN, -Infinity]}'], name="prompts.jsonl")
    first, second, _ = data.decode().split("\n")
    assert f'"index": 0, "input": {own}, "text": ' in first
    assert json.loads(second, parse_constant=pytest.fail)["input"]["score"] == [None, float("-inf")]
    assert answer(lines=[own, '{"prompt": "Hi", "score": [NaN, -Infinity]}'], name="prompts.jsonl") == data


def test_the_fields_of_a_chat_reach_the_template(answer, cli_llm):
    template = (
        "{{ mood }}{% for each in tools or [] %}{{ each.function.name }}{% endfor %}"
        "{% for each in documents or [] %}{{ each.text }}{% endfor %}"
        "{% for each in messages %}{{ each.content }};{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
    begun = [*user("Hi"), {"role": "assistant", "content": "Well"}]
    cases = {
        "clockHi;>": {"prompt": "Hi", "tools": [{"type": "function", "function": {"name": "clock"}}]},
        "factHi;>": {"messages": user("Hi"), "documents": [{"text": "fact"}]},
        "calmHi;>": {"prompt": "Hi", "chat_template_kwargs": {"mood": "calm"}},
        "Hi;Well": {"messages": begun, "continue_final_message": True},
        "Hi;Well;": {"messages": begun, "add_generation_prompt": False},
    }
    written = answer("--chat-template", template, lines=map(json.dumps, cases.values()), name="prompts.jsonl")
    for index, (text, record) in enumerate(zip(cases, records(written), strict=True)):
        token_ids = cli_llm.generate(text, SamplingParams(max_tokens=1))[0].prompt_token_ids[1:]  # Less its BOS.
        (expected,) = cli_llm.generate(token_ids, SamplingParams(seed=5 + index, max_tokens=24, stop=["a", "e"]))
        assert (record["prompt_tokens"], record["text"]) == (len(token_ids), expected.outputs[0].text)


@pytest.fixture
def at_the_first_step(monkeypatch):
    actions, step = [], EngineCore.step

    def acting(engine):
        if actions:
            actions.pop()()
        return step(engine)

    monkeypatch.setattr(EngineCore, "step", acting)
    return actions.append


@pytest.mark.parametrize("lines", [TEXTS[:3], [*TEXTS, "More"], [*TEXTS[:-1], TEXTS[-1].upper()]])
def test_an_input_that_changes_fails_the_run(answer, finished, output, tmp_path, at_the_first_step, capsys, lines):
    at_the_first_step(lambda: (tmp_path / "prompts.txt").write_text("\n".join(lines), encoding="utf-8"))
    with pytest.raises(ConfigError, match=r"prompts.txt changed while it was in use"):
        answer()
    assert finished.startswith(output.read_bytes()) and "Wrote" not in capsys.readouterr().err


def test_an_output_that_is_deleted_fails_the_run(answer, output, at_the_first_step):
    at_the_first_step(output.unlink)
    with pytest.raises(ConfigError, match="was moved or changed while it was written"):
        answer()


def test_the_output_is_as_private_as_the_input(answer, output, tmp_path, monkeypatch):
    modes, start, umask = [], EngineCore.__init__, os.umask(0o022)

    def watched(*arguments):
        modes.append(stat.S_IMODE(output.stat().st_mode))
        start(*arguments)

    monkeypatch.setattr(EngineCore, "__init__", watched)
    try:
        answer(lines=TEXTS[:1])
        (tmp_path / "prompts.txt").chmod(0o600)
        answer(lines=TEXTS[:2])
        assert stat.S_IMODE(output.stat().st_mode) == 0o600
        output.unlink()
        answer(lines=TEXTS[:1])
    finally:
        os.umask(umask)
    assert modes == [0o644, 0o644, 0o600]


def test_a_full_disk_leaves_whole_lines_that_resume(answer, finished, output, capsys):
    with files_limited_to(1000), pytest.raises(ConfigError, match=r"Cannot write .*replies.jsonl: File too large"):
        answer()
    assert output.read_bytes() == finished[: finished.rindex(b"\n", 0, 1000) + 1]
    assert answer() == finished


def test_a_cut_at_any_byte_keeps_exactly_the_whole_lines(finished, tmp_path, output):
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    prompts = list(PromptFile(tmp_path / "prompts.txt"))
    settings = Settings(EngineOptions(model="m", seed=5), {"seed": 5, "max_tokens": 24, "stop": ["a", "e"]}, False)
    for length in range(finished.index(b"\n") + 30):
        output.write_bytes(finished[:length])
        with open_reply_file(output, settings, False) as file:
            assert file.count_finished(iter(prompts)) == finished[:length].count(b"\n")
        assert output.read_bytes() == finished[:length]


@pytest.mark.parametrize("tail", [b"", b"\0" * 100])
def test_resuming_after_a_torn_line_with_other_speed_flags(answer, finished, output, tail, capsys):
    output.write_bytes(finished[: finished.index(b'"index": 7') + 3] + tail)
    assert answer("--enforce-eager", "--max-num-seqs=5") == finished
    assert "Wrote 5 replies" in capsys.readouterr().err


def test_a_finished_file_is_left_alone_and_a_longer_input_extends_it(answer, finished, output, capsys):
    output.write_bytes(finished)
    assert answer() == finished
    assert capsys.readouterr().err.endswith(f"{output} already has 12 of the 12 replies.\n")
    longer = answer(lines=[*TEXTS, "One more"])
    assert longer.startswith(finished) and records(longer)[12]["input"] == "One more"


@pytest.mark.parametrize(
    ("flags", "lines", "cause"),
    [
        (["--temperature=0.5"], TEXTS, "Line 1 .* other flags"),
        (["--dtype=bfloat16"], TEXTS, "Line 1 .* other flags"),
        (["--raw"], TEXTS, "Line 1 .* other flags"),
        ([], [TEXTS[0], "", "Another", *TEXTS[2:]], "Line 2 .* does not answer .*prompts.txt, line 3"),
        ([], TEXTS[:4], "Line 5 .* past the last prompt"),
    ],
)
def test_the_output_of_another_run_is_refused(answer, finished, output, flags, lines, cause):
    output.write_bytes(finished[:-9])
    with pytest.raises(ConfigError, match=cause):
        answer(*flags, lines=lines)
    assert output.read_bytes() == finished[:-9]


@pytest.mark.parametrize(
    "content", [b"My notes", b"My notes\n", b'{"settings": 1}', b'{"settings": "bad"}', b"\n", b"\0\0\0"]
)
def test_another_file_is_never_touched(answer, output, content):
    output.write_bytes(content)
    with pytest.raises(ConfigError, match=r"Line 1 .* was not written by this command"):
        answer()
    assert output.read_bytes() == content


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_an_output_that_is_a_link_to_the_input_is_refused(in_process, cli_model, tmp_path, output, link):
    for content in (b"Hello\n", b"Hello", b"{", b'{"settings": "", "index": 0, "prompt": "Hi"}'):
        (prompts := tmp_path / "prompts.txt").write_bytes(content)
        output.unlink(missing_ok=True)
        getattr(output, link)(prompts)
        with pytest.raises(ConfigError, match="is the file of prompts"):
            in_process("generate", cli_model, "--input", prompts, "--output", output)
        assert prompts.read_bytes() == output.read_bytes() == content


def test_line_separators_inside_a_prompt_do_not_end_a_line_on_resuming(answer, output):
    lines = [json.dumps({"prompt": f"a{mark}b"}, ensure_ascii=False) for mark in "\u2028\u2029\x85"]
    whole = answer(lines=lines, name="prompts.jsonl")
    assert [json.loads(line)["input"] for line in whole.split(b"\n")[:-1]] == [*map(json.loads, lines)]
    output.write_bytes(whole[: whole.index("\u2029".encode()) + 3])
    assert answer(lines=lines, name="prompts.jsonl") == whole


def test_a_damaged_line_a_second_run_and_a_folder_are_refused(answer, finished, output, tmp_path):
    output.write_bytes(finished.replace(b"}\n", b"\n", 1))
    with pytest.raises(ConfigError, match=r"Line 1 .* is damaged"):
        answer()
    with output.open() as holder, pytest.raises(ConfigError, match="Another run is writing"):
        fcntl.flock(holder, fcntl.LOCK_EX)
        answer()
    with pytest.raises(ConfigError, match="not a regular file"):
        answer("--output", tmp_path)
    with pytest.raises(ConfigError, match=r"Cannot write .*No such file"):
        answer("--output", tmp_path / "absent" / "replies.jsonl")


@pytest.mark.parametrize(
    ("line", "flags", "cause"),
    [
        ('{"prompt": "Hi"},', [], "not valid JSON, from ',' at column 17"),
        ('[{"prompt": "Hi"}]', [], "a JSON array"),
        ('{"prompt": "Hi", "temperature": 0}', [], "temperature would have no effect"),
        ('{"messages": []}', [], "at least one message"),
        (json.dumps({"messages": user("Hi")}), ["--raw"], "Leave out --raw"),
        ('{"prompt": "Hi", "tool_choice": "required"}', [], "tool_choice would have no effect"),
        ('{"prompt": "Hi", "documents": [{"text": "a"}]}', ["--raw"], "documents needs a chat template"),
        ('{"prompt": "Hi", "continue_final_message": true, "add_generation_prompt": true}', [], "cannot be combined"),
        (json.dumps("z" * 600), [], "maximum context length is 512"),
    ],
)
def test_a_bad_last_line_stops_the_run_before_any_reply(answer, output, line, flags, cause):
    with pytest.raises(ConfigError, match=f"prompts.jsonl, line 13: .*{cause}"):
        answer(*flags, lines=[*map(json.dumps, TEXTS), line], name="prompts.jsonl")
    assert not output.exists()


def test_no_prompts_a_table_and_half_the_flags_are_refused(answer, in_process):
    with pytest.raises(ConfigError, match="holds no prompts"):
        answer(lines=["", " "])
    with pytest.raises(ConfigError, match="is a table"):
        answer(name="prompts.CSV")
    for arguments in ([], ["--input", "a"], ["Hello", "--output", "b"]):
        with pytest.raises(UsageError, match="either PROMPT"):
            in_process("generate", "m", *arguments)


@pytest.fixture
def loads(monkeypatch):
    """For each step, how many requests the engine held."""
    held, step = [], EngineCore.step

    def watched(engine):
        held.append(engine.stats().running + engine.stats().waiting)
        return step(engine)

    monkeypatch.setattr(EngineCore, "step", watched)
    return held


def test_the_engine_is_kept_full_and_never_holds_more(answer, loads):
    answer()
    assert loads[0] == 4 and loads == sorted(loads, reverse=True)


def test_no_prompt_starts_while_too_many_replies_wait(answer, finished, loads, monkeypatch):
    monkeypatch.setattr(job, "MAX_WAITING_BYTES", 1)
    assert answer() == finished
    assert loads != sorted(loads, reverse=True)


def test_no_prompt_starts_while_too_much_audio_is_held(in_process, tmp_path, output, loads, monkeypatch):
    (source := tmp_path / "in.jsonl").write_text(6 * (json.dumps({"messages": saying(sound(0.1))}) + "\n"))
    monkeypatch.setattr(job, "MAX_FEATURE_BYTES", 2 * 80 * 20 * 4)  # Two windows.
    in_process("generate", tiny_family(VOXTRAL), "--input", source, "--output", output, *FLAGS, *LIGHT)
    assert max(loads) == 2 and len(records(output.read_bytes())) == 6


def test_ctrl_c_leaves_whole_lines_and_says_how_to_resume(endless_model, tmp_path, output):
    (tmp_path / "prompts.txt").write_text("Hello\n" * 2000)
    files = ["--input", tmp_path / "prompts.txt", "--output", output]
    with started("generate", endless_model, *files, "--max-tokens=400", *LIGHT, stdout=PIPE, stderr=PIPE) as process:
        wait_until(lambda: process.poll() is not None or (output.exists() and output.stat().st_size))
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 130
        assert re.search(rb"Stopped. The same command resumes .*\n\Z", process.stderr.read())
    written = output.read_bytes()
    assert written.endswith(b"\n")
    assert [record["index"] for record in records(written)] == list(range(written.count(b"\n")))
