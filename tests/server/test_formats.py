"""`response_format` and `structured_outputs`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from surefoot import SamplingParams, StructuredOutputsParams

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["small", "large"]}, "ripe": {"type": "boolean"}},
    "required": ["size", "ripe"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": SCHEMA, "strict": True}}


def test_a_schema_on_half_of_a_batch_with_overlap_and_drafts(agent, agent_reference):
    def sampling(seed):
        return {"seed": seed, "max_tokens": 400 if seed % 2 else 60, "ignore_eos": not seed % 2}

    def ask(seed):
        body = {"prompt": "a", "response_format": FORMAT if seed % 2 else None, **sampling(seed)}
        return agent.ask(**body)["choices"][0]["text"]

    counters = ("vllm:spec_decode_num_accepted_tokens_total", "surefoot:overlapped_steps_total")
    before = list(map(agent.metric, counters))
    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(ask, range(6)))
    assert all(agent.metric(name) > old for name, old in zip(counters, before, strict=True))
    for seed, text in enumerate(texts):
        constraint = StructuredOutputsParams(json=SCHEMA) if seed % 2 else None
        params = SamplingParams(structured_outputs=constraint, **sampling(seed))
        assert text == agent_reference.generate("a", params)[0].outputs[0].text
    assert [list(json.loads(text)) for text in texts[1::2]] == [["size", "ripe"]] * 3


BIG = 1234567890123456789
TAG = {"begin": "<f>", "schema": {"const": 1}, "end": "</f>"}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": "[0-9]{3}", "json": None, "disable_any_whitespace": False}}, r"\d{3}"),
        ({"structured_outputs": {"choice": ["oui", "é😀"]}}, "oui|é😀"),
        ({"structured_outputs": {"grammar": 'root ::= "a" "b"'}}, "ab"),
        ({"structured_outputs": {"json": '{"const": [1]}'}}, r"\[\s*1\s*\]"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [BIG]}}}}, str(BIG)),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"96": 100}}, r"\{\}"),
        (
            {
                "response_format": {"type": "structural_tag", "structures": [TAG], "triggers": ["<"]},
                "logit_bias": {"31": 100},
                "stop": "</f>",
            },
            r"<f>\s*1",
        ),
    ],
)
def test_each_kind_of_constraint(server, fields, pattern):
    (choice,) = server.ask(messages=HELLO, seed=0, max_tokens=200, **fields)["choices"]
    assert re.fullmatch(pattern, choice["message"]["content"])
    assert choice["finish_reason"] == "stop"


def test_a_tool_gets_a_long_number_as_it_is(server):
    parameters = {"properties": {"id": {"enum": [BIG]}, "to": {"const": "a"}}, "required": ["id", "to"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    (choice,) = server.ask(messages=HELLO, tools=[tool], tool_choice=tool, max_tokens=200)["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == f'{{"id": {BIG}, "to": "a"}}'


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"response_format": {"type": "yaml"}}, "response_format.type", "'json_schema'"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "fruit"}}}},
            "response_format",
            "response_format cannot be used",
        ),
        ({"response_format": FORMAT, "ignore_eos": True}, "ignore_eos", "combined with response_format"),
        ({"response_format": FORMAT, "structured_outputs": {"regex": "a"}}, "response_format", "Give one"),
        (
            {
                "tools": [{"function": {"name": "f", "parameters": {"minProperties": 3}, "strict": True}}],
                "tool_choice": "required",
            },
            "tools",
            "minProperties of 3 cannot be enforced",
        ),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "regex cannot be used"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "exactly one"),
        ({"structured_outputs": {"type": "object"}}, "structured_outputs", "must have one of json, regex"),
    ],
)
def test_refusals_name_the_field_that_was_sent(server, fields, param, cause):
    error = server.post(messages=HELLO, stream=True, **fields).json()["error"]
    assert (error["code"], error["param"]) == (400, param)
    assert cause in error["message"]


def test_only_a_strict_of_false_takes_what_cannot_be_enforced(server):
    def ask(**strict):
        named = {"schema": {"enum": [[1, 2]], "uniqueItems": True}, **strict}
        layout = {"disable_any_whitespace": "true"}
        format_ = {"type": "json_schema", "json_schema": named}
        return server.post(messages=HELLO, response_format=format_, structured_outputs=layout).json()

    assert all("uniqueItems cannot be enforced" in each["error"]["message"] for each in (ask(), ask(strict=True)))
    assert ask(strict=False)["choices"][0]["message"]["content"] == "[1,2]"
    assert "use of uniqueItems that cannot be enforced" in server.log
