"""The key, the bounded queue, clients that stall, and draining."""

import hashlib
import select
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from support.engines import random_ids
from support.serving import ENDLESS, connect_and_send, run_surefoot, serving, wait_until

IMPATIENT = """
import os
import surefoot.server.http as body, surefoot.server.connections as connections
body.PATIENCE_SECONDS, connections.STALL_SECONDS = 3, 0.5
body.MAX_BYTES_OF_ALL_BODIES = 1 << 20
os.environ["VLLM_API_KEY"] = "overruled"
"""
SECOND = {"Authorization": "Bearer second secret"}


@pytest.fixture(scope="module")
def guarded(long_model):
    flags = ["--api-key", "first-secret", "second secret", "--max-num-queued-reqs", 8]
    with serving(long_model, *flags, prelude=IMPATIENT) as server:
        server.http.headers["Authorization"] = "Bearer first-secret"
        yield server


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer first", "Basic first-secret", "Bearer overruled", b"Bearer \xff"]
)
def test_without_the_key_only_the_page_and_the_probes_answer(guarded, header):
    paths = [*guarded.http.get("/openapi.json").json()["paths"], "/", "/openapi.json", "/health/", "/unknown"]
    replies = {path: guarded.http.get(path, headers={"Authorization": header}) for path in paths}
    assert {path for path, reply in replies.items() if reply.status_code != 401} == {"/", "/health", "/ping"}
    assert replies["/v1/completions"].json()["error"]["type"] == "AuthenticationError"
    assert guarded.http.post("/v1/completions", json=ENDLESS, headers={"Authorization": header}).status_code == 401


def test_each_key_is_taken_and_none_is_logged(guarded):
    for header in ("Bearer first-secret", "bearer second secret"):
        assert guarded.http.get("/v1/models", headers={"Authorization": header}).status_code == 200
    assert "secret" not in guarded.log


@pytest.mark.parametrize(
    ("bearer", "x_api_key", "status"),
    [
        ("", "first-secret", 200),
        ("Bearer another service's", "first-secret", 200),
        ("Bearer first-secret", "another service's", 200),
        ("", "second secret", 403),
        ("Bearer second secret", "first-secret", 403),
        ("", "first", 401),
        ("", "", 401),
    ],
)
def test_the_key_in_either_header(guarded, bearer, x_api_key, status):
    assert guarded.http.get("/graphs", headers={"Authorization": bearer, "x-api-key": x_api_key}).status_code == status


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_each_key_has_its_own_prefixes_whatever_its_salt(guarded, route):
    text = " ".join(map(str, random_ids(20, len(route))))
    body = {"messages": [{"role": "user", "content": text}]} if "chat" in route else {"prompt": text}

    def cached(headers, salt):
        reply = guarded.http.post(route, json=body | {"max_tokens": 1, "cache_salt": salt}, headers=headers).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    mixed = [hashlib.sha256(f"{key}:".encode()).hexdigest() for key in range(2)]
    salts = [None, "0:", "1:", "s" * 1024, *mixed]
    assert [cached(headers, salt) for headers in ({}, SECOND) for salt in salts] == [0] * 12
    assert all(cached(headers, salt) for headers in ({}, SECOND) for salt in salts)


def test_only_the_first_key_reads_what_counts_every_key(guarded):
    for path in ("/metrics", "/graphs"):
        assert guarded.http.get(path).status_code == 200
        assert "first API key" in guarded.http.get(path, headers=SECOND).json()["error"]["message"]
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        assert guarded.http.post(path, headers=SECOND).status_code == 403


def test_a_key_works_under_any_host_and_origin(guarded):
    headers = {"Host": "other.example", "Origin": "https://third.example"}
    assert guarded.http.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code == 200


def test_a_key_that_fills_the_queue_leaves_the_other_its_share(guarded):
    with connect_and_send(guarded, ENDLESS | {"n": 8}):
        wait_until(lambda: guarded.metric("vllm:num_requests_running") == 8)
        assert guarded.post(prompt="a").status_code == 429
        for n, status in ((4, 200), (5, 429)):
            assert (
                guarded.http.post("/v1/completions", json={"prompt": "a", "n": n}, headers=SECOND).status_code == status
            )
    wait_until(lambda: guarded.metric("vllm:num_requests_running") == 0)


def test_keys_take_turns_whatever_their_backlog_and_priority(long_model):
    flags = ["--api-key", "first", "second secret", "--public-metrics", "--max-num-seqs", 1, "--enforce-eager"]
    with serving(long_model, *flags) as server, ThreadPoolExecutor(1) as pool:
        assert [server.http.get(path).status_code for path in ("/metrics", "/graphs")] == [200, 401]
        server.http.headers["Authorization"] = "Bearer first"
        running = connect_and_send(server, ENDLESS)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        with running, ExitStack() as stack:
            for place, body in enumerate([ENDLESS | {"priority": 1}, {"prompt": "a"}, ENDLESS | {"priority": -5}], 1):
                stack.enter_context(connect_and_send(server, body))
                wait_until(lambda place=place: server.metric("vllm:num_requests_waiting") == place)
            other = pool.submit(server.http.post, "/v1/completions", json={"prompt": "a"}, headers=SECOND)
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 4)
            running.close()
            assert other.result().status_code == 200
            assert server.metric("vllm:generation_tokens_total") < ENDLESS["max_tokens"]
        assert server.log.count("priority below 0") == 1


def test_a_full_queue_answers_429_until_there_is_room(guarded):
    refused = guarded.metric("surefoot:refused_requests_total")
    with connect_and_send(guarded, ENDLESS | {"n": 6}):
        wait_until(lambda: guarded.metric("vllm:num_requests_running") == 6)
        assert len(guarded.ask(prompt="a", n=2)["choices"]) == 2
        for stream in (False, True):
            refusal = guarded.post(prompt="a", n=3, stream=stream)
            assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
        assert guarded.metric("surefoot:refused_requests_total") == refused + 2
    wait_until(lambda: guarded.metric("vllm:num_requests_running") == 0)
    assert len(guarded.ask(prompt="a", n=8)["choices"]) == 8
    never = guarded.post(prompt="a", n=9)
    assert never.status_code == 400
    assert "--max-num-queued-reqs" in never.json()["error"]["message"]


def test_a_client_that_never_reads_is_dropped(guarded):
    aborts = guarded.metric("vllm:request_success_total", finished_reason="abort")
    with connect_and_send(guarded, ENDLESS | {"stream": True, "n": 7, "logprobs": 20}):
        assert guarded.ask(prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16
        wait_until(lambda: guarded.metric("vllm:request_success_total", finished_reason="abort") == aborts + 7)
        wait_until(lambda: guarded.metric("vllm:kv_cache_usage_perc") == 0)
    assert "read nothing" in guarded.log
    assert "Traceback" not in guarded.log
    assert len(guarded.ask(prompt="a", n=8)["choices"]) == 8


def test_a_body_that_never_ends_gives_its_room_back(guarded):
    large = {"prompt": "a", "user": "u" * 600_000}
    with connect_and_send(guarded, large, missing_bytes=5) as connection:
        guarded.stream(prompt="a", max_tokens=200, ignore_eos=True)  # By its end the server has read the above.
        assert "bytes of bodies" in guarded.post(**large).json()["error"]["message"]
        assert connection.recv(12) == b"HTTP/1.1 408"
        assert len(guarded.ask(**large, n=8)["choices"]) == 8


def test_a_body_counts_until_its_reply_has_ended(guarded):
    large = {"prompt": "a", "user": "u" * 600_000}
    with connect_and_send(guarded, ENDLESS | large):
        wait_until(lambda: guarded.metric("vllm:num_requests_running") == 1)
        assert "bytes of bodies" in guarded.post(**large).json()["error"]["message"]
    wait_until(lambda: guarded.post(**large).status_code == 200)
    words = {"prompt": "q" * 200_000, "return_token_strs": True}  # Its reply is what would not fit.
    assert "bytes of bodies" in guarded.http.post("/tokenize", json=words).json()["error"]["message"]


def test_sigterm_lets_open_requests_end_in_their_order(long_model, server):
    short = {"prompt": "a", "seed": 1, "max_tokens": 50}
    prelude = "import os; os.environ['VLLM_API_KEY'] = 'inherited'"
    flags = ["--max-num-seqs", 1, "--shutdown-timeout", 100]
    with serving(long_model, *flags, prelude=prelude, fresh=True) as draining, ThreadPoolExecutor(1) as pool:
        assert draining.post(**short).status_code == 401
        draining.http.headers["Authorization"] = "Bearer inherited"
        running = connect_and_send(draining, ENDLESS | {"priority": -2})
        wait_until(lambda: draining.metric("vllm:num_requests_running") == 1)
        with running, connect_and_send(draining, ENDLESS) as patient:
            wait_until(lambda: draining.metric("vllm:num_requests_waiting") == 1)
            urgent = pool.submit(draining.ask, priority=-1, **short)
            wait_until(lambda: draining.metric("vllm:num_requests_waiting") == 2)
            draining.process.send_signal(signal.SIGTERM)
            wait_until(lambda: "3 open request(s) have 100 s" in draining.log)
            with pytest.raises(httpx.TransportError):
                wait_until(lambda: not draining.http.get("/health"))
            assert not urgent.done()
            running.close()
            assert urgent.result()["choices"] == server.ask(**short)["choices"]
            assert not select.select([patient], [], [], 0)[0]
        assert draining.process.wait(10) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", ""], "API key that is empty"),
        (["--allowed-origins", "https://a.example"], "a JSON list of strings"),
        (["--allowed-origins", '["https://a.example/"]'], "no browser sends"),
        (["--tool-call-parser", "jamba"], "hermes, inkling"),
    ],
)
def test_bad_flags_are_refused_before_anything_loads(flags, cause):
    done = run_surefoot("serve", "no-such-model", "--port", 0, *flags)
    assert done.returncode == 1
    assert cause in done.stderr
