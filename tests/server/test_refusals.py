import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from support.serving import route_for
from surefoot.server.http import MAX_BODY_BYTES

PROMPT = {"prompt": "a"}
CHAT = {"messages": [{"role": "user", "content": "a"}]}


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({}, "prompt", "required"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": ["a", []]}, "prompt", "empty"),
        ({"prompt": 5}, "prompt", "must be a string"),
        ({"prompt": ["a", 5]}, "prompt", "must be a string"),
        ({"prompt": [5, 400]}, "prompt", "from 0 to 3"),
        ({"prompt": [5, True]}, "prompt", "from 0 to 3"),
        ({"prompt": [5] * 32768}, "prompt", "This model's maximum context length is 32768 tokens"),
        ({"prompt": [5] * 40000}, "prompt", "prompt is too long: 40000 tokens > 32767 maximum"),
        ({"prompt": "a\ud800"}, "prompt", "lone surrogate"),
        ({"prompt": ["a"] * 513, "n": 2}, "prompt", "limit of 1,024"),
        ({"prompt": [5, 6.5]}, "prompt", "from 0 to 3"),
        (PROMPT | {"max_tokens": 2.5}, "max_tokens", "max_tokens must be a valid integer, not 2.5."),
        (PROMPT | {"seed": "9" * 5000}, "seed", "seed must be of a size"),
        (PROMPT | {"temperature": "nan"}, "temperature", "a number from 0"),
        (PROMPT | {"max_tokens": -1}, "max_tokens", "equal to 0"),
        (PROMPT | {"top_p": 7}, "top_p", "from 0 to 1"),
        (PROMPT | {"temperature": "hot"}, "temperature", "must be a valid number, not 'hot'."),
        (PROMPT | {"temperature": float("nan")}, "temperature", "NaN"),
        (PROMPT | {"logprobs": "many"}, "logprobs", "integer"),
        (PROMPT | {"logprobs": 21}, "logprobs", "at most 20"),
        (PROMPT | {"stop": ["\udfff"]}, "stop", "lone surrogate"),
        (PROMPT | {"priority": 2**63}, "priority", "an integer"),
        (PROMPT | {"cache_salt": ""}, "cache_salt", "at least 1 character"),
        (PROMPT | {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ({"prompt": [5] * 1000, "n": 128, "echo": True, "logprobs": 20}, "prompt_logprobs", "limit is 2,097,152"),
        (PROMPT | dict.fromkeys(map(str, range(300))), None, "The body must have at most 256 fields"),
        (PROMPT | {"model": 5}, "model", "string"),
        (PROMPT | {"return_token_ids": "maybe"}, "return_token_ids", "boolean"),
        (PROMPT | {"stream_options": 1}, "stream_options", "an object"),
        (PROMPT | {"metadata": json.loads("[" * 100 + "]" * 100)}, "metadata", "nested"),
        (PROMPT | {"\ud800": 1}, "\ud800", "lone surrogate"),
        ({"messages": []}, "messages", "at least one message"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "messages", "'video_url'"),
        ({"messages": [{"role": "user", "content": "q" * 32768}]}, "messages", "maximum context length"),
        (CHAT | {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT | {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "at most 20"),
        (CHAT | {"continue_final_message": True}, "continue_final_message", "add_generation_prompt"),
    ],
)
def test_a_bad_request_gets_its_cause(either_server, body, param, cause, stream):
    error = error_of(either_server.http.post(route_for(body), content=json.dumps(body | {"stream": stream})), 400)
    assert error["param"] == param
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("guided_json", {}),
        ("use_beam_search", "true"),
        ("verbosity", "low"),
        ("suffix", "end"),
        ("best_of", 2),
        ("chat_template", "{{ 1 }}"),
        ("web_search_options", {}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(server, name, value):
    for body in (PROMPT, CHAT):
        error = error_of(server.post(**body, **{name: value}), 400)
        assert error["param"] == name
        assert f"{name} is not supported" in error["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a", "stream": true, "max_', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[]", "a JSON object"),
        (b"[" * 100_000, "nested"),
    ],
    ids=["empty", "cut off", "not UTF-8", "huge number", "a list", "deep"],
)
def test_a_bad_body(server, body, cause):
    assert cause in error_of(server.http.post("/v1/completions", content=body), 400)["message"]


def test_the_body_limit_holds_with_and_without_a_stated_length(server):
    largest = b'{"prompt": "a"}'.ljust(MAX_BODY_BYTES)
    assert server.http.post("/v1/completions", content=largest).status_code == 200
    for content in (largest + b" ", iter([largest, b" "])):
        assert "16 MiB" in error_of(server.http.post("/v1/completions", content=content), 413)["message"]


def test_prompt_logprobs_are_not_streamed(server):
    assert error_of(server.post(**PROMPT, prompt_logprobs=1, stream=True), 400)["param"] == "prompt_logprobs"


def test_a_client_that_sends_before_it_reads_gets_its_413(server):
    with closing(HTTPConnection("127.0.0.1", server.http.base_url.port)) as connection:
        connection.request("POST", "/v1/completions", b" " * 2 * MAX_BODY_BYTES, {"Connection": "close"})
        assert connection.getresponse().status == 413


def test_unknown_models_and_routes(server):
    assert error_of(server.post(model="other", **PROMPT), 404)["param"] == "model"
    assert "/v1/embeddings" in error_of(server.http.post("/v1/embeddings"), 404)["message"]
    assert "GET /v1/completions" in error_of(server.http.get("/v1/completions"), 405)["message"]
