"""Cores that are killed, hang, crash or cannot start, as a client and an operator see them."""

import os
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from support.adapters import write_adapter
from support.audio import saying, sound
from support.engines import random_ids
from support.failover import FLAGS, REFERENCE_FLAGS, kill_in_turn, kinds, soak, streamed
from support.families import tiny_family
from support.families.vision import QWEN3_VL
from support.families.voxtral import VOXTRAL
from support.forking import forked
from support.images import noise, showing, tiny_vision
from support.serving import ENDLESS, NO_START, children, connect_and_send, is_running, serving, wait_until
from support.tiny import write_tiny_llama

pytestmark = pytest.mark.cpu_backend

CONTEXT = ("--max-model-len", 4096)
SMALL = ("--cudagraph-capture-sizes", 64, "--max-num-batched-tokens", 64, *CONTEXT)
QUICK = """
import os, surefoot.frontend.replicas.replica as replica
replica.FIRST_DELAY_SECONDS, replica.LONGEST_DELAY_SECONDS = 0.05, 0.2
os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
"""
# A choice waits at the length that the file gives, as a tiny model would end its replies before a test could strike.
HOLD = """
import os, pathlib
from surefoot.scheduler.scheduler import Scheduler

def schedule(self, running, step, real=Scheduler._schedule_request):
    step.decodes.discard(running)
    said = len(running.request.token_ids) - len(running.request.prompt_token_ids)
    if running.next_position < running.prefill_len or said < int(pathlib.Path({file!r}).read_text() or 0):
        real(self, running, step)

Scheduler._schedule_request = schedule
"""
# The prompt [66, N] has its core do that once N tokens have been said, and a grammar with 666 as it is compiled.
POISON = """
import os, time
from surefoot.engine.core import EngineCore

def launch(self, step, ahead, real=EngineCore._launch):
    for request in (each.running.request for each in step.scheduled_reqs):
        if request.token_ids[0] == 66 and len(request.token_ids) - 2 >= request.token_ids[1]:
            {action}
    return real(self, step, ahead)

def prepare(self, messages, real=EngineCore.prepare):
    if messages[0].grammar and "666" in messages[0].grammar.text:
        {action}
    return real(self, messages)

EngineCore._launch, EngineCore.prepare = launch, prepare
"""
CRASH = "os._exit(9)"
TOKENS = 48


@pytest.fixture(scope="module")
def adapter(long_model, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), long_model)


@pytest.fixture(scope="module")
def reference(long_model, adapter):
    with serving(long_model, *FLAGS, *REFERENCE_FLAGS, *CONTEXT, "--lora-modules", f"adapter={adapter}") as server:
        yield server


@contextmanager
def held(model, folder, *flags, core_prelude=""):
    """Gives the server, and a function that sets the length at which choices wait."""

    def hold(length):
        (folder / "new").write_text(str(length))
        (folder / "new").replace(folder / "hold")

    hold(10**9)
    core_prelude += HOLD.format(file=str(folder / "hold"))
    with serving(model, *FLAGS, *SMALL, *flags, prelude=QUICK, core_prelude=core_prelude) as server:
        yield server, hold


def across(server, hold, bodies, strikes):
    """Streams them all, and makes each strike while all are open and have said more than at the one before."""
    choices = sum(body.get("n", 1) * (2 if str(body.get("prompt")).startswith("[[") else 1) for body in bodies)
    with ThreadPoolExecutor(len(bodies)) as pool:
        hold(3)
        streams = [pool.submit(streamed, server.http, body) for body in bodies]
        try:
            for number, strike in enumerate(strikes, 1):
                hold(3 * number)
                wait_until(lambda: server.total("vllm:num_requests_running") == choices)
                wait_until(lambda: server.total("vllm:time_to_first_token_seconds_count") == choices)
                strike()
        finally:
            hold(10**9)
        return [each.result() for each in streams]


def lose(server, engine, number):
    def strike():
        before = server.log.count("is lost.")
        os.kill(server.cores()[engine], number)
        wait_until(lambda: server.log.count("is lost.") > before)

    return strike


@pytest.mark.parametrize("replicas", [1, 2])
def test_every_kind_of_reply_goes_on_from_its_last_token(long_model, reference, adapter, tmp_path, replicas):
    cases = kinds(replicas, TOKENS)
    flags = ("-dp", replicas, "--engine-heartbeat-timeout", 1, "--enable-expert-parallel", "--enable-eplb")
    with held(long_model, tmp_path, *flags) as (server, hold):
        copy = shutil.copytree(adapter, tmp_path / "adapter")
        load = {"lora_name": "adapter", "lora_path": str(copy)}
        assert server.http.post("/v1/load_lora_adapter", json=load).status_code == 200
        shutil.rmtree(copy)
        stopped = server.cores()[-1]
        strikes = [lose(server, replicas - 1, signal.SIGSTOP), lose(server, 0, signal.SIGKILL)]
        for (name, body), stream in zip(cases.items(), across(server, hold, cases.values(), strikes), strict=True):
            assert stream == streamed(reference.http, body), name
        server.cores()
        assert not is_running(stopped)
        report = server.replicas()
        assert sum(each["restarts"] for each in report) == server.total("surefoot:engine_restarts_total") == 2
        assert sum(each["moved_requests"] for each in report) == server.total("surefoot:moved_requests_total")
        assert report[0]["moved_requests"] == (len(cases) + 1) * (2 if replicas == 1 else 1)
        assert "signal 9" in report[0]["last_failure"] and "has not answered for 1 s" in server.log
        assert server.total("vllm:request_success_total", finished_reason="error") == 0
        assert server.total("surefoot:steps_total", path="full") > 0 == server.total("vllm:kv_cache_usage_perc")
        assert server.log.count("holds a slice of every expert") == 1 and "Traceback" not in server.log


@pytest.mark.parametrize("is_audio", [True, False])
def test_media_goes_on_and_the_usage_keeps_its_cached_tokens(tmp_path, is_audio):
    model = tiny_family(VOXTRAL) if is_audio else tiny_vision(QWEN3_VL)
    messages = saying(sound(1)) if is_audio else showing(noise(40, 24))
    body = {"messages": messages, "max_tokens": 20, "ignore_eos": True, "seed": 1}
    with held(model, tmp_path, "--max-model-len", 256) as (server, hold), ThreadPoolExecutor(1) as pool:
        (stream,) = across(server, hold, [body], [lose(server, 0, signal.SIGKILL)])
        assert stream == streamed(server.http, body) and server.metric("surefoot:moved_requests_total") == 1
        unbroken = server.ask(**body)
        hold(5)
        before, whole = server.metric("vllm:generation_tokens_total"), pool.submit(server.ask, **body)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") >= before + 5)
        lose(server, 0, signal.SIGKILL)()
        hold(10**9)
        assert (whole.result()["choices"], whole.result()["usage"]) == (unbroken["choices"], unbroken["usage"])
        assert unbroken["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_a_short_soak(long_model, reference, adapter):
    cases = [(body, streamed(reference.http, body)) for body in kinds(3, TOKENS).values()]
    flags = ("-dp", 2, "--engine-heartbeat-timeout", 1, "--lora-modules", f"adapter={adapter}")
    with serving(long_model, *FLAGS, *SMALL, *flags, prelude=QUICK) as server:
        tally = soak(server, cases, 64, [1.5] * 4, kill_in_turn(server))
        assert set(tally) == {"right"} and tally["right"] >= 64
        assert server.total("surefoot:moved_requests_total") > 0


@pytest.mark.parametrize(("replicas", "after"), [(1, 0), (2, 2)])
def test_a_request_that_brings_down_two_cores_fails_alone(long_model, reference, tmp_path, replicas, after):
    others = [kinds(number, TOKENS)["sampling 1"] for number in range(6)]
    with held(long_model, tmp_path, "-dp", replicas, core_prelude=POISON.format(action=CRASH)) as (server, hold):
        poison = []

        def send_poison():
            poison.append(pool.submit(server.post, prompt=[66, after], ignore_eos=True))
            wait_until(lambda: "is lost." in server.log)

        with ThreadPoolExecutor(1) as pool:
            assert across(server, hold, others, [send_poison]) == [streamed(reference.http, body) for body in others]
            refusal = poison[0].result()
        assert refusal.status_code == 500 and "brought down two engine cores" in refusal.text
        assert server.log.count("exited with status 9") == 2

        refusal = server.post(prompt="a", structured_outputs={"regex": "666"})
        assert refusal.status_code == 500 and "brought down two engine cores" in refusal.text
        assert streamed(server.http, others[0]) == streamed(reference.http, others[0])
        assert server.log.count("exited with status 9") == 4


def test_a_step_that_never_ends_restarts_its_core(long_model):
    flags, stuck = ("--enforce-eager", "--engine-step-timeout", 0.1), POISON.format(action="time.sleep(1000)")
    with serving(long_model, *flags, prelude=QUICK, core_prelude=stuck) as server:
        with connect_and_send(server, {"prompt": [66, 0]}):
            wait_until(lambda: "outlasts --engine-step-timeout" in server.log)
        assert "in launch" in server.log  # Where it was stuck.
        assert server.ask(prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_a_request_goes_to_its_prefix_and_each_replica_has_its_own_cores_and_series(long_model):
    with serving(long_model, *SMALL, "-dp", 2) as server:
        first, second = map(os.sched_getaffinity, server.cores())
        assert first and second and not first & second

        def cached(seed):
            usage = server.ask(prompt=random_ids(200, seed), max_tokens=1)["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert list(map(cached, (0, 1, 1, 1, 0, 0, 1))) == [0, 0, *[192] * 5]
        ends = [server.metric("vllm:request_success_total", engine=engine, finished_reason="length") for engine in "01"]
        assert ends == [server.metric("vllm:generation_tokens_total", engine=engine) for engine in "01"]
        assert sorted(ends) == [3, 4]
        names = re.findall(r"^# TYPE (\S+)", server.http.get("/metrics").text, re.MULTILINE)
        assert len(names) == len(set(names))


def test_a_core_of_other_weights_takes_no_request_and_with_none_left_the_server_exits(tmp_path):
    model, body = write_tiny_llama(tmp_path / "model"), {"prompt": "a", "seed": 1}
    with serving(model, "--enforce-eager", "-dp", 2, prelude=QUICK) as server:
        reply, (first, second) = server.ask(**body), server.cores()
        write_tiny_llama(model, seed=1)
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: server.log.count("Engine 0 did not start. It has the fingerprint") >= 3)
        assert [server.ask(**body)["choices"] for _ in range(2)] == [reply["choices"]] * 2
        assert server.http.get("/health").status_code == 200
        assert [server.metric("surefoot:engine_ready", engine=engine) for engine in "01"] == [0, 1]

        os.kill(second, signal.SIGKILL)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        refusal = server.post(**body)
        cause = refusal.json()["error"]["message"]
        assert refusal.status_code == 503 and cause.startswith("No engine core could be started in 3 tries.")
        assert server.process.wait(10) == 1 and server.log.splitlines()[-1] == f"error: {cause}"


@pytest.mark.parametrize("starts", [True, False])
def test_probes_are_answered_while_the_model_loads_and_requests_wait(long_model, tmp_path, starts):
    loading, failing, log = tmp_path / "loading", tmp_path / "failing", tmp_path / "log"
    for path in (loading, log, *[failing] * (not starts)):
        path.touch()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    slow = NO_START.format(switch=str(failing)).replace(
        "    if ", f"    while os.path.exists({str(loading)!r}): pass\n    if "
    )
    flags = ("--port", port, "--enforce-eager", "--root-path", "/llm", "--api-key", "k")
    with (
        forked("serve", long_model, *flags, core_prelude=slow, log_file=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
        ThreadPoolExecutor(1) as pool,
    ):
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        early = pool.submit(http.post, "/v1/completions", json={"prompt": "a"}, headers={"x-api-key": "k"})
        for path in ("/health", "/ping", "/llm/health"):
            assert (http.get(path).status_code, http.get(path).json()["error"]["message"]) == (
                503,
                "The model is loading.",
            )
        assert http.get("/").status_code == http.get("/llm/").status_code == 200 and not early.done()
        loading.unlink()
        if starts:
            assert early.result().status_code == http.get("/health").status_code == 200
        else:
            assert (early.result().status_code, early.result().json()["error"]["message"]) == (
                503,
                "A planted refusal.",
            )
            assert process.wait(10) == 1 and log.read_text().splitlines()[-1] == "error: A planted refusal."


def test_the_front_end_has_no_torch_and_leaves_nothing_when_it_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    model, shared = tiny_family(VOXTRAL), set(Path("/dev/shm").iterdir())
    flags = (
        "--enforce-eager",
        "-dp",
        2,
        "--enable-lora",
        "--lora-modules",
        f"a={write_adapter(tmp_path / 'a', model, modules=('lm_head',))}",
    )
    with serving(model, *flags, prelude="import sys; sys.modules['torch'] = None", fresh=True) as server:
        server.ask(model="a", messages=saying(sound(1)), response_format={"type": "json_object"}, max_tokens=4)
        left = [pid for core in server.cores() for pid in (core, *children(core))]
        assert children(server.process.pid) == server.cores() and len(left) == 3  # One tries grammars out.
        os.kill(left[0], signal.SIGSTOP)
        server.process.kill()
        wait_until(lambda: not any(map(is_running, left)))
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert not [path for path in set(Path("/dev/shm").iterdir()) - shared if not path.name.startswith((".org", "sem."))]


def test_sigterm_to_all_its_processes_lets_open_requests_end(long_model, tmp_path):
    with held(long_model, tmp_path) as (server, hold):

        def terminate():
            for pid in (*server.cores(), server.process.pid):
                os.kill(pid, signal.SIGTERM)
            wait_until(lambda: "Shutting down" in server.log)

        ((_, usage, _),) = across(server, hold, [ENDLESS | {"max_tokens": 20}], [terminate])
        assert usage["completion_tokens"] == 20 and server.process.wait(10) == 0 and "lost" not in server.log


def test_generate_writes_the_same_file_with_replicas_of_which_one_is_killed(long_model, tmp_path):
    (prompts := tmp_path / "prompts").write_text("".join(f"Prompt {number}\n" for number in range(12)))
    (tmp_path / "hold").write_text("4")
    (log := tmp_path / "log").touch()
    command = ("generate", long_model, "--input", prompts, "--seed", 1, "--max-tokens", 30, "--enforce-eager")
    with forked(*command, "--output", tmp_path / "one", log_file=tmp_path / "first.log") as process:
        assert process.wait(60) == 0
    said = HOLD.format(file=str(tmp_path / "hold")).replace(
        "    if ", "    said >= 4 and os.write(1, b'holding in %d\\n' % os.getpid())\n    if "
    )
    with forked(*command, "--output", tmp_path / "two", "-dp", 2, log_file=log, core_prelude=said) as process:
        os.kill(int(wait_until(lambda: re.search(r"holding in (\d+)\n", log.read_text()))[1]), signal.SIGKILL)
        wait_until(lambda: re.search(r"Its [1-9]\d* request\(s\) go on", log.read_text()))
        (tmp_path / "hold").write_text("100")
        assert process.wait(60) == 0
    assert (tmp_path / "two").read_text() == (tmp_path / "one").read_text()


@pytest.mark.parametrize(
    ("flags", "prelude", "words"),
    [
        (("-dp", 256), None, "256 replicas need a CPU core each"),
        (("-dp", 2, "--device", "cuda"), None, "need 2 GPUs, and this machine has 0. Lower --data-parallel-size"),
        (
            ("-dp", 2),
            "from surefoot.host import machine; machine.available_bytes = lambda: 300_000",
            "to each of 2 replicas. Free some memory, lower data_parallel_size",
        ),
        (("-dp", 2, "-tp", 2, "--nnodes", 2), None, "place whole replicas with data_parallel_backend ray"),
        (("-dpb", "ray"), "import sys; sys.modules['ray'] = None", "pip install 'surefoot[ray]'"),
    ],
)
def test_replicas_that_cannot_be_placed_are_refused(long_model, tmp_path, flags, prelude, words):
    with forked("serve", long_model, "--port", 0, *flags, prelude=prelude, log_file=tmp_path / "log") as process:
        assert process.wait(60) == 1
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert words in line
