"""Logprobs read as lists of dicts and are stored flat, and a reply is joined in linear time."""

import copy
import gc
import pickle
import tracemalloc
from dataclasses import asdict, replace

import pytest

from support.engines import params, random_ids
from surefoot import LLM, CompletionOutput, Logprob
from surefoot.outputs import FlatLogprobs, append_delta


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, enforce_eager=True) as llm:
        yield llm


def test_logprobs_read_as_a_list_of_dicts():
    flat = FlatLogprobs(2, chr, leading_none=1)
    flat.add(97, [-3.5, -0.5, -1.0], [7, 98, 99])
    flat.add(99, [-1.5, -0.25, -1.5], [2, 98, 99])
    plain = [
        None,
        {97: Logprob(-3.5, 7, "a"), 98: Logprob(-0.5, 1, "b"), 99: Logprob(-1.0, 2, "c")},
        {99: Logprob(-1.5, 2, "c"), 98: Logprob(-0.25, 1, "b")},
    ]
    assert flat == plain == flat
    assert flat != plain[:2] and flat != plain[::-1]
    assert (len(flat), repr(flat), flat[-1], flat[1:], flat[::-2]) == (3, repr(plain), plain[2], plain[1:], plain[::-2])
    assert flat + flat == flat + plain == plain + flat == plain * 2
    assert pickle.loads(pickle.dumps(flat)) == copy.deepcopy(flat) == plain
    with pytest.raises(IndexError):
        flat[3]


def test_a_result_is_plain_data(llm):
    (result,) = llm.generate("abc", params(1, prompt_logprobs=1))
    reply = result.outputs[0]
    assert vars(reply) == asdict(reply)
    assert pickle.loads(pickle.dumps(result)) == result
    assert replace(reply, text="other").text == "other"
    assert reply.cumulative_logprob == sum(e[t].logprob for t, e in zip(reply.token_ids, reply.logprobs, strict=True))


def test_a_logprob_takes_a_few_bytes(llm):
    asked = params(1, logprobs=20, prompt_logprobs=20, max_tokens=150)
    tracemalloc.start()
    try:
        (result,) = llm.generate(random_ids(300), asked)
        count = sum(len(entry) for entry in result.prompt_logprobs[1:] + result.outputs[0].logprobs)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        del result
        held -= tracemalloc.get_traced_memory()[0]  # What stays is the caches that a first run fills.
    finally:
        tracemalloc.stop()
    assert count >= 20 * 449
    assert 8 * count <= held < 10 * count


def test_appending_copies_nothing_of_a_long_reply():
    reply, delta = CompletionOutput(0, "long " * 200_000), CompletionOutput(0, "word ")
    tracemalloc.start()
    try:
        for _ in range(1000):
            append_delta(reply, delta)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20_000
    assert reply.text == "long " * 200_000 + "word " * 1000
