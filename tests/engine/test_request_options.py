"""Priorities, cache salts, seeds, truncation and choices."""

import pytest

from support.engines import (
    crowd,
    engine_for,
    make_requests,
    params,
    play,
    random_ids,
    reference,
    run_to_the_end,
    step,
    stream_updates,
)
from surefoot import LLM, RequestError, SamplingParams
from surefoot.frontend import input_processor
from surefoot.outputs import CompletionOutput, append_delta
from surefoot.scheduler import scheduler


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, max_num_seqs=1, max_model_len=64, enforce_eager=True) as llm:
        yield llm


def test_a_lower_priority_goes_first_and_equals_keep_their_order(llm, tiny):
    priorities, engine = [3, 0, -1, 0, 3], llm._engine.core
    requests = [make_requests(engine, [prompt], priority=p)[0] for prompt, p in zip(crowd(5), priorities, strict=True)]
    finished = [requests.index(update.request) for update in stream_updates(engine, requests) if update.final]
    assert finished == [2, 1, 3, 0, 4]
    results = llm.generate(*map(list, zip(*crowd(5), strict=True)), priority=priorities)
    assert [result.outputs[0] for result in results] == reference(tiny, crowd(5))


@pytest.mark.parametrize(("later_priority", "victim"), [(0, 1), (-1, 0)])
def test_a_full_cache_preempts_the_highest_priority_number(tiny, later_priority, victim):
    prompts = [(random_ids(10, index), params(index, max_tokens=40)) for index in range(2)]
    with engine_for(tiny, num_gpu_blocks_override=4, max_num_seqs=2) as engine:
        first, later = (
            make_requests(engine, [p], priority=n)[0] for p, n in zip(prompts, (0, later_priority), strict=True)
        )
        replies, finished = {first: CompletionOutput(0), later: CompletionOutput(0)}, []
        engine.add(first)
        updates = step(engine)
        for update in [*updates, *stream_updates(engine, [later])]:
            append_delta(replies[update.request], update.delta)
            finished += [update.request] * update.final
        assert finished[-1] is (first, later)[victim]
        assert engine.stats().counters.preemptions > 0
    assert list(replies.values()) == reference(tiny, prompts)


def test_only_requests_with_the_same_salt_share_a_prefix(llm):
    def cached(salt):
        requests = make_requests(llm._engine.core, [(random_ids(40, 77), params(max_tokens=1))], cache_salt=salt)
        list(stream_updates(llm._engine.core, requests))
        return requests[0].cached_tokens

    assert [cached(salt) for salt in ("a", None, "b", "\ud800", "a", None)] == [0, 0, 0, 0, 32, 32]


@pytest.mark.parametrize(("truncate", "max_tokens", "kept"), [(5, 4, 5), (-1, 4, 60), (-1, None, 63)])
def test_truncation_keeps_the_end_of_the_prompt(llm, truncate, max_tokens, kept):
    prompt = random_ids(100)
    (result,) = llm.generate(prompt, params(truncate_prompt_tokens=truncate, max_tokens=max_tokens))
    assert [result.outputs] == [r.outputs for r in llm.generate(prompt[-kept:], params(max_tokens=max_tokens))]
    assert result.prompt_token_ids == prompt[-kept:]


def test_choices_share_one_prefill_while_other_prompts_go_ahead(tiny):
    prompts = [(random_ids(100), params(1, n=3)), (random_ids(90), params(2, n=2)), *crowd(1)]
    with engine_for(tiny, enforce_eager=True, max_num_seqs=8) as engine:
        requests = make_requests(engine, prompts)
        replies, _ = run_to_the_end(engine, requests)
    assert replies == reference(tiny, prompts)
    assert [request.cached_tokens for request in requests] == [0, 96, 96, 0, 80, 0]
    assert requests[-1].first_scheduled_at < requests[1].first_scheduled_at


def test_a_choice_takes_over_the_prefill_of_one_that_is_aborted(tiny):
    prompts = [(random_ids(100), params(1, n=3))]
    with engine_for(tiny, enforce_eager=True, max_num_batched_tokens=32) as engine:
        first, *others = make_requests(engine, prompts)
        engine.add(first)
        engine.step()
        engine.abort([first.id])
        assert run_to_the_end(engine, others) == (reference(tiny, prompts)[1:], {})
    assert [request.cached_tokens for request in others] == [32, 96]


@pytest.mark.parametrize(("limit", "admitted"), [(200, 2), (201, 3)])
def test_a_step_admits_a_bounded_number_of_cached_tokens(tiny, monkeypatch, limit, admitted):
    monkeypatch.setattr(scheduler, "ADMITTED_TOKENS", limit)
    with engine_for(tiny, enforce_eager=True, async_scheduling=False, max_num_seqs=8) as engine:
        play(engine, [(random_ids(100), params(max_tokens=1))])
        for request in make_requests(engine, [(random_ids(100), params(n=8))]):
            engine.add(request)
        assert [len(engine.step()) for _ in range(2)] == [admitted, 2 * admitted]


def test_what_grows_with_a_request_is_made_once_for_its_choices(llm):
    costly = params(n=2, allowed_token_ids=range(320), logit_bias={5: 1}, bad_words=["xy"], max_tokens=2)
    first, second = requests = make_requests(llm._engine.core, [(random_ids(40, 78), costly)])
    list(stream_updates(llm._engine.core, requests))
    assert first.rules is second.rules
    assert [id(each) for each in first.block_hashes] == [id(each) for each in second.block_hashes] != []


def test_one_salt_can_neither_follow_nor_advance_the_seeds_of_another(tiny, monkeypatch):
    def seeds(salts, **flags):
        with engine_for(tiny, enforce_eager=True, **flags) as engine:
            return [make_requests(engine, [([5], SamplingParams())], cache_salt=salt)[0].seed for salt in salts]

    monkeypatch.setattr(input_processor, "MAX_SEEDED_SALTS", 2)
    alone, mixed = seeds(["a", "a", "b", "c"], seed=0), seeds(["b", "a", None, "b", "a", "c"], seed=0)
    assert alone[:3] == [mixed[1], mixed[4], mixed[0]]
    assert len({*mixed, alone[3], *seeds([None]), *seeds([None])}) == 9


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({}, {"priority": 1.5}, "priority must be an integer"),
        ({}, {"cache_salt": ""}, "cache_salt must be a string that is not empty"),
        ({}, {"cache_salt": "s" * 1025}, "cache_salt must be at most 1,024 characters"),
        ({"truncate_prompt_tokens": 0}, {}, "truncate_prompt_tokens must be at least 1, or -1"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 64}, {}, "max_tokens must be below 64"),
        ({"prompt_logprobs": 21}, {}, "prompt_logprobs must be at most 20"),
        ({"bad_words": "word"}, {}, "bad_words must be a list"),
        ({"bad_words": [" "]}, {}, "has no token"),
        ({"bad_words": ["\ud800"]}, {}, "lone surrogate"),
        ({"bad_words": ["x" * 256] * 16}, {}, "there is room for 4,096"),
    ],
)
def test_refusals(llm, options, keywords, message):
    with pytest.raises(RequestError, match=message) as refusal:
        make_requests(llm._engine.core, [([5], SamplingParams(**options))], **keywords)
    assert refusal.value.param in options | keywords


def test_each_prompt_needs_a_priority(llm):
    with pytest.raises(RequestError, match="priority must be an integer, or a list of 2"):
        llm.generate(["a", "b"], priority=[1])
