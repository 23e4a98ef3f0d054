"""OpenAI's and Anthropic's SDKs, as their manuals use them, against a model that makes real tool calls."""

import json

import anthropic
import openai
import pytest
from pydantic import BaseModel

from support.apis import anthropic_client, openai_client, prompt_tokens
from support.serving import serving

MODEL = "ibm-granite/granite-4.0-350m"
KEY = "secret"
SYSTEM = "Be brief."
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
RESULT = "Sunny, 21 degrees."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city."}
GREEDY = {"model": MODEL, "extra_body": {"temperature": 0}}


class Capital(BaseModel):
    city: str


@pytest.fixture(scope="module")
def granite():
    with serving(MODEL, "--api-key", KEY) as server:
        yield server


@pytest.fixture
def gpt(granite):
    with openai_client(granite, KEY) as client:
        yield client


@pytest.fixture
def claude(granite):
    with anthropic_client(granite, KEY) as client:
        yield client


def through_chat(client):
    """Each of these gives the call, the answer, and the counts of both turns' prompts and replies."""
    messages = [{"role": "system", "content": SYSTEM}, QUESTION]
    fields = {
        "tools": [{"type": "function", "function": WEATHER | {"parameters": SCHEMA}}],
        "max_tokens": 60,
        **GREEDY,
    }
    first = client.chat.completions.create(messages=messages, **fields)
    (call,) = first.choices[0].message.tool_calls
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    second = client.chat.completions.create(messages=messages, **fields)
    counts = [(turn.usage.prompt_tokens, turn.usage.completion_tokens) for turn in (first, second)]
    return (call.function.name, json.loads(call.function.arguments)), second.choices[0].message.content, counts


def through_responses(client, streamed):
    def ask(items):
        tools = [{"type": "function", **WEATHER, "parameters": SCHEMA}]
        fields = {"instructions": SYSTEM, "input": items, "tools": tools, "max_output_tokens": 60, **GREEDY}
        if not streamed:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            return stream.get_final_response()

    first = ask([QUESTION])
    (call,) = first.output
    second = ask([QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}])
    counts = [(turn.usage.input_tokens, turn.usage.output_tokens) for turn in (first, second)]
    return (call.name, json.loads(call.arguments)), second.output_text, counts


def through_messages(client, streamed):
    def ask(messages):
        fields = {"system": SYSTEM, "messages": messages, "tools": [WEATHER | {"input_schema": SCHEMA}]}
        if streamed:  # With ?beta=true, as Claude Code sends it.
            with client.beta.messages.stream(max_tokens=60, **fields, **GREEDY) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(max_tokens=60, **fields, **GREEDY)
        assert client.messages.count_tokens(model=MODEL, **fields).input_tokens == prompt_tokens(reply.to_dict())
        return reply

    first = ask([QUESTION])
    (call,) = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = ask([QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}])
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    counts = [(prompt_tokens(turn.to_dict()), turn.usage.output_tokens) for turn in (first, second)]
    return (call.name, call.input), second.content[0].text, counts


def test_one_conversation_gives_the_same_tokens_through_all_three_apis(granite, gpt, claude):
    call, answer, counts = expected = through_chat(gpt)
    assert call == ("get_weather", {"city": "Paris"})
    assert "21" in answer
    queries, hits = (granite.metric(f"vllm:prefix_cache_{name}_total") for name in ("queries", "hits"))
    generated = granite.metric("vllm:generation_tokens_total")
    for streamed in (False, True):
        assert through_responses(gpt, streamed) == expected
        assert through_messages(claude, streamed) == expected
    assert granite.metric("vllm:generation_tokens_total") - generated == 4 * sum(reply for _, reply in counts)
    # A block is found by a hash of all the tokens up to its end, so the prompts had the same ids too.
    assert granite.metric("vllm:prefix_cache_queries_total") - queries == 4 * sum(prompt for prompt, _ in counts)
    assert granite.metric("vllm:prefix_cache_hits_total") - hits == 4 * sum(
        (prompt - 1) // 16 * 16 for prompt, _ in counts
    )


def test_the_parse_helpers(gpt, claude):
    question = [{"role": "user", "content": "Give the capital of France in JSON."}]
    paris = Capital(city="Paris")
    assert gpt.responses.parse(input=question, text_format=Capital, **GREEDY).output_parsed == paris
    with gpt.responses.stream(input=question, text_format=Capital, **GREEDY) as stream:
        assert stream.get_final_response().output_parsed == paris
    fields = {"messages": question, "max_tokens": 60, "output_format": Capital, **GREEDY}
    assert claude.messages.parse(**fields).parsed_output == paris
    with claude.messages.stream(**fields) as stream:
        assert stream.get_final_message().parsed_output == paris


def test_a_wrong_key(granite):
    with openai_client(granite, "wrong") as client, pytest.raises(openai.AuthenticationError):
        client.responses.create(model=MODEL, input="Hello")
    with anthropic_client(granite, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as raised:
        client.messages.count_tokens(model=MODEL, messages=[QUESTION])
    assert raised.value.body["error"]["type"] == "authentication_error"
