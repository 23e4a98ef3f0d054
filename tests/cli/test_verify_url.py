"""`verify --url` against a real server, directly and through a proxy that plants a fault or hides a feature."""

import json
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import fields
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors.torch import load_file, save_file

from support.serving import run_surefoot, serving
from support.tiny import write_tiny_llama
from surefoot.cli.parser import UsageError
from surefoot.verify import local

KEY = "open-sesame"
CHECKS = ["repeat", "streaming", "load", "prefix cache", "rescoring", "drafts"]
LIGHT = ["--served-model-name=tiny", "--max-num-seqs=8", "--max-num-batched-tokens=128", "--threads=1"]
FIXED_DRAFTS = ["-sc.num_speculative_tokens=2", "-sc.enable_adaptive_verification=false"]
# A tiny model would finish a reply before the next request has been read.
SLOW_STEPS = """
import time
from surefoot.engine.core import EngineCore

def step(self, *arguments, real=EngineCore.step):
    time.sleep(0.002)
    return real(self, *arguments)

EngineCore.step = step
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Greedy, it repeats its last token, so a drafter must be right. Its logprobs depend on the whole context."""
    folder = write_tiny_llama(tmp_path_factory.mktemp("repeater"), tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    scales = {"o_proj": 0.05, "down_proj": 0.02, "model.norm": 0.3}
    scaled = {name: tensors[name] * scale for name in tensors for part, scale in scales.items() if part in name}
    save_file({name: tensor.clone() for name, tensor in (tensors | scaled).items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serving(
        model, *LIGHT, f"--api-key={KEY}", "-sc.method=ngram", *FIXED_DRAFTS, core_prelude=SLOW_STEPS
    ) as server:
        yield server


class Proxy(BaseHTTPRequestHandler):
    """Passes requests on, and streams as they come. A subclass changes what it likes."""

    upstream_port = None
    turn = nullcontext()
    open_requests = None

    def change_request(self):
        """May return a status and a body, to answer by itself."""

    def change_chunk(self, chunk):
        for choice in chunk["choices"]:
            self.change_choice(choice, chunk)

    def change_choice(self, choice, chunk):
        pass

    def change_metrics(self, text):
        return text

    def do_GET(self):
        length = int(self.headers.get("Content-Length", 0))
        self.body = json.loads(self.rfile.read(length)) if length else {}
        self.open_requests.add(self)
        with self.turn, suppress(ConnectionError):
            if own := self.change_request():
                self.begin(own[0])
                self.wfile.writelines([own[1]] if isinstance(own[1], bytes) else own[1])
            else:
                self.pass_on()
            self.open_requests.discard(self)

    do_POST = do_GET

    def pass_on(self):
        upstream = HTTPConnection("127.0.0.1", self.upstream_port)
        headers = {name: value for name, value in self.headers.items() if name in ("Authorization", "Content-Type")}
        upstream.request(self.command, self.path, json.dumps(self.body).encode() if self.body else None, headers)
        with upstream.getresponse() as response:
            self.begin(response.status)
            if self.path == "/metrics":
                self.wfile.write(self.change_metrics(response.read().decode()).encode())
            for line in response:
                if b'"choices"' in line:
                    self.change_chunk(chunk := json.loads(line.removeprefix(b"data: ")))
                    line = b"data: " * line.startswith(b"data: ") + json.dumps(chunk).encode() + b"\n"
                self.wfile.write(line)
        upstream.close()

    def begin(self, status):
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def proxying(server, kind):
    handler = type("Handler", (kind,), {"upstream_port": server.http.base_url.port, "open_requests": set()})
    listener = type("Listener", (ThreadingHTTPServer,), {"request_queue_size": 32})
    with listener(("127.0.0.1", 0), handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


@pytest.fixture
def verify(in_process, server, capsys, monkeypatch):
    """Gives the status, and what was printed."""
    monkeypatch.setenv("COLUMNS", "400")

    def run(kind, *flags):
        with proxying(server, kind) as url:
            return in_process("verify", "--url", url, "--api-key", KEY, *flags), *capsys.readouterr()

    return run


def by_name(output):
    return {check["name"]: check for check in json.loads(output)["paths"]}


def nudge(choice, position=0):
    """By the last bit of a float32, more or less."""
    if choice.get("logprobs") and len(logprobs := choice["logprobs"]["token_logprobs"]) > position:
        logprobs[position] = logprobs[position] and logprobs[position] * (1 + 2**-22)


def test_surefoot_passes_every_check_in_full_and_no_torch_is_loaded(server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    done = run_surefoot(
        "verify", "--url", f"{server.url}/v1", "--json", prelude="import sys; sys.modules['torch'] = None"
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["passed"], result["same"], result["first_difference"]) == (0, True, True, None)
    assert [(check["name"], check["ran"], check["limits"]) for check in result["paths"]] == [
        (name, True, []) for name in CHECKS
    ]
    assert result["replies"] >= 40 and result["mean_acceptance_length"] > 2.5
    assert server.metric("vllm:prefix_cache_hits_total") > 500
    assert {each.name for each in fields(local.Verdict)} <= result.keys()
    assert {each.name for each in fields(local.PathVerdict)} <= result["paths"][0].keys()


class VariesWithLoad(Proxy):
    def change_choice(self, choice, chunk):
        if self.body.get("stream") and len(self.open_requests) > 2:
            nudge(choice)


class VariesWithTheCache(Proxy):
    def change_choice(self, choice, chunk):
        if not self.body.get("stream") and chunk["usage"]["prompt_tokens_details"]["cached_tokens"]:
            nudge(choice, 3)


class AcceptsNoDraft(Proxy):
    def change_metrics(self, text):
        return re.sub(r"(?m)^(vllm:spec_decode_num_accepted_tokens_total\S+) .*", r"\1 0", text)


def faults(result):
    """The checks that failed, with the kind of their difference."""
    status, output, _ = result
    failed = [check for check in by_name(output).values() if check["failed"]]
    assert status == 1 and KEY not in output and all(check["commands"] for check in failed)
    return {check["name"]: (check["first_difference"] or {}).get("kind") for check in failed}


def test_load_and_drafts_fail_by_their_own_faults(verify):
    class Both(VariesWithLoad, AcceptsNoDraft):
        pass

    assert faults(verify(Both, "--json")) == {"load": "logprobs", "drafts": None}


def test_streaming_and_rescoring_fail_by_their_own_faults(verify):
    class Both(Proxy):
        def change_choice(self, choice, chunk):
            if self.body.get("stream") and choice["finish_reason"]:
                choice["text"] += "!"
            if self.body.get("echo"):
                choice["logprobs"]["token_logprobs"][-2] -= 0.25

    result = verify(Both, "--json")
    assert faults(result) == {"streaming": "text", "rescoring": "logprobs"}
    check = by_name(result[1])["rescoring"]
    assert (check["first_difference"]["position"], check["largest_logprob_difference"]) == (31, 0.25)
    assert {each.name for each in fields(local.Difference)} <= check["first_difference"].keys()


def test_the_printed_requests_show_the_fault_when_pasted(in_process, server, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setenv("COLUMNS", "400")
    with proxying(server, VariesWithTheCache) as url:
        status, output = in_process("verify", "--url", url), capsys.readouterr().out
        commands = "\n".join(re.findall(r"(?m)^curl .*", output))
        pasted = subprocess.run(["sh", "-c", commands], capture_output=True, check=True, timeout=60).stdout
    assert status == 1 and KEY not in output
    assert re.findall(r"\| (\w[\w ]*?) +\| [A-Z]+ DIFFER", output) == ["prefix cache"]
    shown = re.search(r"prefix cache, reply 0: token 3 is .*? logprob (\S+)\), where .* logprob (\S+)\)", output)
    cold, warm = (json.loads(line)["choices"][0]["logprobs"]["token_logprobs"][3] for line in pasted.splitlines())
    assert warm != cold and (str(warm), str(cold)) == shown.groups()


def test_a_changing_token_is_shown_as_text_and_other_checks_are_not_blamed(verify):
    class VariesOnARepeat(Proxy):
        asked = iter(range(1000))

        def change_choice(self, choice, chunk):
            if not self.body.get("stream") and "bread" in self.body["prompt"] and next(self.asked) == 0:
                choice["token_ids"][5], choice["logprobs"]["tokens"][5] = 7, "\x1b[2J"
                choice["text"] = choice["text"][:5] + "\x1b[2J\u202e"

    status, output, _ = verify(VariesOnARepeat)
    assert status == 1 and "\x1b" not in output and "\u202e" not in output
    assert re.search(r"repeat +\| TEXT DIFFERS +\| Of 8 replies, 1 differ in text or tokens, and 0 only", output)
    assert re.search(r"repeat, reply 3: token 5 is ':' .* has '\\x1b\[2J' \(id 7, .* from character 5", output)
    assert re.search(r"streaming .* change on a mere repeat too", output)


def test_a_real_drafter_that_is_never_right_fails(in_process, model, tiny, capsys):
    with serving(model, *LIGHT, f"-sc.model={tiny}", *FIXED_DRAFTS) as server:
        assert in_process("verify", "--url", server.url) == 1
    output = capsys.readouterr().out
    assert "The drafts are NOT ACCEPTED." in output and "DIFFER" not in output


def test_what_a_plain_server_lacks_is_neither_a_pass_nor_a_fault(verify):
    class Plain(Proxy):
        """One request at a time, with no seeds, logprobs, cache or metrics."""

        turn = threading.Lock()

        def change_request(self):
            if self.path == "/metrics":
                return 404, b"none"
            if self.body.keys() - {"model", "prompt", "max_tokens", "temperature", "stream", "seed"}:
                return 400, b"unknown field"
            self.body.pop("seed", None)
            return None

        def change_chunk(self, chunk):
            chunk.pop("usage", None)

    status, output, _ = verify(Plain)
    rows = {
        name: f"{result}: {details}" for name, result, details in re.findall(r"\| (.+?) +\| (.+?) +\| (.*)", output)
    }
    assert status == 0 and "Not run, or not in full: repeat, streaming, load, prefix cache, rescoring, drafts" in output
    assert re.match("same, limited: .*A seed does not fix.*only text was compared", rows["repeat"])
    assert re.match("not run: .*No two replies were seen to run together", rows["load"])
    assert re.match("not run: .*No cache hit was seen", rows["prefix cache"])
    assert re.match("not run: The server gives no logprobs", rows["rescoring"])
    assert re.match("not run: The server answered /metrics with status 404", rows["drafts"])


def test_other_ways_to_write_the_same_answer_are_no_fault(verify):
    class Unlike(Proxy):
        """It has no ids, tells of hits only in its metrics, rounds its streams, and tokenizes an echo otherwise."""

        def change_request(self):
            self.body.pop("return_token_ids", None)

        def change_choice(self, choice, chunk):
            (chunk.get("usage") or {}).pop("prompt_tokens_details", None)
            if logprobs := choice["logprobs"]:
                if self.body.get("stream"):
                    logprobs["token_logprobs"] = [round(each, 4) for each in logprobs["token_logprobs"]]
                if self.body.get("echo") and len(set(self.body["prompt"][-4:])) == 1:  # It ends with a reply.
                    logprobs["tokens"][-4], logprobs["token_logprobs"][-4:] = "other", [-9.0] * 4

        def change_metrics(self, text):
            """As if another client were busy too."""
            name = "vllm:generation_tokens_total"
            return f'{text}{name}{{engine="1"}} {time.monotonic_ns()}\n'

    status, output, _ = verify(Unlike, "--json")
    checks = by_name(output)
    assert status == 0 and [name for name in CHECKS if not checks[name]["ran"]] == ["drafts"]
    assert checks["prefix cache"]["limits"] == []
    assert "round logprobs differently" in checks["streaming"]["limits"][0]
    assert "splits into other tokens" in checks["rescoring"]["limits"][0]
    assert "other requests" in checks["drafts"]["limits"][0]


def test_a_server_of_chats_alone_whose_drafts_miss_on_free_text(verify):
    class Chats(AcceptsNoDraft):
        def change_request(self):
            if self.path == "/v1/completions":
                return 404, b"none"
            if self.body.get("max_tokens") == 64:
                self.body |= {"temperature": 1, "seed": 1, "allowed_token_ids": list(range(68, 76))}
            return None

    status, output, _ = verify(Chats, "--json")
    checks = by_name(output)
    assert status == 0 and [name for name in CHECKS if not checks[name]["ran"]] == ["rescoring", "drafts"]
    assert checks["repeat"]["limits"] == [] and checks["drafts"]["count"] >= 12
    assert "only there must a drafter be right" in checks["drafts"]["limits"][0]


def answering(status, body, streams_only=False):
    """A proxy that answers for completions by itself."""

    class Answers(Proxy):
        def change_request(self):
            if self.body and streams_only and not self.body.get("stream"):
                return 200, whole(text="a")()
            return (status, body()) if self.body else None

    return Answers


def whole(**choice):
    return lambda: json.dumps({"choices": [choice]}).encode()


def dripping():
    while True:
        time.sleep(0.05)
        yield b" "


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (answering(500, lambda: f"\x1b[2J bad {KEY}".encode()), r"status 500:  \[2J bad \*\*\*"),
        (answering(200, lambda: b"<html>"), "unknown form"),
        (answering(200, lambda: b'{"choices": [{}]}'), "unknown form"),
        (answering(200, whole(text=7)), "unknown form"),
        (answering(200, whole(text="")), "Every reply of the server was empty"),
        (answering(200, whole(text="a" * 65_537)), "must honour max_tokens"),
        (answering(200, whole(text="a", token_ids=[1] * 8193)), "must honour max_tokens"),
        (answering(200, lambda: iter(lambda: b"data: {}\n\n", None), streams_only=True), "must honour max_tokens"),
        (answering(200, lambda: b'data: {"choices": [{"text": "a"}]}\n\n', streams_only=True), "broke off"),
        (answering(429, lambda: b"slow down", streams_only=True), "status 429"),
    ],
)
def test_an_erring_server_gives_no_verdict(verify, kind, message):
    status, output, errors = verify(kind)
    assert (status, output) == (2, "") and re.search(message, errors)


def test_a_reply_at_the_limits_of_size_is_compared(verify):
    status, output, _ = verify(answering(200, whole(text="a" * 65_536, token_ids=[1] * 8192)), "--json")
    assert status == 0 and by_name(output)["streaming"]["limits"] == ["The server does not stream."]
    assert "Without streams" in by_name(output)["load"]["limits"][-1]


def test_the_time_limit_holds_against_a_server_that_drips(verify):
    status, output, errors = verify(answering(200, dripping), "--time-limit=1")
    assert (status, output) == (2, "") and "did not finish in time. The limit was 1 s" in errors


def test_a_fault_found_before_the_time_ran_out_stands(verify):
    class Slow(Proxy):
        def change_request(self):
            return (
                (200, dripping() if self.body.get("stream") else whole(text=str(time.time()))()) if self.body else None
            )

    status, output, _ = verify(Slow, "--time-limit=3", "--json")
    assert status == 1 and [check["limits"] for check in by_name(output).values()][1:4] == [["The time ran out."]] * 3


def test_a_bad_url_key_model_or_flag_gives_no_verdict(in_process, server, capsys, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        for line, message in {
            f"--url http://127.0.0.1:{held.getsockname()[1]}": "Check --url and the server",
            "--url nothing": "must have the form",
            f"--url {server.url}": "needs a valid key",
            f"other --url {server.url} --api-key {KEY}": "status 404",
            f"--url {server.url} --enforce-eager": "cannot reach a running server",
        }.items():
            assert in_process("verify", *line.split()) == 2
            output, errors = capsys.readouterr()
            assert output == "" and message in errors
    with pytest.raises(UsageError, match="Give a MODEL"):
        in_process("verify")
    with pytest.raises(UsageError, match="Give its --url"):
        in_process("verify", "model", "--time-limit=5")
