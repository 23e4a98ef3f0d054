"""Prompt logprobs are those that decoding gives for the same tokens, however the prompt is run."""

import math

import pytest
from safetensors.torch import load_file, save_file

from support.engines import (
    FIXED_DRAFTS,
    REFERENCE,
    crowd,
    engine_for,
    make_requests,
    params,
    random_ids,
    reference,
    step,
)
from support.tiny import write_tiny_llama
from surefoot import LLM, EngineError, SamplingParams
from surefoot.outputs import CompletionOutput, append_delta

pytestmark = pytest.mark.usefixtures("long_mask_waits")  # `bad_words` has masks.

# Longer than two slabs of logits.
LENGTH = 200


@pytest.fixture(scope="module")
def decoded(tiny):
    """A text that the reference run wrote, and the logprobs that it gave meanwhile."""
    (reply,) = reference(tiny, [([5], params(1, max_tokens=LENGTH - 1))])
    return [5, *reply.token_ids], [None, *reply.logprobs]


def asking(**overrides):
    # None of the options that steer sampling may touch a prompt logprob.
    steering = {"allowed_token_ids": [7, 8], "logit_bias": {7: 3}, "repetition_penalty": 1.5, "bad_words": ["a"]}
    return params(3, **{"prompt_logprobs": 2, "logprobs": 0} | steering | overrides)


def run(engine, prompts, preempt_at=()):
    """The replies, and each request's prompt logprobs as they were at its first update."""
    replies = {request: CompletionOutput(request.index) for request in make_requests(engine, prompts)}
    prompt_logprobs, steps = {}, 0
    for request in replies:
        engine.add(request)
    while engine.has_work:
        for update in step(engine):
            prompt_logprobs.setdefault(update.request, list(update.request.prompt_logprobs or ()))
            append_delta(replies[update.request], update.delta)
        if (steps := steps + 1) in preempt_at:
            engine.preempt_newest()
    return list(replies.values()), [prompt_logprobs[request] for request in replies]


@pytest.mark.parametrize(
    "flags",
    [
        REFERENCE,
        {"max_num_seqs": 8},
        {"max_num_seqs": 8, "max_num_batched_tokens": 37, "mode": "PIECEWISE"},
        {
            "max_num_seqs": 8,
            "max_num_batched_tokens": 50,
            "speculative_config": {"model": "ngram", "num_speculative_tokens": 3, **FIXED_DRAFTS},
        },
    ],
    ids=["reference", "whole", "chunked", "drafts"],
)
def test_they_equal_the_logprobs_of_decoding(tiny, decoded, flags):
    text, logprobs = decoded
    prompts = [*crowd(3), (text, asking()), crowd(4)[3], (text[:23], asking()), (text[:1], asking())]
    with engine_for(tiny, **flags) as engine:
        replies, prompt_logprobs = run(engine, prompts)
        assert prompt_logprobs == [[], [], [], logprobs, [], logprobs[:23], [None]]
        assert replies == reference(tiny, prompts)
        counters = engine.stats().counters
        cached = 15 * ("max_num_batched_tokens" in flags)  # The short prompt then finds a block of the long one.
        assert counters.prompt_logprob_tokens == LENGTH - 1 + 22 - cached
        assert (counters.chunked_prefills > 0) == ("max_num_batched_tokens" in flags)


def test_a_cached_prefix_gets_them_all_the_same(tiny, decoded):
    text, logprobs = decoded
    with engine_for(tiny, max_num_seqs=2) as engine:
        for _ in range(2):
            assert run(engine, [(text[:150], asking()), (text, asking())])[1] == [logprobs[:150], logprobs]
        counters = engine.stats().counters
        # The last block of a hit is computed again, for the logits of the token after it.
        assert (counters.prefix_cache_hits, counters.prompt_logprob_tokens) == (128 + 128 + 176, 149 + 56 + 6 + 8)


@pytest.mark.parametrize("caching", [False, True])
def test_preemption_loses_and_repeats_none(tiny, decoded, caching):
    text, logprobs = decoded
    with engine_for(tiny, max_num_seqs=2, max_num_batched_tokens=40, enable_prefix_caching=caching) as engine:
        assert run(engine, [(text, asking())], preempt_at=(2, 12))[1] == [logprobs]
        counters = engine.stats().counters
        assert (counters.preemptions, counters.prompt_logprob_tokens) == (2, LENGTH - 1)
        assert (counters.prefix_cache_hits, counters.chunked_prefills > 0) == (0, True)


def test_choices_share_them(tiny, decoded):
    text, logprobs = decoded
    with engine_for(tiny, max_num_seqs=2, max_num_batched_tokens=128) as engine:
        assert run(engine, [(text, asking(n=5))])[1] == [logprobs] * 5
        assert engine.stats().counters.prompt_logprob_tokens < 2 * LENGTH


def test_they_can_be_had_without_a_reply(tiny, decoded):
    text, logprobs = decoded
    with LLM(tiny, max_num_seqs=2) as llm:
        asked, plain = llm.generate([text] * 2, [SamplingParams(max_tokens=0, prompt_logprobs=n) for n in (0, None)])
    assert asked.outputs == plain.outputs == [CompletionOutput(0, finish_reason="length")]
    assert asked.prompt_logprobs == [None, *({t: entry[t]} for t, entry in zip(text[1:], logprobs[1:], strict=True))]
    assert plain.prompt_logprobs is None


def test_one_that_is_not_finite_is_an_error(tmp_path):
    tensors = load_file(file := write_tiny_llama(tmp_path) / "model.safetensors")
    tensors["model.embed_tokens.weight"][3] = math.nan
    save_file(tensors, file)
    with LLM(tmp_path, enforce_eager=True) as llm, pytest.raises(EngineError, match="logits are not finite"):
        llm.generate([*random_ids(5), 3, 6], SamplingParams(max_tokens=0, prompt_logprobs=0))
