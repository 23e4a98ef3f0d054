"""Who waits for whom when requests have media."""

import random

import pytest

from support.audio import saying, sound
from support.engines import client_of, engine_for, make_requests, params, random_ids, reference, run_to_the_end, step
from support.families import tiny_family
from support.families.vision import GEMMA3
from support.families.voxtral import VOXTRAL, WINDOW_SECONDS
from support.images import noise, showing, tiny_vision
from surefoot.spec_decode.lookup import LookupPolicy

# A chunk reaches into the next window of audio, and a window takes several steps.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "enforce_eager": True}
STREAM = random_ids(3), params(max_tokens=400)


def prompt_of(engine, messages):
    return client_of(engine).inputs.encode_chat(engine.tokenizer.read_chat(messages)), params(max_tokens=2)


def clip(engine, windows, seed=0):
    return prompt_of(engine, saying(sound((windows - 0.1) * WINDOW_SECONDS, seed)))


def add(engine, prompt, priority=0):
    (request,) = make_requests(engine, [prompt], priority=priority)
    engine.add(request)
    return request


def encoder_report(engine):
    return engine.graph_report()["audio_encoders"]["target"]


def until_its_token(engine, request):
    while request.first_token_at is None:
        step(engine)


def assert_replies_are_the_references(engine, requests, prompts):
    while engine.has_work:
        step(engine)
    replies = [request.token_ids[len(request.prompt_token_ids) :] for request in requests]
    assert replies == [reply.token_ids for reply in reference(engine.options.model, prompts)]


@pytest.mark.parametrize("text_between", [False, True])
def test_an_urgent_request_waits_for_one_feature_only(text_between):
    """A text of middle priority takes every token, so the request that has the encoder gets no turn."""
    with engine_for(tiny_family(VOXTRAL), async_scheduling=False, **SMALL) as engine:
        prompts = [clip(engine, 6), clip(engine, 1, seed=1), *[(random_ids(450), params(max_tokens=1))] * text_between]
        long = add(engine, prompts[0], priority=2)
        step(engine)
        assert encoder_report(engine)["steps"] > 0 == encoder_report(engine)["windows"]
        urgent, *text = (add(engine, prompt, priority) for priority, prompt in enumerate(prompts[1:]))
        until_its_token(engine, urgent)
        assert encoder_report(engine)["windows"] == 2
        assert all(each.first_token_at is None for each in text)
        assert_replies_are_the_references(engine, [long, urgent, *text], prompts)


def test_a_feature_that_two_requests_want_is_finished_once():
    with engine_for(tiny_family(VOXTRAL), **SMALL) as engine:
        prompts = [clip(engine, 1)] * 2
        first = add(engine, prompts[0], priority=1)
        step(engine)
        assert_replies_are_the_references(engine, [first, add(engine, prompts[1])], prompts)
        assert (encoder_report(engine)["windows"], encoder_report(engine)["reused_windows"]) == (1, 1)


def test_features_in_the_encoder_cache_do_not_make_a_prompt_long():
    with engine_for(tiny_family(VOXTRAL), **SMALL) as engine:
        (request,), encoders = make_requests(engine, [clip(engine, 2)]), engine._scheduler._encoders
        assert encoders.work_after(request, 0) > 0
        run_to_the_end(engine, make_requests(engine, [clip(engine, 2)]))
        assert encoders.work_after(request, 0) == 0


@pytest.mark.parametrize("seconds", [0, 0.35])
def test_an_image_that_fills_a_step_does_not_wait_for_the_streams_to_end(seconds):
    with engine_for(tiny_vision(GEMMA3), **SMALL | {"prefill_step_seconds": seconds}) as engine:
        prompts = [STREAM, STREAM, prompt_of(engine, showing(noise(30, 30)))]
        assert engine.runner.capacity.max_num_batched_tokens == len(prompts[2][0].mm_features[0].positions)
        *streams, image = (add(engine, prompt) for prompt in prompts)
        until_its_token(engine, image)
        assert all(len(each.token_ids) < 100 for each in streams)
        engine.abort(each.id for each in streams)
        assert_replies_are_the_references(engine, [image], prompts[2:])


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("modality", ["audio", "image"])
def test_random_priorities_aborts_and_preemptions(modality, caching):
    draws, model = random.Random(caching), tiny_family(VOXTRAL) if modality == "audio" else tiny_vision(GEMMA3)
    media = [sound(0.7, seed) if modality == "audio" else noise(30, 30, seed) for seed in range(4)]
    flags = {"enable_prefix_caching": caching, "num_gpu_blocks_override": 16, "max_model_len": 192}
    with engine_for(model, **SMALL, **flags) as engine:
        messages = [(saying if modality == "audio" else showing)(*draws.choices(media, k=2)) for _ in range(16)]
        prompts = [(prompt_of(engine, each)[0], params(index)) for index, each in enumerate(messages)]
        requests, aborted = [], set()
        for prompt in prompts:
            requests.append(add(engine, prompt, draws.randrange(3)))
            for _ in range(draws.randrange(5)):
                step(engine)
            if draws.random() < 0.3:
                engine.preempt_newest()
            elif draws.random() < 0.3:
                aborted.add(victim := draws.choice(requests[-3:]))
                engine.abort([victim.id])
        kept = [pair for pair in zip(requests, prompts, strict=True) if pair[0] not in aborted]
        assert_replies_are_the_references(engine, *zip(*kept, strict=True))
        assert aborted and engine.stats().counters.preemptions > 0 == engine.stats().used_blocks


def test_an_encoders_time_is_not_taken_for_the_cost_of_drafts(monkeypatch):
    seconds = []
    monkeypatch.setattr(LookupPolicy, "record", lambda *given: seconds.append(given[-1]))
    flags = SMALL | {"max_num_batched_tokens": 6, "speculative_config": None, "async_scheduling": False}
    with engine_for(tiny_family(VOXTRAL), **flags) as engine:
        add(engine, STREAM)
        for _ in range(3):
            step(engine)
        assert seconds[-1] > 0
        seconds.clear()
        add(engine, clip(engine, 1))
        while encoder_report(engine)["windows"] == 0:
            step(engine)
    assert len(seconds) > 4 and set(seconds) == {None}
