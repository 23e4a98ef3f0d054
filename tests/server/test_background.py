import queue
from contextlib import closing

import pytest

from surefoot import EngineError, SamplingParams
from surefoot.config.options import EngineOptions
from surefoot.engine.background import BackgroundEngine
from surefoot.engine.core import EngineCore


@pytest.fixture
def background(long_model):
    with closing(BackgroundEngine(EngineCore(EngineOptions(model=str(long_model))))) as background:
        yield background


def choices(background, n, max_tokens):
    return background.engine.intake.requests([5, 6], SamplingParams(n=n, max_tokens=max_tokens, ignore_eos=True))


def test_a_listener_gets_a_step_in_one_call(background):
    calls, requests = queue.Queue(), choices(background, 3, 2)
    background.submit(requests, calls.put)
    for final in (False, True):
        assert [(update.request, update.final) for update in calls.get(timeout=30)] == [(r, final) for r in requests]


def test_a_step_that_raises_fails_every_request(background, monkeypatch):
    monkeypatch.setattr(background.engine, "_settle_oldest", lambda: 1 / 0)
    calls, requests = queue.Queue(), choices(background, 2, 2)
    background.submit(requests, calls.put)
    assert [(update.request, update.error) for update in calls.get(timeout=30)] == [
        (request, background.error) for request in requests
    ]
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        background.submit(choices(background, 1, 2), calls.put)


def test_a_listener_that_raises_leaves_no_other_waiting(background):
    calls = queue.Queue()
    background.submit(choices(background, 1, 30000), calls.put)
    background.submit(choices(background, 1, 2), lambda _: 1 / 0)
    while not (update := calls.get(timeout=30)[0]).final:
        pass
    assert "ZeroDivisionError" in str(update.error)
