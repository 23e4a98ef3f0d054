"""The metrics have vLLM's names, meanings and buckets."""

import math
import sys
import time
from contextlib import contextmanager

import pytest

from support.adapters import write_adapter
from support.serving import ENDLESS, connect_and_send, serving, status_of, wait_until

# What the queries of vLLM 0.32's dashboards for Grafana and Perses name.
CHARTED = (
    *("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "request_success_total"),
    *("prompt_tokens_total", "generation_tokens_total", "iteration_tokens_total_count"),
    *("request_prompt_tokens_bucket", "request_generation_tokens_bucket", "request_max_num_generation_tokens_sum"),
    *(f"request_{phase}_time_seconds_sum" for phase in ("queue", "prefill", "decode")),
    *(
        f"{latency}_seconds_{part}"
        for latency in ("e2e_request_latency", "time_to_first_token", "inter_token_latency")
        for part in ("bucket", "count", "sum")
    ),
    *(f"request_time_per_output_token_seconds_{part}" for part in ("bucket", "count", "sum")),
)
BUCKETS = {
    "0.3 0.5 0.8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680": (
        "e2e_request_latency_seconds",
        *(f"request_{phase}_time_seconds" for phase in ("queue", "prefill", "decode", "inference")),
    ),
    "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1 2.5 5 7.5 10 20 40 80 160 640 2560": (
        "time_to_first_token_seconds",
    ),
    "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1 2.5 5 7.5 10 20 40 80": (
        "inter_token_latency_seconds",
        "request_time_per_output_token_seconds",
    ),
    "1 2 5 10 20 50 100 200 500 1000 2000 5000 10000 20000": (
        *(f"request_{kind}_tokens" for kind in ("prompt", "generation", "max_num_generation", "prefill_kv_computed")),
        "request_params_max_tokens",
    ),
    "1 8 16 32 64 128 256 512 1024 2048 4096 8192 16384": ("iteration_tokens_total",),
    "1 2 5 10 20": ("request_params_n",),
    "1 2 3 4 5 10 20": ("request_num_preemptions",),
}


@contextmanager
def changes(server, prefix="vllm:"):
    """What the block adds to each series, by its name and then the values of its own labels."""

    def series():
        return {
            " ".join([name.removeprefix(prefix), *(labels[key] for key in sorted(labels.keys() - common))]): value
            for name, labels, value, *_ in server.samples()
            if name.startswith(prefix)
        }

    common, added = {"model_name", "engine"}, {}
    before = series()
    yield added
    added |= {name: value - before.get(name, 0) for name, value in series().items()}


def labels_of(server, name):
    (labels,) = (sample.labels for sample in server.samples() if sample.name == name)
    return labels


@pytest.fixture(scope="module")
def crowded(long_model, tmp_path_factory):
    """Two adapters have one slot, and the KV cache is small."""
    modules = [f"{seed}={write_adapter(tmp_path_factory.mktemp('adapter'), long_model, seed)}" for seed in range(2)]
    flags = ["--enable-lora", "--max-loras", 1, "--lora-modules", *modules, "--api-key", "k", "--enforce-eager"]
    sizes = ["--max-num-seqs", 2, "--max-num-queued-reqs", 3, "--block-size", 32, "--num-gpu-blocks-override", 1024]
    with serving(long_model, *flags, *sizes) as server:
        server.http.headers.update(server.operator)
        yield server


def test_the_dashboards_find_their_series_before_any_request(crowded):
    names = {sample.name for sample in crowded.samples() if "model_name" in sample.labels}
    assert {f"vllm:{name}" for name in CHARTED} - names == set()


def test_the_buckets(server):
    found = {}
    for name, labels, *_ in server.samples():
        if name.startswith("vllm:") and "le" in labels:
            found.setdefault(name.removeprefix("vllm:").removesuffix("_bucket"), []).append(float(labels["le"]))
    assert found == {name: [*map(float, text.split()), math.inf] for text, names in BUCKETS.items() for name in names}


def test_what_one_request_adds(server):
    body = {"prompt": list(range(200, 240)), "max_tokens": 5, "ignore_eos": True}
    server.ask(**body)
    with changes(server) as added:
        began = time.monotonic()
        server.ask(**body)
        waited = time.monotonic() - began
    expected = {
        "prompt_tokens_total": 40,
        "prompt_tokens_by_source_total local_compute": 8,
        "prompt_tokens_by_source_total local_cache_hit": 32,
        "prompt_tokens_cached_total": 32,
        "generation_tokens_total": 5,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "request_success_total length": 1,
        "inter_token_latency_seconds_count": 4,
        "iteration_tokens_total_sum": 8 + 5,
        "iteration_tokens_total_bucket 1.0": 4,
        "iteration_tokens_total_bucket 8.0": 4,
        "iteration_tokens_total_bucket 16.0": 5,
        "request_prompt_tokens_sum": 40,
        "request_prefill_kv_computed_tokens_sum": 8,
        "request_generation_tokens_sum": 5,
        "request_generation_tokens_bucket 2.0": 0,
        "request_generation_tokens_bucket 5.0": 1,
        "request_generation_tokens_bucket +Inf": 1,
        "request_num_preemptions_sum": 0,
    }
    assert {name: added[name] for name in expected} == expected
    assert {count for name, count in added.items() if name.startswith("request_") and name.endswith("_count")} == {1}

    queue, prefill, decode, inference = (
        added[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode", "inference")
    )
    first_token, whole = added["time_to_first_token_seconds_sum"], added["e2e_request_latency_seconds_sum"]
    assert min(queue, prefill, decode) > 0
    assert queue + prefill < first_token < whole < waited and queue + inference < whole
    assert inference == pytest.approx(prefill + decode)
    assert added["request_time_per_output_token_seconds_sum"] == pytest.approx(decode / 4)
    assert added["inter_token_latency_seconds_sum"] == pytest.approx(whole - first_token)


def test_a_reply_of_one_token_has_no_time_per_token(server):
    with changes(server) as added:
        server.ask(prompt="a", max_tokens=1)
    assert [added[f"request_time_per_output_token_seconds_{part}"] for part in ("count", "sum")] == [1, 0]


def test_a_request_with_several_choices_has_one_n_and_one_longest_reply(server):
    with changes(server) as added:
        body = {"n": 4, "seed": 1, "max_tokens": 300, "stop_token_ids": list(range(20, 60)), "return_token_ids": True}
        lengths = [len(choice["token_ids"]) for choice in server.ask(prompt="a", **body)["choices"]]
    assert len(set(lengths)) > 1
    for name, count_and_sum in {
        "request_params_n": [1, 4],
        "request_max_num_generation_tokens": [1, max(lengths)],
        "request_generation_tokens": [4, sum(lengths)],
        "request_params_max_tokens": [4, 4 * 300],
    }.items():
        assert [added[f"{name}_count"], added[f"{name}_sum"]] == count_and_sum


def test_what_a_router_reads(server, crowded):
    def adapters():
        labels = labels_of(crowded, "vllm:lora_requests_info")
        return labels["max_lora"], labels["running_lora_adapters"], labels["waiting_lora_adapters"]

    def waiting():
        return [crowded.metric("vllm:num_requests_waiting_by_reason", reason=r) for r in ("capacity", "deferred")]

    cache = labels_of(crowded, "vllm:cache_config_info")
    assert (cache["block_size"], cache["num_gpu_blocks"], cache["enable_prefix_caching"]) == ("32", "1024", "True")
    assert crowded.metric("vllm:engine_sleep_state", sleep_state="awake") == 1
    assert time.time() <= crowded.metric("vllm:lora_requests_info") <= time.time()
    assert adapters() == ("1", "", "")
    with changes(crowded) as added, connect_and_send(crowded, ENDLESS | {"model": "0"}):
        wait_until(lambda: adapters() == ("1", "0", ""))
        with connect_and_send(crowded, ENDLESS | {"model": "1"}):
            wait_until(lambda: adapters() == ("1", "0", "1"))
            with connect_and_send(crowded, ENDLESS):
                wait_until(lambda: waiting() == [1, 1])
                assert crowded.post(prompt="a").status_code == 429
    assert [added[f"admission_rejections_total max_num_queued_{what}"] for what in ("reqs", "tokens")] == [1, 0]
    wait_until(lambda: adapters() == ("1", "", ""))
    assert "vllm:lora_requests_info" not in server.http.get("/metrics").text
    # Clients that left are not the server's errors.
    wait_until(lambda: crowded.metric("http_requests_total", handler="/v1/completions") == 4)
    assert crowded.metric("http_requests_total", handler="/v1/completions", status="4xx") == 4


def test_requests_are_counted_by_route_and_no_label_has_a_client_s_text(crowded):
    with changes(crowded, "http_") as added:
        began = time.monotonic()
        stream = crowded.post(messages=[{"role": "user", "content": "a"}], max_tokens=3, stream=True)
        assert crowded.http.post("/tokenize", headers={"Authorization": "Bearer wrong"}).status_code == 401
        for index in range(3):
            assert crowded.http.get(f"/private{index}?private").status_code == 404
            assert crowded.http.request(f"PRIVATE{index}", "/tokenize").status_code == 405
        with connect_and_send(crowded, {}, missing_bytes=10**18, route="/private") as boastful:
            assert status_of(boastful) == 404
        assert {crowded.http.get(path).status_code for path in ("/health", "/version", "/graphs")} == {200}
        chat = {"handler": "/v1/chat/completions"}
        wait_until(lambda: any(chat.items() <= sample.labels.items() for sample in crowded.samples()))
        waited = time.monotonic() - began
    assert {name: count for name, count in added.items() if name.startswith("requests_total") and count} == {
        "requests_total /v1/chat/completions POST 2xx": 1,
        "requests_total /tokenize POST 4xx": 1,
        "requests_total /tokenize other 4xx": 3,
        "requests_total none GET 4xx": 3,
        "requests_total none POST 4xx": 1,
    }
    assert added["request_duration_highr_seconds_count"] == 9
    assert 0 < added["request_duration_seconds_sum /v1/chat/completions POST"] < waited
    assert added["request_size_bytes_sum /v1/chat/completions"] == len(stream.request.content)
    assert added["response_size_bytes_sum /v1/chat/completions"] == len(stream.content)
    assert added["request_size_bytes_sum none"] == 0
    assert "private" not in crowded.http.get("/metrics").text.lower()


@pytest.mark.skipif(sys.platform != "linux", reason="They are read from /proc.")
def test_the_process_s_own(crowded):
    spent = crowded.metric("process_cpu_seconds_total")
    wait_until(lambda: crowded.metric("process_cpu_seconds_total") > spent)
    assert crowded.metric("process_resident_memory_bytes") > 50 << 20
    assert crowded.metric("process_start_time_seconds") < crowded.metric("vllm:request_params_n_created") + 1
