"""Priorities, cache salts, truncation and bad words."""

import pytest

from support.engines import (
    FIXED_DRAFTS,
    crowd,
    engine_for,
    hold_device_for_two_steps,
    params,
    play,
    random_ids,
    reference,
)
from surefoot import LLM, EngineError, RequestError, SamplingParams
from surefoot.checkpoint import Tokenizer
from surefoot.engine.outputs import CompletionOutput, append_delta
from surefoot.engine.streaming import stream_updates


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, max_num_seqs=1, max_model_len=64, enforce_eager=True) as llm:
        yield llm


def test_a_lower_priority_goes_first_and_equals_keep_their_order(llm, tiny):
    priorities, engine = [3, 0, -1, 0, 3], llm._engine
    requests = [engine.intake.requests(*prompt, priority=p)[0] for prompt, p in zip(crowd(5), priorities, strict=True)]
    finished = [requests.index(update.request) for update in stream_updates(engine, requests) if update.final]
    assert finished == [2, 1, 3, 0, 4]
    results = llm.generate(*map(list, zip(*crowd(5), strict=True)), priority=priorities)
    assert [result.outputs[0] for result in results] == reference(tiny, crowd(5))


@pytest.mark.parametrize(("later_priority", "victim"), [(0, 1), (-1, 0)])
def test_a_full_cache_preempts_the_highest_priority_number(tiny, later_priority, victim):
    prompts = [(random_ids(10, index), params(index, max_tokens=40)) for index in range(2)]
    with engine_for(tiny, num_gpu_blocks_override=4, max_num_seqs=2) as engine:
        first, later = (
            engine.intake.requests(*p, priority=n)[0] for p, n in zip(prompts, (0, later_priority), strict=True)
        )
        replies, finished = {first: CompletionOutput(0), later: CompletionOutput(0)}, []
        engine.add(first)
        updates = engine.step()
        for update in [*updates, *stream_updates(engine, [later])]:
            append_delta(replies[update.request], update.delta)
            finished += [update.request] * update.final
        assert finished[-1] is (first, later)[victim]
        assert engine.stats().counters.preemptions > 0
    assert list(replies.values()) == reference(tiny, prompts)


def test_only_requests_with_the_same_salt_share_a_prefix(llm):
    def cached(salt):
        requests = llm._engine.intake.requests(random_ids(40, 77), params(max_tokens=1), cache_salt=salt)
        list(stream_updates(llm._engine, requests))
        return requests[0].cached_tokens

    assert [cached(salt) for salt in ("a", None, "b", "\ud800", "a", None)] == [0, 0, 0, 0, 32, 32]


@pytest.mark.parametrize(("truncate", "max_tokens", "kept"), [(5, 4, 5), (-1, 4, 60), (-1, None, 63)])
def test_truncation_keeps_the_end_of_the_prompt(llm, truncate, max_tokens, kept):
    prompt = random_ids(100)
    (result,) = llm.generate(prompt, params(truncate_prompt_tokens=truncate, max_tokens=max_tokens))
    assert [result.outputs] == [r.outputs for r in llm.generate(prompt[-kept:], params(max_tokens=max_tokens))]
    assert result.prompt_token_ids == prompt[-kept:]


@pytest.mark.parametrize("drafter", ["ngram", "itself"])
def test_no_bad_word_is_completed_under_overlap_and_drafts(tiny, drafter):
    x, y, z = Tokenizer.open(str(tiny)).encode("xyz", add_special_tokens=False)
    options = {"allowed_token_ids": [x, y, z], "temperature": 5, "max_tokens": 80}
    free, banning = (
        [([x, y], params(seed=seed, bad_words=words, **options)) for seed in range(4)]
        for words in (None, ["xyz", " zz", "yxyxy"])
    )
    speculation = {"model": tiny if drafter == "itself" else drafter, "num_speculative_tokens": 3, **FIXED_DRAFTS}
    with engine_for(tiny, max_num_seqs=8, speculative_config=speculation) as engine:
        hold_device_for_two_steps(engine)
        replies = play(engine, free + banning)
        assert replies == reference(tiny, free + banning)
        acceptance = engine.stats().acceptance
        assert engine.stats().counters.overlapped_steps > 0 < acceptance.accepted_tokens
        assert (acceptance.accepted_tokens == acceptance.draft_tokens) == (drafter == "itself")
    for word in ("xyz", "zz", "yxyxy"):
        assert any(word in reply.text for reply in replies[:4])
        assert not any(word in reply.text for reply in replies[4:])


def test_a_bad_word_may_begin_in_the_prompt_and_is_also_banned_after_a_space(llm):
    z, b, spaced_b = (llm._engine.tokenizer.encode(text, add_special_tokens=False)[0] for text in ("z", "b", " b"))
    (result,) = llm.generate("xy", params(bad_words=["xyz"], allowed_token_ids=[z], max_tokens=1))
    assert result.outputs[0].text == "z"
    with pytest.raises(EngineError, match="No token can follow"):
        llm.generate("xy", params(bad_words=["b"], allowed_token_ids=[b, spaced_b]))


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
        llm._engine.intake.requests([5], SamplingParams(**options), **keywords)
    assert refusal.value.param in options | keywords


def test_each_prompt_needs_a_priority(llm):
    with pytest.raises(RequestError, match="priority must be a list of 2 integers"):
        llm.generate(["a", "b"], priority=[1])
