import json
import re
import signal
from subprocess import PIPE

import pytest

from support.blank import write_blank_model
from support.fixed_model import edit_json, write_fixed_model
from support.serving import run_surefoot, started
from surefoot import SamplingParams
from surefoot.tokenizer.tokenizer import Tokenizer

LIST_WEB_IMPORTS = """
import atexit, sys
atexit.register(lambda: sys.stdout.writelines({"fastapi", "uvicorn", "prometheus_client"} & set(sys.modules)))
"""


def test_it_prints_only_the_reply_and_imports_no_web_package(cli_model, cli_llm):
    params = SamplingParams(max_tokens=30, temperature=0.9, top_p=0.95, top_k=40, min_p=0.01, seed=5)
    (expected,) = cli_llm.chat([{"role": "user", "content": "Hello"}], params)
    (reply,) = expected.outputs
    flags = ["--max-tokens=30", "--temperature=0.9", "--top-p=0.95", "--top_k=40", "--min-p=0.01", "--seed=5"]
    done = run_surefoot("generate", cli_model, "Hello", *flags, prelude=LIST_WEB_IMPORTS)
    assert (done.returncode, done.stdout) == (0, reply.text + "\n")
    assert "target: captured" in done.stderr
    assert re.fullmatch(
        rf"{len(expected.prompt_token_ids)} prompt tokens, {len(reply.token_ids)} generated.* tokens/s; "
        r"target steps: [1-9]\d* full, 0 piecewise, 0 eager; lookup: (not )?in use.*",
        done.stderr.splitlines()[-1],
    )


def test_raw_with_a_stop_string_and_a_drafter(cli_model, cli_llm):
    text = cli_llm.generate("Hello", SamplingParams(temperature=0, max_tokens=60))[0].outputs[0].text
    stop = re.findall("[a-z]{2}", text)[-1]
    drafter = [f"-sc.model={cli_model}", "-sc.num_speculative_tokens=1", "-sc.enable_adaptive_verification=false"]
    done = run_surefoot("generate", cli_model, "Hello", "--raw", "--temperature=0", "--stop", stop, *drafter)
    assert (done.returncode, done.stdout) == (0, text.partition(stop)[0] + "\n")
    assert re.search(r"; drafter steps: .*; draft_model drafter: in use, mean acceptance length 2\.00\n\Z", done.stderr)


def test_the_reasoning_of_a_family_that_marks_its_content_is_split_off(tmp_path, capsys, in_process):
    model = write_blank_model(tmp_path / "model")
    ids = Tokenizer.open(str(model)).encode("H<channel|>Y", False)
    in_turn = {"sequence_bias": [[[token], 1 - place / 16] for place, token in enumerate(ids)], "repetition_penalty": 9}
    (model / "generation_config.json").write_text(json.dumps(in_turn))
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    template += "{{ '<|tool_call>call:probe' if tools }}<|channel>thought\n"
    command = [
        "generate",
        str(model),
        "--chat-template",
        template,
        "--temperature=0",
        "--max-tokens=3",
        "--enforce-eager",
    ]
    assert in_process(*command, "Q") == 0
    printed = capsys.readouterr()
    assert printed.out == "Y\n" and "H" in printed.err.splitlines()
    (prompts := tmp_path / "prompts.txt").write_text("Q")
    assert in_process(*command, "--input", str(prompts), "--output", str(replies := tmp_path / "replies.jsonl")) == 0
    assert json.loads(replies.read_text()).items() >= {"text": "Y", "reasoning": "H"}.items()


def test_a_closed_pipe_ends_it_quietly(endless_model):
    with started("generate", endless_model, "Hello", stdout=PIPE, stderr=PIPE) as process:
        assert process.stdout.read(1)
        process.stdout.close()
        assert process.wait(10) == 1
        assert [line for line in process.stderr if b" INFO " not in line] == []


def test_ctrl_c_during_the_reply(endless_model):
    with started("generate", endless_model, "Hello", stdout=PIPE, stderr=PIPE) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(5) == 130
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_torch_is_imported(cli_model, number):
    announce = "import sys; sys.addaudithook(lambda e, a: e == 'import' and a[0] == 'torch._C' and print(flush=True))"
    with started("generate", cli_model, "Hello", prelude=announce, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdout.read(1)
        process.send_signal(number)
        assert process.wait(10) == 128 + number
        assert process.stderr.read().decode() == f"Stopped by {number.name}.\n"


def test_the_checkpoints_defaults_apply_until_a_flag_replaces_them(in_process, tmp_path, capsys):
    model = write_fixed_model(tmp_path / "model")
    edit_json(model / "generation_config.json", do_sample=False, stop_strings=["y"])
    for flags, reply in [([], "ea\n"), (["--stop=i"], "eay\n")]:  # The greedy reply is "eayi".
        in_process("generate", model, "one", "--max-tokens=4", "--max-num-seqs=1", "--enforce-eager", *flags)
        assert capsys.readouterr().out == reply
