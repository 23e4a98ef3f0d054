import json
import re
import socket

import pytest

from support.serving import serving
from support.tiny import write_tiny_llama
from surefoot.bench import workloads
from surefoot.bench.figures import Latency, Trace, summarize
from surefoot.bench.workloads import Task, WorkloadName, built_in
from surefoot.errors import ConfigError
from surefoot.tokenizer.tokenizer import Tokenizer

LIGHT = ["--max-num-seqs=4", "--max-num-batched-tokens=64"]
FIXED = ["--num-prompts=4", "--output-len=7", "--ignore-eos"]
NO_DRAFTS = "--spec-method=none"
KEY = "open-sesame"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokens are nearly single bytes, so the built-in prompts need a long context."""
    return write_tiny_llama(tmp_path_factory.mktemp("bench"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def drafter(model):
    """The model itself, so every draft is accepted."""
    return [f"-sc.model={model}", "-sc.num_speculative_tokens=2", "-sc.enable_adaptive_verification=false"]


@pytest.fixture(scope="module")
def server(model, drafter):
    with serving(model, "--served-model-name=tiny", f"--api-key={KEY}", *LIGHT, *drafter) as server:
        yield server


@pytest.fixture
def runs(in_process, capsys):
    def runs(*arguments):
        in_process("bench", *arguments, "--json")
        return json.loads(capsys.readouterr().out)["runs"]

    return runs


def test_figures_follow_from_the_arrival_times():
    traces = [Trace(10, [11, 11.5, 13], 13, 30, 16, 5), Trace(11, [14], 14, 10, 0, 1)]
    figures = summarize("chat", 2, traces)
    assert (figures.seconds, figures.requests_per_second, figures.cached_tokens) == (4, 0.5, 16)
    assert (figures.prompt_tokens_per_second, figures.output_tokens_per_second) == (10, 1.5)
    assert figures.first_token_ms == Latency(2000, 2000, 2800, 2980)
    assert figures.between_tokens_ms == Latency(1000, 1000, 1400, 1490)
    assert figures.per_token_ms == Latency(500, 500, 500, 500)
    assert summarize("prefill", 1, traces[1:]).between_tokens_ms is None


def test_no_built_in_prompt_comes_twice_and_a_seed_fixes_the_filler():
    def texts(name, input_len=None, seed=None):
        workload = built_in(name, input_len, seed)
        return [task.prompt.content for _ in range(2) for task in workload.take(None, 16)]

    assert len({text for name in WorkloadName for text in texts(name)}) == 4 * 2 * 32
    assert texts("prefill", seed=1) == texts("prefill", seed=1)
    assert texts("prefill") != texts("prefill")
    assert len(texts("chat", 150)[0].split()) - len(texts("chat", 50)[0].split()) == 100


def test_a_server_and_the_same_model_in_process_give_the_same_counts(runs, model, drafter, server):
    plan = ["--workload", "chat", "edit", "--max-concurrency", 1, 3, *FIXED]
    local = runs(model, *plan, *LIGHT, *drafter)
    before = server.metric("vllm:prompt_tokens_total")
    remote = runs("tiny", *plan, "--url", f"{server.url}/v1/", "--api-key", KEY)
    exact = ("workload", "concurrency", "requests", "prompt_tokens", "output_tokens")
    assert [[run[name] for name in exact] for run in remote] == [[run[name] for name in exact] for run in local]
    assert [(run["workload"], run["concurrency"]) for run in local] == [
        (w, n) for w in ("chat", "edit") for n in (1, 3)
    ]
    assert 0 < server.metric("vllm:prompt_tokens_total") - before - sum(run["prompt_tokens"] for run in remote) < 40
    for run in local + remote:
        assert (run["output_tokens"], run["acceptance_length"], run["profile"]) == (28, 3, None)
        use = {"in_use": True, "reason": None, "estimated_speedup": None, "accepted_tokens": 16}
        assert run["drafters"] == {"model": use}
        assert 0 < run["first_token_ms"]["p50"] <= run["first_token_ms"]["p99"] <= 1000 * run["seconds"]


def test_a_repeated_task_gains_nothing_from_its_earlier_reply(runs, model, server, tmp_path):
    (tmp_path / "in.txt").write_text("A prompt that is longer than a block of the KV cache\n")
    plan = ["--prompts", tmp_path / "in.txt", "--output-len=30", "--ignore-eos", "--num-prompts"]
    lookup = [*LIGHT, "--spec-method=suffix", "-sc.enable_adaptive_verification=false"]
    (once,), (thrice,) = runs(model, *plan, 1, *lookup), runs(model, *plan, 3, *lookup)
    assert thrice["drafters"]["lookup"]["accepted_tokens"] == 3 * once["drafters"]["lookup"]["accepted_tokens"]
    for _ in range(2):  # The salt that keeps replies apart does the same for prefixes.
        assert runs("tiny", *plan, 2, "--url", server.url, "--api-key", KEY)[0]["cached_tokens"] == 0


def test_a_server_that_refuses_the_salt_is_measured_without_it(runs, server, monkeypatch, caplog):
    monkeypatch.setattr(workloads, "Task", lambda prompt, _: Task(prompt, ["no salt that a server takes"]))
    (run,) = runs("tiny", *FIXED, "--url", server.url, "--api-key", KEY)
    assert run["output_tokens"] == 28 and caplog.text.count("The server refuses cache_salt") == 1


def test_the_fields_of_a_prompt_line_are_applied_here_and_sent_to_a_server(runs, model, server, tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": messages, "continue_final_message": True}))
    plan = ["--prompts", tmp_path / "in.jsonl", "--num-prompts=1", "--output-len=1"]
    (local,), (remote,) = runs(model, *plan, *LIGHT), runs("tiny", *plan, "--url", server.url, "--api-key", KEY)
    expected = Tokenizer.open(str(model)).encode("<|turn|>user\nHi<|eos|><|turn|>assistant\nWell")
    assert local["prompt_tokens"] == remote["prompt_tokens"] == len(expected)


@pytest.mark.cpu_backend
@pytest.mark.parametrize("eager", [False, True])
def test_a_profile_counts_every_op_and_adds_up(runs, model, eager):
    (run,) = runs(model, *FIXED, NO_DRAFTS, "--max-num-seqs=1", "--profile", *["--enforce-eager"] * eager)
    profile = run["profile"]
    calls = {op["op"]: op["calls"] for op in profile["ops"]}
    assert profile["steps"] == 4 * 7
    assert (calls["paged_attention"], calls["embed"], calls["sample"]) == (2, 1, 1)  # The model has two layers.
    assert (profile["python_ms"] > 0) == eager
    assert all(op["working_ms"] > 0 and op["waiting_ms"] >= 0 for op in profile["ops"])
    assert 0 < profile["host_ms"] < profile["step_ms"]  # It is the rest, so no time was counted twice.


@pytest.mark.cpu_backend
def test_the_table_of_a_prompts_file(in_process, model, tmp_path, capsys):
    prompts = tmp_path / "[bold]mine:smile:.txt"
    prompts.write_text("One\nTwo\nThree\n")
    in_process(
        "bench", model, "--prompts", prompts, "--raw", "--output-len=5", "--ignore-eos", "--profile", NO_DRAFTS, *LIGHT
    )
    printed = capsys.readouterr().out
    rows = {cells[1]: cells[2:-1] for line in printed.splitlines() if (cells := re.split(r" *\| *", line))[1:]}
    assert (rows[prompts.name], rows["Requests"], rows["Output tokens"]) == (["1 at once"], ["3"], ["15"])
    assert rows["paged_attention"][0] == "2.0" and rows["Mean of 15 steps"][-1] == "100.0%"
    assert "Acceptance length" not in rows


def test_a_servers_refusals_are_passed_on_and_its_key_may_come_from_the_environment(runs, server, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with pytest.raises(ConfigError, match="status 401"):
        runs("tiny", "--url", server.url)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with pytest.raises(ConfigError, match=r"/v1/completions with status 404: .*Served: tiny"):
        runs("other", "--url", server.url, "--raw")
    with pytest.raises(ConfigError, match=r"status 400: .*maximum context length"):
        runs("tiny", "--url", server.url, "--api-key", KEY, "--input-len=9000", "--max-concurrency=2")


def test_a_port_on_which_nothing_listens(runs):
    with socket.socket() as held, pytest.raises(ConfigError, match="Connection refused"):
        held.bind(("127.0.0.1", 0))
        runs("tiny", "--url", f"http://127.0.0.1:{held.getsockname()[1]}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--url {url} --max-num-seqs 4", "--max-num-seqs cannot reach a running server"),
        ("--url {url} --profile", "--profile cannot reach a running server"),
        ("--url {url}/?key=1", "must have the form"),
        ("--url {url} --api-key é", "printable ASCII"),
        ("--url nothing", "must have the form"),
        ("--api-key secret", "Give its --url"),
        ("--profile --device cuda", "GPU's graph cannot be timed"),
        ("--prompts a.txt --workload chat", "Give one kind"),
        ("--num-prompts 2 --max-concurrency 1 4", "Raise --num-prompts"),
        ("--input-len 999999999", "Lower --input-len"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused_before_the_model_is_looked_for(runs, server, line, cause):
    with pytest.raises(ConfigError, match=cause):
        runs("./absent", *line.format(url=server.url).split())
