"""The limits of a request, each at its value and just past it, and what a reply takes in memory below them."""

import asyncio
import json
import threading
import tracemalloc
from contextlib import ExitStack
from http.client import HTTPResponse
from itertools import chain, repeat

import pytest
from pydantic_core import to_json

from support.engines import REFERENCE, WEIGHTS, client_of, engine_for
from support.families.vision import QWEN3_VL
from support.images import data_url, image_url, noise, showing, tiny_vision
from support.serving import ENDLESS, connect_and_send, events, joined, serving, status_of, wait_until
from surefoot.config.speculative import NO_DRAFTS
from surefoot.engine.messages import EngineCoreOutput
from surefoot.frontend.async_client import TOKEN_BYTES, OutputQueue
from surefoot.outputs import FlatLogprobs
from surefoot.server.answer import Caller
from surefoot.server.fingerprint import SystemFingerprint
from surefoot.server.http import MAX_VALUES
from surefoot.server.lora import Served
from surefoot.server.openai.completions import CompletionAnswer
from surefoot.server.options import ServerOptions
from surefoot.server.wire import json_pieces

CHAT = {"messages": [{"role": "user", "content": "a"}]}
SMALL = f"""
import surefoot.server.answer as answer, surefoot.frontend.async_client as client
answer.MAX_PROMPT_TOKENS, answer.MAX_REPLY_LOGPROBS = 1000, 840
client.MAX_BYTES_OF_ALL_REPLIES = 3000 * {TOKEN_BYTES}
"""
FEW_BYTES = """
import os, surefoot.server.http as http
os.environ["VLLM_SERVER_DEV_MODE"], http.MAX_BYTES_OF_ALL_BODIES = "1", 1 << 20
"""
# Each counts as half of the room.
LARGE_GRAMMARS = """
import surefoot.server.app as app
from surefoot.structured_output.trial import Trials
Trials.run = lambda *given, real=Trials.run: real(*given)._replace(memory_bytes=app.MAX_BYTES_OF_ALL_GRAMMARS // 2)
"""


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def tool(number):
    return {"type": "function", "function": {"name": f"f{number}"}}


# A body with so many of something, the most that it may have, and what the refusal says.
LIMITS = {
    "logprobs": (lambda n: CHAT | {"n": 128, "logprobs": True, "top_logprobs": 15, "max_tokens": n}, 4096, "8,388,608"),
    "tokens": (lambda n: {"prompt": ["a"] * 8, "n": 128, "max_tokens": n}, 16384, "16,777,216"),
    "prompt logprobs": (lambda n: {"prompt": [5] * n, "n": 128, "echo": True, "logprobs": 15}, 1024, "2,097,152"),
    "echo": (lambda n: {"prompt": [5] * n, "n": 65, "echo": True}, 8192, "524,288"),
    "choices": (lambda n: {"prompt": ["a"] * n}, 1024, "1,024"),
    "n": (lambda n: {"prompt": "a", "n": n}, 128, "128"),
    "nesting": (lambda n: {"prompt": "a", "metadata": nested(n)}, 64, "64 levels"),
    "fields": (lambda n: {"prompt": "a"} | dict.fromkeys(map(str, range(n - 2))), 256, "256 fields"),
    "stop strings": (lambda n: {"prompt": "a", "stop": list(map(str, range(n)))}, 64, "64"),
    "a stop string": (lambda n: {"prompt": "a", "stop": "s" * n}, 1024, "1,024"),
    "stop ids": (lambda n: {"prompt": "a", "stop_token_ids": list(range(n))}, 256, "256"),
    "allowed ids": (lambda n: {"prompt": "a", "allowed_token_ids": [5] * n}, 2**20, "1,048,576"),
    "bad words": (lambda n: {"prompt": "a", "bad_words": [f"q{each}" for each in range(n)]}, 256, "256"),
    "a bad word": (lambda n: {"prompt": "a", "bad_words": ["q" * n]}, 256, "256"),
    "tools": (lambda n: CHAT | {"tools": [tool(each) for each in range(n)], "tool_choice": "none"}, 512, "512"),
    "salt": (lambda n: {"prompt": "a", "cache_salt": "s" * n}, 1024, "1024"),
}


@pytest.fixture(scope="module")
def small(long_model):
    with serving(long_model, prelude=SMALL) as server:
        yield server


def idle(server):
    return server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting") == 0


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_of_one_request(server, name):
    body, most, cause = LIMITS[name]
    with connect_and_send(server, body(most) | {"stream": True}) as connection:
        assert status_of(connection) == 200
    refusal = server.post(**body(most + 1), stream=True)
    assert refusal.status_code == 400
    assert cause in refusal.json()["error"]["message"]
    wait_until(lambda: idle(server))


def test_the_values_of_a_body(server):
    for commas, status in ((MAX_VALUES - 9, 200), (MAX_VALUES - 8, 413)):
        assert server.post(prompt="a", user="," * commas).status_code == status
    refusal = server.http.post("/v1/completions", content=b"[]," * 300_000)  # A list counts as eight.
    assert refusal.status_code == 413 and "values" in refusal.json()["error"]["message"]


def test_the_ids_for_detokenize(server):
    assert server.http.post("/detokenize", json={"tokens": [68] * 2**19}).json() == {"prompt": "a" * 2**19}
    assert "524,288" in server.http.post("/detokenize", json={"tokens": [68] * (2**19 + 1)}).json()["error"]["message"]


def test_a_default_length_gives_way_to_the_limit(server, small):
    body = CHAT | {"n": 128, "logprobs": True, "top_logprobs": 20, "logit_bias": {"68": 100}, "stop": "aa"}
    assert {choice["finish_reason"] for choice in server.ask(**body)["choices"]} == {"stop"}
    cut = small.ask(**CHAT, n=4, logprobs=True, top_logprobs=20, ignore_eos=True)["choices"]
    assert [(len(choice["logprobs"]["content"]), choice["finish_reason"]) for choice in cut] == [(10, "length")] * 4


def test_prompt_tokens_count_for_each_choice_and_for_all_requests(small):
    assert len(small.ask(prompt=[5] * 250, n=4, max_tokens=1)["choices"]) == 4
    assert small.post(prompt=[5] * 143, n=7).status_code == 400
    with connect_and_send(small, ENDLESS | {"prompt": [5] * 400, "stream": True}) as connection:
        assert status_of(connection) == 200
        assert small.post(prompt=[5] * 601).status_code == 429
        assert small.post(prompt=[5] * 600, max_tokens=1).status_code == 200
    wait_until(lambda: idle(small))


@pytest.mark.parametrize("stream", [False, True])
def test_when_replies_fill_their_room_the_largest_ends(small, stream):
    assert small.ask(**ENDLESS | {"n": 30, "max_tokens": 100})["usage"]["completion_tokens"] == 3000
    with connect_and_send(small, ENDLESS | {"n": 16, "stream": stream}) as connection:
        assert small.ask(**ENDLESS | {"max_tokens": 300})["usage"]["completion_tokens"] == 300
        response = HTTPResponse(connection)
        response.begin()
        text = response.read().decode()
    error = (events(text.splitlines())[-1] if stream else json.loads(text))["error"]
    assert error["code"] == 429 and "the largest" in error["message"]
    wait_until(lambda: small.metric("vllm:kv_cache_usage_perc") == 0)
    assert "Traceback" not in small.log


def test_a_grammar_counts_once_for_as_long_as_a_request_has_it(long_model):
    def send(letter):
        body = {"prompt": "a", "structured_outputs": {"regex": f"{letter}+"}, "stream": True}
        connection = stack.enter_context(connect_and_send(server, body))
        return status_of(connection), connection

    flags = ["--enforce-eager", "--max-num-seqs", 1]
    with serving(long_model, *flags, core_prelude=LARGE_GRAMMARS) as server, ExitStack() as stack:
        assert status_of(stack.enter_context(connect_and_send(server, ENDLESS | {"stream": True}))) == 200
        statuses, (first, second, *_) = zip(*map(send, "aabc"), strict=True)
        assert statuses == (200, 200, 200, 429)
        for connection, left, status in ((first, 2, 429), (second, 1, 200)):
            connection.close()
            wait_until(lambda left=left: server.metric("vllm:num_requests_waiting") == left)
            assert send("c")[0] == status


def test_an_image_that_is_decoded_no_longer_counts_among_the_bodies():
    """The server is paused, so every request stays open. Its room is that of one such body."""
    url = data_url(noise(400, 400))
    block = {"type": "image", "source": {"type": "url", "url": url}}
    bodies = {
        "/v1/messages": {"messages": showing(block)},
        "/v1/responses": {"input": showing({"type": "input_image", "image_url": url})},
        "/v1/chat/completions": {"messages": showing(image_url(url))},
    }
    flags = ["--enforce-eager", "--mm-processor-kwargs", '{"max_pixels": 144}']
    with serving(tiny_vision(QWEN3_VL), *flags, prelude=FEW_BYTES) as server, ExitStack() as stack:
        server.http.post("/pause").raise_for_status()
        for route, body in [*bodies.items()] * 2:
            connection = connect_and_send(server, body | {"stream": True}, route=route)
            assert status_of(stack.enter_context(connection)) == 200, route


@pytest.fixture
def undrafted(long_model):
    """Every step gives one token, so a stream that is behind fills its chunks exactly."""
    with serving(long_model, "--served-model-name", "tiny", "--speculative-config", json.dumps(NO_DRAFTS)) as server:
        yield server


def test_a_long_reply_is_the_same_whole_streamed_and_read_late(undrafted):
    server = undrafted
    body = ENDLESS | {"prompt": [5] * 200, "max_tokens": 600, "n": 8, "seed": 1, "logprobs": 20, "echo": True}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    whole = server.post(**body)
    assert "content-length" not in whole.headers
    ends = server.metric("vllm:request_success_total", finished_reason="length")
    with connect_and_send(server, body | {"stream": True}) as connection:
        wait_until(lambda: server.metric("vllm:request_success_total", finished_reason="length") == ends + 8)
        response = HTTPResponse(connection)
        response.begin()
        chunks = events(response.read().decode().splitlines())
    assert max(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 32
    assert [joined(chunks, index) for index in range(8)] == whole.json()["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_waits_in_a_few_bytes_a_logprob_and_is_written_in_pieces(long_model, stream):
    length, logprobs = 2000, FlatLogprobs(20, str)
    logprobs.add(68, [-1.0] * 21, [1, *range(68, 88)])
    given = ENDLESS | {"max_tokens": length, "logprobs": 20, "stream": stream}

    async def written(answer, queue):
        if stream:
            return sum([len(to_json(answer.chunks(each))) async for batch in queue.batches() for each in batch])
        queue.ready.set()
        return sum(map(len, answer.body(await queue.whole())))

    with engine_for(long_model, **REFERENCE) as engine:
        fingerprint = SystemFingerprint(client_of(engine), ServerOptions())
        caller = Caller(Served("tiny", "", None), None, threading.Event(), ServerOptions(), fingerprint, "id", None)
        answer = CompletionAnswer(client_of(engine), caller, given)
        (state,), queue = (
            answer.prepared.states,
            OutputQueue(answer.prepared.states, stream, lambda own: own.ready.set()),
        )
        tracemalloc.start()
        try:
            for reason in chain(repeat(None, length - 1), ["length"]):
                queue.put(state.receive(EngineCoreOutput(0, 0, [68], "a", reason, logprobs=logprobs.packed()), WEIGHTS))
            held, _ = tracemalloc.get_traced_memory()
            size = asyncio.run(written(answer, queue))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert size > 8 * 21 * length
    assert held < 12 * 21 * length
    assert peak < held + 500_000


def test_rules_that_leave_no_token_are_the_clients_error(server):
    body = {"prompt": "a", "allowed_token_ids": [68], "bad_words": ["aa"], "max_tokens": 5}
    whole = server.post(**body)
    assert whole.status_code == whole.json()["error"]["code"] == 400
    assert server.stream(**body)[-1] == whole.json()


def test_pieces_add_up_to_the_json():
    def value():
        return {"a": [{"b": iter(range(130)), "é": iter([])}, {}], "c": [], "d": [1, "é"], "e": None}

    for ensure_ascii in (False, True):
        assert b"".join(json_pieces(value(), ensure_ascii)) == to_json(value(), ensure_ascii=ensure_ascii)
