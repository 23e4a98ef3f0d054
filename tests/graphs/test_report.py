"""The report and the log tell of the graphs that exist and the steps that ran, as seen from the backend."""

import json
import logging
from collections import Counter

import pytest

from support.engines import FIXED_DRAFTS, MODES, crowd, engine_for, paths_taken, play, reference, runner_report
from surefoot import LLM
from surefoot.backends import interface
from surefoot.backends.devices import open_backend, resolve_device
from surefoot.config.speculative import NO_DRAFTS
from surefoot.models import loader
from surefoot.ops.needs import CaptureSupport, Support

LAYERS = 2
STAGES = 2  # Forward and sampling.


@pytest.fixture
def backend_calls(monkeypatch):
    calls, backend = Counter(), open_backend("auto")
    backend.close()

    def counting(real):
        return lambda *arguments: (calls.update([real.__name__]), real(*arguments))[1]

    for name in ("end_capture", "replay", "run_eagerly"):
        monkeypatch.setattr(type(backend), name, counting(getattr(type(backend), name)))
    return calls


@pytest.mark.parametrize("mode", MODES)
def test_the_report_counts_what_the_backend_did(tiny, mode, backend_calls, caplog):
    caplog.set_level(logging.INFO)
    with engine_for(tiny, mode, max_num_seqs=4) as engine:
        captured = backend_calls.pop("end_capture", 0)
        backend_calls.clear()
        play(engine, crowd(3))
        report = runner_report(engine)
    graphs, steps = report["graphs_by_path"], report["steps"]
    assert report["graphs"] == graphs["full"] + graphs["piecewise"]
    assert captured == STAGES * report["graphs"] + LAYERS * graphs["piecewise"]
    assert backend_calls["replay"] == STAGES * (steps["full"] + steps["piecewise"]) + LAYERS * steps["piecewise"]
    assert backend_calls["run_eagerly"] == STAGES * steps["eager"] + LAYERS * steps["piecewise"]
    assert report["breaks_per_graph"] == (LAYERS if "PIECEWISE" in mode else 0)
    assert (report["requested_mode"], report["mode"]) == (mode, mode)
    (line,) = [message for message in caplog.messages if message.startswith("target:")]
    if mode == "NONE":
        assert line == "target: runs eagerly: cudagraph_mode NONE was requested"
        assert report["capture_seconds"] == report["checked_graphs"] == 0
    else:
        assert line.startswith(f"target: captured {report['graphs']} graphs in mode {mode} ")
        assert report["capture_seconds"] > 0 and report["checked_graphs"] > 0


def test_the_default_is_whole_graphs_with_overlap(tiny):
    with LLM(tiny) as llm:
        report = json.loads(json.dumps(llm.graph_report()))
    assert (report["device"], report["async_depth"], report["overlapped_steps"]) == (resolve_device("auto"), 2, 0)
    assert list(report["runners"]) == ["target"]
    target = report["runners"]["target"]
    assert (target["mode"], target["reasons"], sum(target["steps"].values())) == ("FULL", [], 0)


def test_enforce_eager_gives_its_reason(tiny):
    with engine_for(tiny, "PIECEWISE", enforce_eager=True) as engine:
        report = runner_report(engine)
    assert [report[name] for name in ("requested_mode", "mode", "graphs")] == ["PIECEWISE", "NONE", 0]
    assert report["reasons"] == ["enforce_eager is set"]


def test_torch_attention_gives_its_reason(tiny, caplog):
    caplog.set_level(logging.INFO)
    with engine_for(tiny, attention_backend="torch", max_num_seqs=2) as engine:
        report = runner_report(engine)
    assert report["reasons"] == ["torch attention cannot be captured at all, so FULL became PIECEWISE"]
    assert (report["mode"], report["breaks"]) == ("PIECEWISE", {"attention": LAYERS})
    assert report["reasons"][0] in caplog.text


@pytest.mark.parametrize(("drafts", "paths"), [(0, {"full", "piecewise"}), (3, {"piecewise"})])
@pytest.mark.parametrize("level", [Support.SINGLE_TOKEN_DECODE, Support.UNIFORM_BATCH])
def test_attention_of_a_middle_level_is_whole_only_where_it_may_be(tiny, monkeypatch, level, drafts, paths):
    expected = reference(tiny, crowd(3))
    monkeypatch.setattr(
        loader,
        "attention_backend",
        lambda _, ops: interface.AttentionBackend(CaptureSupport(level, "weak"), ops),
    )
    speculation = {"method": "ngram", "num_speculative_tokens": drafts, **FIXED_DRAFTS} if drafts else NO_DRAFTS
    with engine_for(tiny, max_num_seqs=4, speculative_config=speculation) as engine:
        assert play(engine, crowd(3)) == expected
        assert paths_taken(engine) == paths
