import io
import json
import os
import pty
import select
import signal
import socket
import termios
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.serving import PATIENCE_SECONDS, run_surefoot, serving, started, wait_until
from support.tiny import write_tiny_llama
from surefoot import ConfigError, SamplingParams

KEY = "open-sesame"
ESCAPES = "a\x1b]52;c;aGk=\x07\x9b2J\r\n\tb"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its replies end only at their limit."""
    model = write_tiny_llama(tmp_path_factory.mktemp("chat"), max_position_embeddings=131072, eos_token_id=None)
    (model / "generation_config.json").write_text('{"temperature": 0, "suppress_tokens": [1]}')
    with serving(model, "--served-model-name=tiny", f"--api-key={KEY}", "--enforce-eager") as server:
        yield server


@pytest.fixture
def chat(in_process, monkeypatch, capsys):
    def run(lines, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        assert in_process("chat", *arguments) == 0
        return capsys.readouterr()

    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    return run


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


def test_a_server_gives_the_conversation_that_the_model_gives_here(chat, cli_model, cli_llm):
    sampling = {"max_tokens": 8, "temperature": 2, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "seed": 5, "stop": "zz"}
    sampling |= {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.5}
    flags = [f"--{name}={value}" for name, value in sampling.items()]
    lines = ["Hi", "Hi", "/help", "/clear", "Hi", "x" * 200, "z" * 600, "y" * 200, "/etc", " /bye", "Unheard"]
    here = chat(lines, cli_model, "--enforce-eager", *flags)
    with serving(cli_model, "--enforce-eager") as server:
        there = chat(lines, "--url", server.url, *flags)
        assert server.metric("vllm:request_success_total", finished_reason="length") == here.err.count("cut off") == 6
    assert there.out == here.out
    for notices in (here.err, there.err):
        assert "/clear" in notices and notices.count("left out") == 1 and "4 oldest messages are forgotten" in notices
    first = cli_llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(**sampling))[0].outputs[0].text + "\n"
    assert here.out.startswith(first) and here.out.count(first) == 2 and not here.out.startswith(first * 2)


def test_the_key_comes_from_the_flag_or_the_environment(chat, server, monkeypatch):
    flags = ["--url", f"{server.url}/v1", "--max-tokens=3"]
    monkeypatch.setenv("OPENAI_API_KEY", KEY)  # That one is for another party.
    with pytest.raises(ConfigError, match=r"needs a valid key.*--api-key or \$VLLM_API_KEY"):
        chat(["Hi"], *flags)
    expected = chat(["Hi"], *flags, "--api-key", KEY).out
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    assert chat(["Hi"], "tiny", *flags).out == expected != "\n"
    with pytest.raises(ConfigError, match=r"status 404.*other"):
        chat(["Hi"], "other", *flags)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "Give a MODEL to load, or the --url"),
        ("--url {url}", "failed: .*refused.* Check --url"),
        ("--url {url} --dtype float32", "--dtype cannot reach a running server"),
        ("--url {url} --top-p 7", "top_p"),
        ("./absent --api-key a", "Give its --url"),
    ],
)
def test_a_chat_that_cannot_begin_says_why(chat, line, cause):
    with socket.socket() as held, pytest.raises(ValueError, match=cause):
        held.bind(("127.0.0.1", 0))
        chat(["Hi"], *line.format(url=f"http://127.0.0.1:{held.getsockname()[1]}").split())


def read_until(terminal, ending):
    shown = b""
    while not shown.endswith(ending):
        assert select.select([terminal], [], [], PATIENCE_SECONDS)[0], shown
        shown += os.read(terminal, 1)
    return shown.decode(errors="replace")


@contextmanager
def in_a_terminal(*arguments, prelude=None):
    terminal, screen = pty.openpty()
    settings = termios.tcgetattr(screen)
    streams = {"stdin": screen, "stdout": screen, "stderr": screen, "env": os.environ | {"TERM": "dumb"}}
    with started("chat", *arguments, prelude=prelude, **streams) as process:
        yield terminal, process
    assert termios.tcgetattr(screen) == settings
    os.close(terminal)
    os.close(screen)


def interrupt_two_replies(terminal, process):
    for _ in range(2):
        os.write(terminal, b"Hello\n")
        read_until(terminal, b"Hello\r\n")
        assert os.read(terminal, 1)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in read_until(terminal, b"\r\n> ")


def test_in_a_terminal_it_says_that_it_loads_and_ctrl_c_stops_only_the_reply(endless_model):
    with in_a_terminal(endless_model) as (terminal, process):
        assert read_until(terminal, b"\n") == f"Loading {endless_model} ...\r\n"
        assert "/help" in read_until(terminal, b"\n> ")
        interrupt_two_replies(terminal, process)
        time.sleep(1)  # Python's readline notices a signal only once it waits for a key.
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 130


def test_ctrl_c_stops_a_servers_reply_and_torch_is_never_loaded(server):
    without_torch = "import sys; sys.modules['torch'] = None"
    with in_a_terminal("--url", server.url, "--api-key", KEY, prelude=without_torch) as (terminal, process):
        assert "talking to tiny" in read_until(terminal, b"\n> ")
        interrupt_two_replies(terminal, process)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
        os.write(terminal, b"/cleer\n")
        assert "no command /cleer" in read_until(terminal, b"\n> ")
        os.write(terminal, b"\x04")
        assert process.wait(10) == 0


class Stranger(BaseHTTPRequestHandler):
    """Another make of server. Whatever it says has escape codes, and it can break off or refuse."""

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": ESCAPES}]}))

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        self.server.last_messages = [message["content"] for message in messages]
        if (asked := messages[-1]["content"]) == "refuse":
            return self.answer(503, json.dumps({"error": {"message": ESCAPES}}))
        choices = [{"delta": {"reasoning_content": ESCAPES}}, {"delta": {"content": ESCAPES}}]
        choices += [{"delta": {}, "finish_reason": "stop"}] * (asked != "break")
        return self.answer(200, "".join(f"data: {json.dumps({'choices': [each]})}\n\n" for each in choices))

    def answer(self, status, text):
        self.wfile.write(f"HTTP/1.0 {status} \r\n\r\n{text}".encode())


def test_a_server_cannot_steer_the_terminal_and_its_failures_lose_only_a_message(chat):
    with HTTPServer(("127.0.0.1", 0), Stranger) as stranger:
        threading.Thread(target=stranger.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{stranger.server_port}"
        with in_a_terminal("--url", url) as (terminal, process):
            shown = read_until(terminal, b"\n> ")
            for line in (b"first\n", b"refuse\n", b"break\n", b"last\n"):
                os.write(terminal, line)
                shown += read_until(terminal, b"\n> ")
            os.write(terminal, b"/bye\n")
            assert process.wait(10) == 0
        assert shown.replace("\r\n", "").replace("\t", "").isprintable()
        assert shown.count("a\\x1b]52;c;aGk=\\x07\\x9b2J\r\n\tb\r\n") == 6
        assert "status 503" in shown and "broke off" in shown
        assert stranger.last_messages == ["first", ESCAPES, "last"]
        assert chat(["first"], "--url", url).out == f"{ESCAPES}\n"
        with pytest.raises(ConfigError, match="broke off"):
            chat(["break"], "--url", url)
        stranger.shutdown()
