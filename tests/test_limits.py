"""Limits that hold in Python as over HTTP, each at its value and just past it. server/test_limits.py has the others."""

import json

import pytest

from support.tiny import write_tiny_llama
from surefoot import LLM, RequestError, SamplingParams, StructuredOutputsParams

CONTEXT = 64


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With more ids than `logit_bias` may name."""
    return write_tiny_llama(tmp_path_factory.mktemp("limits"), vocab_size=1040)


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, max_model_len=CONTEXT, max_num_seqs=1, enforce_eager=True) as loaded:
        yield loaded


def answer(llm, prompt="a", **fields):
    return llm.generate(prompt, SamplingParams(temperature=0, max_tokens=2, **fields))[0]


def test_the_entries_of_logit_bias(llm):
    biases = dict.fromkeys(range(1023, 68, -1), -100) | dict.fromkeys(range(68), -100) | {68: 100}
    assert len(biases) == 1024 and answer(llm, logit_bias=biases).outputs[0].token_ids == [68, 68]
    with pytest.raises(RequestError, match="at most 1,024 token ids"):
        answer(llm, logit_bias=biases | {1024: 0})


def test_the_tokens_of_all_bad_words(llm):
    """Each `~` is a token, and one more ends each word."""
    words, likes = ["~" * 255] * 15 + ["~" * 253, "a"], {68: 100, 69: 50}
    assert answer(llm, logit_bias=likes).outputs[0].text == "aa"
    assert answer(llm, logit_bias=likes, bad_words=words).outputs[0].text == "bb"
    with pytest.raises(RequestError, match=r"take 4,097 tokens.* room for 4,096"):
        answer(llm, bad_words=[*words[:-1], "~~"])


def test_the_characters_of_a_prompt_that_is_truncated(llm, model):
    most = CONTEXT * max(map(len, json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]))
    assert len(answer(llm, "~" * most, truncate_prompt_tokens=8).prompt_token_ids) == 8
    with pytest.raises(RequestError, match=f"{most + 1:,} characters"):
        answer(llm, "~" * (most + 1), truncate_prompt_tokens=8)


def schema(length):
    return {"const": 7, "title": "x" * (length - len('{"const":7,"title":""}'))}


CONSTRAINTS = {
    "a mapping": lambda length: {"json": schema(length)},
    "indented JSON": lambda length: {"json": json.dumps(schema(length), indent=4)},
    "a grammar": lambda length: {"grammar": 'start: "7" // '.ljust(length, "x")},
}


@pytest.mark.parametrize("form", CONSTRAINTS)
def test_the_characters_of_a_schema_or_grammar(llm, form):
    longest = StructuredOutputsParams(**CONSTRAINTS[form](262_144))
    assert answer(llm, structured_outputs=longest).outputs[0].text == "7"
    with pytest.raises(RequestError, match="longer than 262,144 characters"):
        StructuredOutputsParams(**CONSTRAINTS[form](262_145))
