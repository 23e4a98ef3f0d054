"""`/v1/responses`. A `choice` of one text makes a random model say just that."""

import json

import openai
import pytest

from support.apis import named_events, openai_client, outcomes, respond, text_of
from support.serving import MARKERS
from surefoot.errors import RequestError
from surefoot.server.openai.requests import MAX_TOOLS
from surefoot.server.responses.request import MAX_METADATA_KEYS, ResponsesFields
from surefoot.tokenizer.messages import normalize_messages

SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
CLOCK = {"type": "function", "name": "clock", "parameters": SCHEMA}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": {"type": "text"}}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [CLOCK | {"name": "read"}, PATCH]}
HELLO = {"role": "user", "content": "Hello"}
NO_THINKING = {"reasoning": {"effort": "none"}}


def chat_of(**body):
    return ResponsesFields.parse(body).chat_fields()


def saying(text):
    return {"input": "Hello", "max_output_tokens": 400, "structured_outputs": {"choice": [text]}, **NO_THINKING}


def call(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {json.dumps(arguments)}}}</tool_call>'


def outline(response):
    return [(item["type"], text_of(item), item["status"]) for item in response["output"]]


def test_it_gives_the_tokens_of_a_chat_completion(server):
    shared = {"seed": 1, "temperature": 0.8, "top_k": 50, "top_logprobs": 2, "return_tokens_as_token_ids": True}
    messages = [{"role": "system", "content": "Be brief."}, HELLO]
    chat = server.ask(messages=messages, max_tokens=20, logprobs=True, **shared)
    response = respond(server, instructions="Be brief.", input="Hello", max_output_tokens=20, **shared)
    ((part,),) = (item["content"] for item in response["output"])
    assert part["text"] == chat["choices"][0]["message"]["content"]
    assert part["logprobs"] == chat["choices"][0]["logprobs"]["content"]
    counts = [response["usage"][f"{name}_tokens"] for name in ("input", "output", "total")]
    assert counts == [chat["usage"][f"{name}_tokens"] for name in ("prompt", "completion", "total")]
    assert response["usage"]["input_tokens_details"]["cached_tokens"] > 0
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (response["model"], response["instructions"], response["temperature"]) == ("tiny", "Be brief.", 0.8)


def test_reasoning_is_an_item_before_the_structured_text(agent):
    form = {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    body = {"input": "Hello", "text": form, "max_output_tokens": 300, "logit_bias": {MARKERS["</think>"]: 5, 1: -100}}
    body["structured_outputs"] = {"disable_any_whitespace": True}
    response = respond(agent, **body)
    reasoning, answer = response["output"]
    assert (reasoning["type"], json.loads(text_of(answer)), response["status"]) == ("reasoning", {"a": 1}, "completed")
    assert 0 < response["usage"]["output_tokens_details"]["reasoning_tokens"] < response["usage"]["output_tokens"]
    assert outline(respond(agent, include_reasoning=False, **body)) == outline(response)[1:]


def test_text_and_each_kind_of_call_come_as_items_and_go_back_as_they_were(agent):
    calls = [("clock", {"a": 1}), ("files__read", {"a": 2}), ("files__patch", {"input": 'x\n"y"'})]
    text = "Wait.\u2028Now" + "".join(call(*each) for each in calls)
    response = respond(agent, tools=[CLOCK, FILES], **saying(text))
    assert [(item["type"], item.get("namespace"), item.get("name"), text_of(item)) for item in response["output"]] == [
        ("message", None, None, "Wait.\u2028Now"),
        ("function_call", None, "clock", '{"a": 1}'),
        ("function_call", "files", "read", '{"a": 2}'),
        ("custom_tool_call", "files", "patch", 'x\n"y"'),
    ]
    _, turn = normalize_messages(chat_of(input=[HELLO, *response["output"]]).messages)
    assert [tuple(each["function"].values()) for each in turn["tool_calls"]] == calls


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "read"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "read"}]},
    ],
)
def test_a_forced_call(agent, choice):
    body = {"input": "Hello", "tools": [CLOCK, FILES], "parallel_tool_calls": False, "max_output_tokens": 200}
    (item,) = respond(agent, tool_choice=choice, **body, **NO_THINKING)["output"]
    assert (item["namespace"], item["name"], item["arguments"]) == ("files", "read", '{"a": 1}')


def test_a_call_that_is_cut_is_incomplete(agent):
    response = respond(agent, tools=[CLOCK], stop="STOP", **saying(call("clock", {"a": "xSTOP"})))
    assert outline(response) == [("function_call", '{"a": "x', "incomplete")]


def test_a_reply_of_nothing_has_an_empty_message(server):
    assert outline(respond(server, input="Hello", logit_bias={1: 100})) == [("message", "", "completed")]


def as_codex_sends():
    parts = [{"type": "input_text", "text": "a"}, {"type": "input_text", "text": "b"}]
    items = [
        {"type": "message", "role": "developer", "content": parts},
        {"type": "additional_tools", "role": "developer", "tools": [FILES]},
        HELLO,
        {"type": "reasoning", "id": "rs_0", "summary": [], "encrypted_content": "opaque"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {
            "type": "message",
            "role": "assistant",
            "phase": "commentary",
            "content": [{"type": "output_text", "text": "So."}],
        },
        {"type": "function_call", "id": "fc_0", "call_id": "c", "name": "clock", "arguments": "{}", "namespace": None},
        {"type": "function_call_output", "call_id": "c", "output": parts},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Sum."}], "content": None},
        {"role": "assistant", "content": "One."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    return {
        "instructions": "Code.",
        "input": items,
        "tools": [CLOCK | {"strict": False}, {"type": "web_search", "external_web_access": False}],
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": True,
        "prompt_cache_key": "k",
        "client_metadata": {"a": "b"},
        "text": {"verbosity": "medium"},
    }


def test_no_corrupted_body_gives_anything_but_a_prompt_or_a_refusal(long_model):
    counts = outcomes(ResponsesFields, as_codex_sends(), long_model)
    assert min(counts["prompt"], counts["refusal"]) > 100


def test_what_codex_sends_is_one_chat():
    chat = chat_of(**as_codex_sends())
    called = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    expected = [
        {"role": "system", "content": "Code."},
        {"role": "developer", "content": "a\nb"},
        HELLO,
        {"role": "assistant", "reasoning": "Hm.", "content": "So.", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "c", "content": "a\nb"},
        {"role": "assistant", "reasoning": "Sum.", "content": "One."},
        {"role": "assistant", "content": "No."},
    ]
    assert normalize_messages(chat.messages) == normalize_messages(expected)
    described = [(tool.function.name, tool.function.description) for tool in chat.tools]
    assert described == [("clock", None), ("files__read", "On disk."), ("files__patch", "Edits.")]
    assert (chat.reasoning_effort, chat.continue_final_message, chat.logprobs) == ("low", False, False)


def test_an_incomplete_message_at_the_end_is_continued():
    assert chat_of(input=[HELLO, {"role": "assistant", "content": "A", "status": "incomplete"}]).continue_final_message


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(server):
    def ask(turns, last="Hello", **body):
        items = [*(item for turn in turns for item in turn), {"role": "user", "content": last}]
        body |= {"instructions": "Be brief.", "input": items, "max_output_tokens": 3, "seed": 1}
        return server.http.post("/v1/responses", json=body).json()

    turns = [[HELLO, {"role": "assistant", "content": words}] for words in ("a", "a " * 40000, "b", "c")]
    truncated = ask(turns, truncation="auto")
    assert "maximum context length" in ask(turns, "a " * 40000, truncation="auto")["error"]["message"]
    for same in (ask(turns[2:]), ask(turns[2:], truncation="auto")):
        assert (outline(same), same["usage"]["input_tokens"]) == (
            outline(truncated),
            truncated["usage"]["input_tokens"],
        )


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": []}, "input", "at least one message"),
        ({"input": 7}, "input", "a string or a list"),
        ({"input": [HELLO, {"role": "usr", "content": "a"}]}, "input", "input[1] must be an object"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input",
            "content[0] must have an image_url",
        ),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "if store is false"),
        ({"input": [{"type": "web_search_call"}]}, "input", "'web_search_call'"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input", "call_id, name and arguments"),
        ({"input": "a " * 40000}, "input", "maximum context length is 32768 tokens"),
        ({"tools": [CLOCK, {"type": "web_search"}]}, "tools", "tools[1] has the type 'web_search'"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "tools", "grammar"),
        ({"tools": [CLOCK | {"name": "a b"}]}, "tools", "tools[0].name must have no space"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "must have the form"),
        ({"tools": [CLOCK], "tool_choice": {"type": "file_search"}}, "tool_choice", "must be"),
        (
            {"tools": [FILES, FILES | {"name": "web"}], "tool_choice": CLOCK | {"name": "read"}},
            "tool_choice",
            "several",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "text.format.schema is required"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format", "text.format"),
        ({"top_logprobs": 1}, "include", "only for text"),
        ({"messages": [HELLO]}, "messages", "as input"),
        ({"background": True}, "background", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"n": 2}, "n", "/v1/chat/completions"),
    ],
)
def test_refusals_name_what_was_sent(agent, body, param, words):
    reply = agent.http.post("/v1/responses", json={"input": "Hello", "stream": True} | body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]


def test_limits():
    def spread(count):
        tools = [CLOCK | {"name": f"f{index}"} for index in range(count)]
        return {"tools": [*tools[:2], FILES | {"tools": tools[2:]}]}

    def metadata(count):
        return {"metadata": dict.fromkeys(map(str, range(count)), "a")}

    for make, limit in ((spread, MAX_TOOLS), (metadata, MAX_METADATA_KEYS)):
        chat_of(input="a", **make(limit))
        with pytest.raises(RequestError, match=str(limit)):
            chat_of(input="a", **make(limit + 1))


def test_nothing_is_stored(server):
    with openai_client(server) as client:
        first = client.responses.create(model="tiny", input="a", max_output_tokens=1, store=True, metadata={"a": "b"})
        assert (first.store, first.metadata) == (False, {"a": "b"})
        with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
            client.responses.create(model="tiny", input="a", previous_response_id=first.id)


def test_an_error_in_a_stream(server):
    impossible = {"structured_outputs": {"choice": ["xy"]}, "min_tokens": 3}
    events = named_events(server.http.post("/v1/responses", json={"input": "a", "stream": True, **impossible}).text)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    error, failed = events[-2:]
    assert (events[0]["type"], error["type"], failed["type"]) == ("response.created", "error", "response.failed")
    assert failed["response"]["error"] == {"code": "invalid_prompt", "message": error["message"]}
    with openai_client(server) as client, pytest.raises(openai.APIError) as raised:
        list(client.responses.create(model="tiny", input="a", stream=True, extra_body=impossible))
    assert raised.value.message == error["message"]
