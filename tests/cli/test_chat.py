import os
import pty
import select
import signal
import termios
import time
from subprocess import PIPE

import pytest

from support.serving import PATIENCE_SECONDS, run_surefoot, started
from support.tiny import write_tiny_llama
from surefoot import SamplingParams


def test_turns_from_a_pipe_go_on_past_the_end_of_the_context(cli_llm, tmp_path):
    (write_tiny_llama(tmp_path) / "generation_config.json").write_text('{"temperature": 0, "max_new_tokens": 8}')
    system = {"role": "system", "content": "Be brief."}

    def exchange(history, text):
        messages = [*history, {"role": "user", "content": text}]
        (result,) = cli_llm.chat([system, *messages], SamplingParams(temperature=0, max_tokens=8))
        return [*messages, {"role": "assistant", "content": result.outputs[0].text}]

    # The third line fits only once the first exchange is forgotten.
    first, second, third = "x" * 200, "and then?", "y" * 100
    before = exchange(exchange([], first), second)
    replies = [message["content"] for message in before[1::2] + exchange(before[2:], third)[-1:]]

    lines = [first, "", "z" * 600, second + "\r", third]
    done = run_surefoot("chat", tmp_path, "--system", system["content"], stdin="\n".join(lines))
    assert (done.returncode, done.stdout) == (0, "".join(f"{reply}\n" for reply in replies))
    assert done.stderr.count("That message was left out") == 1
    assert done.stderr.count("its 2 oldest messages are forgotten") == 1


def read_until(terminal, ending):
    shown = b""
    while not shown.endswith(ending):
        assert select.select([terminal], [], [], PATIENCE_SECONDS)[0], shown
        shown += os.read(terminal, 1)


@pytest.mark.parametrize(("leave", "status"), [("Ctrl-D", 0), ("Ctrl-C", 130)])
def test_in_a_terminal_ctrl_c_stops_only_the_reply(endless_model, monkeypatch, leave, status):
    monkeypatch.setenv("TERM", "dumb")
    terminal, screen = pty.openpty()
    settings = termios.tcgetattr(screen)
    with started("chat", endless_model, stdin=screen, stdout=screen, stderr=PIPE) as process:
        read_until(terminal, b"> ")
        for _ in range(2):
            os.write(terminal, b"Hello\n")
            read_until(terminal, b"Hello\r\n")
            assert os.read(terminal, 1)
            process.send_signal(signal.SIGINT)
            read_until(terminal, b"\r\n> ")
        if leave == "Ctrl-D":
            os.write(terminal, b"\x04")
        else:
            time.sleep(1)  # Python's readline notices a signal only once it waits for a key.
            process.send_signal(signal.SIGINT)
        assert process.wait(10) == status
        assert b"Traceback" not in process.stderr.read()
    assert termios.tcgetattr(screen) == settings
    os.close(terminal)
    os.close(screen)
