"""An encoder runs in slices between steps, so other requests go on beside it."""

import pytest

from support.audio import saying, sound
from support.engines import client_of, crowd, engine_for, make_requests, params, reference, run_to_the_end, step
from support.families import tiny_family
from support.families.vision import QWEN3_VL
from support.families.voxtral import VOXTRAL
from support.images import noise, showing, tiny_vision
from surefoot.runner.encoder import EncoderRunner

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "enforce_eager": True, "async_scheduling": False}
STREAM = crowd(1)[0][0], params(max_tokens=400)


@pytest.fixture(params=["audio", "image"])
def case(request):
    """An engine, and a function that makes a prompt of one feature."""
    is_audio = request.param == "audio"
    with engine_for(tiny_family(VOXTRAL) if is_audio else tiny_vision(QWEN3_VL), **SMALL) as engine:

        def prompt(seed):
            messages = saying(sound(0.7, seed)) if is_audio else showing(noise(36, 36, seed))
            return client_of(engine).inputs.encode_chat(engine.tokenizer.read_chat(messages)), params(seed)

        yield engine, prompt


def report(engine):
    (encoders,) = (value for name, value in engine.graph_report().items() if name.endswith("_encoders"))
    steps, done, reused = (encoders["target"][name] for name in ("steps", *list(encoders["target"])[1:3]))
    return steps, done, reused


def add(engine, *prompts):
    for request in (requests := make_requests(engine, prompts)):
        engine.add(request)
    return requests


def step_into_the_encoder(engine):
    while report(engine)[0] < 2:
        step(engine)
    assert report(engine)[1] == 0


def test_a_stream_gets_a_token_in_every_step_of_an_encoder(case):
    engine, prompt = case
    (stream,) = add(engine, STREAM)
    step(engine)
    add(engine, prompt(1))
    while report(engine)[1] == 0:
        assert [update.request for update in step(engine)] == [stream]
    assert report(engine)[0] > 4


def test_text_that_comes_later_need_not_wait(case):
    engine, prompt = case
    add(engine, prompt(1))
    step_into_the_encoder(engine)
    (later,) = add(engine, crowd(1)[0])
    assert [update.request for update in step(engine)] == [later] and report(engine)[1] == 0


@pytest.mark.parametrize("ending", ["abort", "preempt"])
def test_a_request_that_leaves_frees_the_encoder(case, ending):
    engine, prompt = case
    (first,) = add(engine, prompt(1))
    step_into_the_encoder(engine)
    if ending == "preempt":
        engine.preempt_newest()
    engine.abort([first.id])
    prompts = [prompt(2), prompt(1), prompt(2)]
    assert run_to_the_end(engine, make_requests(engine, prompts)) == (reference(engine.options.model, prompts), {})
    assert report(engine)[1] == 2


def test_a_failure_in_a_slice_ends_only_its_request(case, monkeypatch):
    engine, prompt = case
    prompts, launch = [prompt(1), prompt(2)], EncoderRunner.launch
    expected = reference(engine.options.model, prompts)

    def failing(self, given):
        if report(engine)[0] == 3 and not engine.stats().counters.failed_steps:
            raise MemoryError
        launch(self, given)

    monkeypatch.setattr(EncoderRunner, "launch", failing)
    replies, errors = run_to_the_end(engine, make_requests(engine, prompts))
    assert list(errors) == [0] and replies[1] == expected[1]
