"""`/graphs`, the metrics and the log tell one story."""

import json
import re

import pytest

from support.engines import FIXED_DRAFTS
from support.serving import serving, wait_until
from support.tiny import write_tiny_llama
from surefoot.graphs.report import RunnerReport

QUICK_STATUS = "import surefoot.server.lifecycle as status; status.INTERVAL_SECONDS = 0.05"
LONG_REPLY = {"prompt": "a", "seed": 1, "max_tokens": 201, "ignore_eos": True}


def agreed_report(server):
    report = server.http.get("/graphs").json()
    assert server.metric("surefoot:async_depth") == report["async_depth"]
    assert server.metric("surefoot:overlapped_steps_total") == report["overlapped_steps"]
    for name, runner in report["runners"].items():
        assert re.findall(rf"INFO {name}: (.*)", server.log) == [RunnerReport(**runner).summary()]
        for key in ("graphs", "breaks_per_graph", "capture_seconds"):
            assert server.metric(f"surefoot:{key}", runner=name) == runner[key]
        modes = {key: runner[key] for key in ("requested_mode", "mode")}
        assert server.metric("surefoot:graph_mode", runner=name, **modes) == 1
        for path, count in runner["steps"].items():
            assert server.metric("surefoot:steps_total", runner=name, path=path) == count
    return report


def test_without_a_drafter(server):
    server.ask(**LONG_REPLY)
    assert list(agreed_report(server)["runners"]) == ["target"]
    samples = server.samples()
    assert {sample.labels["model_name"] for sample in samples} == {"tiny"}
    assert not [sample.name for sample in samples if "spec_decode" in sample.name or "drafter" in sample.name]


def test_what_one_request_adds_to_the_metrics(server):
    body = {"prompt": list(range(200, 240)), "max_tokens": 5, "ignore_eos": True}
    expected = {
        "vllm:prompt_tokens_total": 40,
        "vllm:generation_tokens_total": 5,
        "vllm:prefix_cache_queries_total": 40,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:num_preemptions_total": 0,
        "vllm:request_queue_time_seconds_count": 1,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 4,
        "vllm:e2e_request_latency_seconds_count": 1,
        "vllm:request_prompt_tokens_sum": 40,
        "vllm:request_generation_tokens_sum": 5,
    }
    server.ask(**body)
    before = {name: server.metric(name) for name in expected}
    ends = server.metric("vllm:request_success_total", finished_reason="length")
    server.ask(**body)
    assert {name: server.metric(name) - before[name] for name in expected} == expected
    assert server.metric("vllm:request_success_total", finished_reason="length") == ends + 1


@pytest.mark.parametrize(
    ("keys", "path"),
    [({}, "full"), ({"attention_backend": "torch"}, "piecewise"), ({"enforce_eager": True}, "eager")],
    ids=["captured", "piecewise", "eager"],
)
def test_a_model_that_drafts_for_itself(server, long_model, keys, path):
    config = json.dumps({"model": str(long_model), "num_speculative_tokens": 3, **keys, **FIXED_DRAFTS})
    with serving(long_model, "--speculative-config", config, prelude=QUICK_STATUS) as drafting:
        assert drafting.ask(**LONG_REPLY)["choices"] == server.ask(**LONG_REPLY)["choices"]
        wait_until(lambda: re.search(r"status: .* 0 running, 0 waiting, cache 0.0% used", drafting.log))
        drafter = agreed_report(drafting)["runners"]["drafter"]
        assert [name for name, count in drafter["steps"].items() if count] == [path]
        assert (drafter["graphs"] > 0) == ("drafter: captured" in drafting.log) == (path != "eager")
        assert (drafter["breaks_per_graph"] > 0) == (path == "piecewise")
        assert drafting.metric("surefoot:drafter_acceptance_alarm") == 0
        if path != "piecewise":  # With another attention backend, the drafter's bits are not the target's.
            assert drafting.metric("vllm:spec_decode_num_drafts_total") == 50
            assert drafting.metric("vllm:spec_decode_num_draft_tokens_total") == 150
            assert drafting.metric("vllm:spec_decode_num_accepted_tokens_total") == 150
            assert drafting.metric("surefoot:drafts_chosen") == 3
            assert drafting.metric("surefoot:drafting_steps_total", drafts="3") > 50
            assert drafting.metric("surefoot:drafting_steps_total", drafts="0") == 0
            for position in "012":
                assert drafting.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position=position) == 50
            assert set(re.findall(r"mean acceptance length (\S+)", drafting.log)) == {"4.00"}


def test_a_drafter_of_another_seed_raises_the_alarm(long_model, tmp_path):
    stranger = write_tiny_llama(tmp_path, seed=1, max_position_embeddings=32768)
    name = 'odd "name"\\'
    flags = ["--speculative-config.model", stranger, "--speculative-config.num_speculative_tokens", 2]
    with serving(long_model, *flags, "-sc.enable_adaptive_verification=false", "--served-model-name", name) as server:
        assert server.metric("surefoot:drafter_acceptance_alarm") == 0
        server.ask(**LONG_REPLY, temperature=0)
        assert server.metric("surefoot:drafter_acceptance_alarm", model_name=name) == 1
        assert "WARNING drafter: acceptance is near zero" in server.log
