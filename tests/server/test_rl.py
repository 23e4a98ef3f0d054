"""The routes for trainers, on a server with two replicas."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from server.test_replicas import HOLD, QUICK

from support.engines import random_ids
from support.failover import REFERENCE_FLAGS
from support.serving import events, serving, wait_until
from support.updates import Trainer, meanwhile, tensors_of, trained, update_info
from surefoot.server.auth import RL_PATHS

pytestmark = pytest.mark.cpu_backend

DEV_MODE = QUICK + 'os.environ["VLLM_SERVER_DEV_MODE"] = "1"\n'
FLAGS = ("--served-model-name", "tiny", "--max-model-len", 256, "--max-num-batched-tokens", 64)
ASKED = {"prompt": random_ids(40), "max_tokens": 24, "seed": 1, "ignore_eos": True, "logprobs": 1}
ASKED |= {"return_token_ids": True}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("allowed")
    return [shutil.copytree(tiny, root / "0"), *(trained(tiny, root / str(seed), seed) for seed in (1, 2))]


def said(reply):
    (choice,) = reply["choices"]
    return reply["system_fingerprint"], choice["token_ids"], choice["logprobs"]


@pytest.fixture(scope="module")
def fresh(folders):
    """What a server that has loaded each of them says."""

    def ask(folder):
        with serving(folder, *FLAGS, *REFERENCE_FLAGS) as server:
            return said(server.ask(**ASKED))

    return list(map(ask, folders))


@pytest.fixture(scope="module")
def trainee(tiny, folders, tmp_path_factory):
    (file := tmp_path_factory.mktemp("hold") / "hold").write_text("9999")
    flags = ("--data-parallel-size", 2, "--allowed-weights-path", folders[0].parent, "--api-key", "first", "second")
    flags += ("--spec-method=none", "--cudagraph-capture-sizes", 8, 64)
    with serving(tiny, *FLAGS, *flags, prelude=DEV_MODE, core_prelude=HOLD.format(file=str(file))) as server:
        server.http.headers.update(server.operator)
        server.hold_file = file
        yield server


@pytest.fixture
def server(trainee, folders):
    trainee.cores()
    call(trainee, "/resume")
    reload(trainee, folders[0], "0")
    return trainee


def call(server, route, **body):
    response = server.http.post(route, json=body or None)
    assert response.status_code == 200, response.text
    return response.json()


def reload(server, folder, version):
    kwargs = {"weights_path": str(folder), "weight_version": version}
    return call(server, "/collective_rpc", method="reload_weights", kwargs=kwargs)


def spans(choice):
    return [tuple(span.values()) for span in choice["weight_versions"]]


@contextmanager
def midway(server, *bodies):
    """Gives the futures of their responses, and a function that lets them go on from their eighth token."""

    def hold(length):
        (new := server.hold_file.with_name("new")).write_text(str(length))
        new.replace(server.hold_file)

    before = server.total("vllm:generation_tokens_total")
    hold(8)
    with ThreadPoolExecutor(len(bodies)) as pool:
        try:
            routes = [body.pop("route", "/v1/completions") for body in bodies]
            futures = [
                pool.submit(server.http.post, route, json=body) for route, body in zip(routes, bodies, strict=True)
            ]
            wait_until(lambda: server.total("vllm:generation_tokens_total") >= before + 8 * len(bodies))
            yield futures, lambda: hold(9999)
        finally:
            hold(9999)
            call(server, "/resume")


def test_twenty_updates_under_load(server, folders, fresh):
    done, versions = threading.Event(), set()

    def client():
        while not done.is_set():
            reply = server.ask(**ASKED)
            ((version, start, end),) = spans(reply["choices"][0])
            assert (said(reply), start, end) == (fresh[int(version) % 3], 0, 24)
            versions.add(version)

    trainer = Trainer(lambda info: call(server, "/init_weight_transfer_engine", init_info=info))
    graphs = [replica["pid"] for replica in server.replicas()]
    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(client) for _ in range(6)]
        try:
            for step in range(1, 21):
                if step % 2:
                    reload(server, folders[step % 3], str(step))
                else:
                    call(server, "/start_weight_update")
                    tensors = list(tensors_of(folders[step % 3]).items())
                    for part in map(dict, (tensors[:9], tensors[9:])):
                        meanwhile(
                            lambda part=part: call(server, "/update_weights", update_info=update_info(part)),
                            lambda part=part: trainer.send(part.values()),
                        )
                    call(server, "/finish_weight_update", weight_version=str(step))
                assert said(server.ask(**ASKED)) == fresh[step % 3]
        finally:
            done.set()
    for each in clients:
        each.result()
    assert len(versions) > 10
    assert server.http.get("/weight_info").json()["weight_version"] == "20"
    assert [replica["pid"] for replica in server.replicas()] == graphs
    assert all(server.total("vllm:request_success_total", engine=engine) for engine in "01")

    for pid in server.cores():  # They start again from the model's own files, and must catch up.
        os.kill(pid, signal.SIGKILL)
    assert said(server.ask(**ASKED)) == fresh[20 % 3]
    assert set(server.cores()).isdisjoint(graphs)


def test_a_core_that_cannot_catch_up_takes_no_request(server, folders, fresh):
    reload(server, gone := shutil.copytree(folders[1], folders[1].with_name("gone")), "1")
    shutil.rmtree(gone)
    os.kill(server.cores()[0], signal.SIGKILL)
    wait_until(lambda: "files of the last update" in (server.replicas()[0]["last_failure"] or ""))
    assert [said(server.ask(**ASKED)) for _ in range(3)] == [fresh[1]] * 3
    reload(server, folders[2], "2")
    os.kill(server.cores()[1], signal.SIGKILL)
    assert said(server.ask(**ASKED)) == fresh[2]


def test_keep_without_an_update_changes_nothing(server, fresh):
    with midway(server, dict(ASKED)) as ((reply,), go_on):
        assert call(server, "/pause?mode=keep") == {"status": "paused"}
        assert server.http.get("/is_paused").json() == {"is_paused": True}
        go_on()
        assert (server.total("vllm:num_requests_running"), reply.done()) == (0, False)
    assert said(reply.result().json()) == fresh[0]


def test_a_reply_across_an_update_says_so(server, folders, fresh):
    with midway(server, dict(ASKED)) as ((reply,), _):
        call(server, "/pause?mode=keep")
        reload(server, folders[1], "1")
    (choice,) = (reply := reply.result().json())["choices"]
    (_, _, turn), _ = spans(choice)
    assert spans(choice) == [("0", 0, turn), ("1", turn, 24)]
    assert choice["token_ids"][:turn] == fresh[0][1][:turn]
    rest = server.ask(**ASKED | {"prompt": ASKED["prompt"] + choice["token_ids"][:turn], "max_tokens": 24 - turn})
    assert choice["logprobs"]["token_logprobs"][turn:] == rest["choices"][0]["logprobs"]["token_logprobs"]
    assert reply["system_fingerprint"] not in (fresh[0][0], fresh[1][0])


def test_wait_lets_open_requests_end_and_new_ones_wait(server, folders, fresh):
    with ThreadPoolExecutor(2) as pool, midway(server, dict(ASKED)) as ((first,), go_on):
        pausing = pool.submit(call, server, "/pause?mode=wait")
        wait_until(lambda: server.http.get("/is_paused").json()["is_paused"])
        second = pool.submit(server.ask, **ASKED)
        assert not pausing.done()
        go_on()
        pausing.result()
        assert said(first.result().json()) == fresh[0]
        reload(server, folders[1], "1")
        assert not second.done()
    assert said(second.result()) == fresh[1]


def test_abort_ends_every_api_with_what_it_has_said(server, fresh):
    chat = {"model": "tiny", "max_tokens": 24, "ignore_eos": True}
    bodies = [dict(ASKED), ASKED | {"stream": True}, chat | {"route": "/v1/responses", "input": "Hi"}]
    bodies.append(chat | {"route": "/v1/messages", "messages": [{"role": "user", "content": "Hi"}]})
    before = server.total("vllm:request_success_total", finished_reason="abort")
    with midway(server, *bodies) as (futures, _):
        call(server, "/pause")
        whole, stream, *others = (each.result() for each in futures)
    (choice,) = whole.json()["choices"]
    assert (choice["finish_reason"], spans(choice)) == ("abort", [("0", 0, len(choice["token_ids"]))])
    assert choice["token_ids"] == fresh[0][1][: len(choice["token_ids"])] != []
    assert events(stream.iter_lines())[-1]["choices"][0]["finish_reason"] == "abort"
    assert [(each.status_code, "aborted" in each.text) for each in others] == [(503, True)] * 2
    assert server.total("vllm:request_success_total", finished_reason="abort") == before + 4


def test_abort_by_id_and_reset(server, fresh):
    with midway(server, ASKED | {"request_id": "a"}, ASKED | {"request_id": "b"}) as ((first, second), _):
        assert call(server, "/abort_requests", request_ids=["a", "unknown"]) == {"status": "aborted", "aborted": 1}
        assert first.result().json()["choices"][0]["finish_reason"] == "abort"
        assert call(server, "/reset_prefix_cache") == {"success": False}
        assert call(server, "/reset_prefix_cache?reset_running_requests=true") == {"success": True}
    assert said(second.result().json()) == fresh[0]
    assert any(server.ask(**ASKED)["usage"]["prompt_tokens_details"]["cached_tokens"] for _ in range(3))
    assert call(server, "/reset_prefix_cache") == {"success": True}
    assert server.ask(**ASKED)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("route", ["/reset_prefix_cache", "/collective_rpc"])
def test_a_prefix_that_is_gone_draws_no_request_to_its_replica(server, route):
    def answered():
        return [server.total("vllm:request_success_total", engine=engine) for engine in "01"]

    before = answered()
    server.ask(**ASKED)
    call(server, route, method="reload_weights")
    server.ask(**ASKED)
    assert answered() == [count + 1 for count in before]


def test_a_request_that_is_aborted_before_it_begins(server):
    call(server, "/pause")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.ask, **ASKED, echo=True, prompt_logprobs=1)
        wait_until(lambda: call(server, "/abort_requests")["aborted"])
    (choice,) = reply.result()["choices"]
    assert (choice["finish_reason"], choice["token_ids"], choice["prompt_logprobs"]) == ("abort", [], [None] * 40)


def test_paths_stay_under_the_allowed_folder(server, folders, fresh, tiny):
    root = folders[0].parent
    (root / "out").symlink_to(tiny)
    (root / "linked").mkdir()
    (root / "linked" / "model.safetensors").symlink_to(tiny / "model.safetensors")
    for path in (tiny, root / ".." / tiny.name, root / "out", root / "linked", "/no/such/folder", f"{root}-other"):
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
        response = server.http.post("/collective_rpc", json=body)
        assert (response.status_code, "--allowed-weights-path" in response.text) == (400, True), path
    (root / "latest").symlink_to(folders[1])
    reload(server, root / "latest", "1")
    assert said(server.ask(**ASKED)) == fresh[1]


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/collective_rpc", {"method": "close"}, "reload_weights"),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"path": "x"}}, "weights_path"),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": "a\0"}}, "printable"),
        ("/pause?mode=later", None, "abort"),
        ("/finish_weight_update", None, "start_weight_update"),
        ("/update_weight_version", {"new_version": "a\nb"}, "printable"),
        ("/init_weight_transfer_engine", {"init_info": {"nccl_unique_id_b64": "AA"}}, "master_address"),
        ("/init_weight_transfer_engine", {"init_info": {"world_size": 2}}, "master_address"),
    ],
)
def test_bad_calls(server, fresh, route, body, words):
    response = server.http.post(route, json=body)
    assert (response.status_code, words in response.text) == (400, True), response.text
    assert said(server.ask(**ASKED)) == fresh[0]


def test_the_routes_need_the_first_key(trainee):
    described = trainee.http.get("/openapi.json").json()["paths"]
    for path in RL_PATHS:
        (method,) = described[path]
        statuses = [trainee.http.request(method, path, headers={"Authorization": key}) for key in ("", "Bearer second")]
        assert [each.status_code for each in statuses] == [401, 403]
    config = trainee.http.get("/server_info?config_format=json").json()["vllm_config"]
    assert (config["weight_transfer_config"], config["model_config"]["dtype"]) == ({"backend": "gloo"}, "bfloat16")
