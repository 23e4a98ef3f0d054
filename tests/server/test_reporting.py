"""`/graphs`, the metrics and the log tell one story."""

import json
import re
from dataclasses import replace

import pytest

from support.engines import FIXED_DRAFTS, engine_for, params, play, random_ids
from support.serving import serving, wait_until
from support.tiny import write_tiny_llama
from surefoot.graphs.report import RunnerReport
from surefoot.server.logs import status_line
from surefoot.spec_decode.acceptance import Idle

QUICK_STATUS = "import surefoot.server.logs as logs; logs.STATUS_SECONDS = 0.05"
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
    for kind, drafter in report["drafting"]["drafters"].items():
        assert server.metric("surefoot:drafter_in_use", drafter=kind, method=drafter["method"]) == drafter["in_use"]
        for reason in Idle:
            assert server.metric("surefoot:drafter_idle", drafter=kind, reason=reason) == (drafter["reason"] == reason)
        if drafter["estimated_speedup"] is not None:
            assert server.metric("surefoot:drafter_estimated_speedup", drafter=kind) == drafter["estimated_speedup"]
        for key in ("drafts", "draft_tokens", "accepted_tokens"):
            assert server.metric(f"surefoot:drafter_{key}_total", drafter=kind) == drafter[key]
    return report


def test_without_a_model_drafter(server):
    server.ask(**LONG_REPLY)
    assert list(agreed_report(server)["runners"]) == ["target"]
    samples = server.samples()
    ours = [sample.labels for sample in samples if sample.name.startswith(("vllm:", "surefoot:"))]
    assert {(labels["model_name"], labels["engine"]) for labels in ours} == {("tiny", "0")}
    assert (
        server.metric("vllm:spec_decode_num_drafts_total")
        == server.http.get("/graphs").json()["drafting"]["drafters"]["lookup"]["drafts"]
    )


def test_the_status_line_has_the_speed_of_what_was_computed(tiny):
    with engine_for(tiny, enforce_eager=True) as engine:
        play(engine, [(random_ids(40), params(max_tokens=6))])
        before = engine.stats()
        play(engine, [(random_ids(40), params(max_tokens=6))])
        after = replace(engine.stats(), used_blocks=3, total_blocks=30_000)
    load = "0 running, 0 waiting, cache 0.0% used (48 tokens)"
    speeds = "prompt 4.0 tokens/s, generation 3.0 tokens/s"
    assert status_line(before, after, 2, 16) == f"status: {speeds}, {load}, prefix hit rate 80.0%"
    assert status_line(after, replace(after, current_step_seconds=14), 0, 16) == (
        f"status: one step has run for 14 s, {load}"
    )


@pytest.mark.parametrize(
    ("keys", "path"),
    [({}, "full"), ({"attention_backend": "torch"}, "piecewise"), ({"enforce_eager": True}, "eager")],
    ids=["captured", "piecewise", "eager"],
)
def test_a_model_that_drafts_for_itself(server, long_model, keys, path):
    config = json.dumps({"model": str(long_model), "num_speculative_tokens": 3, **keys, **FIXED_DRAFTS})
    flags = ["--speculative-config", config, "--per-request-spec-decode-metrics", "summary"]
    with serving(long_model, *flags, prelude=QUICK_STATUS) as drafting:
        reply, plain = drafting.ask(**LONG_REPLY), server.ask(**LONG_REPLY)
        assert reply["choices"] == plain["choices"] and "metrics" not in plain
        wait_until(lambda: re.search(r"status: .* 0 running, 0 waiting, cache 0.0% used \(0 tokens\)", drafting.log))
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
            assert "; draft_model drafter: in use, mean acceptance length 4.00" in drafting.log
            assert reply["metrics"]["speculative_decoding"]["acceptance_histogram"] == [0, 0, 0, 50]
        body = {**LONG_REPLY, "stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = map(
            json.loads, re.findall(r"data: (\{.*)", drafting.http.post("/v1/completions", json=body).text)
        )
        assert last["metrics"] == reply["metrics"] and not any("metrics" in chunk for chunk in chunks)
        assert "metrics" not in drafting.ask(prompt="a", n=2)


def test_a_drafter_of_another_seed_raises_the_alarm(long_model, tmp_path):
    stranger = write_tiny_llama(tmp_path, seed=1, max_position_embeddings=32768)
    name = 'odd "name"\\'
    flags = ["--speculative-config.model", stranger, "--speculative-config.num_speculative_tokens", 2]
    with serving(long_model, *flags, "-sc.enable_adaptive_verification=false", "--served-model-name", name) as server:
        assert server.metric("surefoot:drafter_acceptance_alarm") == 0
        server.ask(**LONG_REPLY, temperature=0)
        assert server.metric("surefoot:drafter_acceptance_alarm", model_name=name) == 1
        assert "WARNING drafter: acceptance is near zero" in server.log
