"""`/v1/messages` and its `count_tokens`. A `choice` of one text makes a random model say just that."""

import json
from contextlib import ExitStack

import anthropic
import pytest

from support.apis import anthropic_client, message, named_events, outcomes, prompt_tokens
from support.serving import MARKERS, connect_and_send, serving, wait_until
from surefoot.errors import RequestError
from surefoot.server.anthropic.request import MessagesFields
from surefoot.server.http import MAX_BODY_BYTES
from surefoot.server.openai.requests import MAX_TOOLS
from surefoot.tokenizer.messages import normalize_messages

SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
CLOCK = {"name": "clock", "input_schema": SCHEMA}
HELLO = {"role": "user", "content": "Hello"}
NO_THINKING = {"thinking": {"type": "disabled"}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def chat_of(**body):
    return MessagesFields.parse(body).chat_fields()


def text(words):
    return {"type": "text", "text": words}


def saying(words):
    return {"messages": [HELLO], "tools": [CLOCK], "structured_outputs": {"choice": [words]}, **NO_THINKING}


def call(arguments):
    return f'<tool_call>{{"name": "clock", "arguments": {arguments}}}</tool_call>'


def outline(reply):
    return [block.get("text", block.get("input")) for block in reply["content"]], reply["stop_reason"]


def test_it_gives_the_tokens_of_a_chat_completion(server):
    shared = {"seed": 1, "temperature": 0.8, "top_k": 50, "max_tokens": 20}
    chat = server.ask(messages=[{"role": "system", "content": "Be brief."}, HELLO], **shared)
    reply = message(server, system="Be brief.", messages=[HELLO], **shared)
    assert outline(reply) == ([chat["choices"][0]["message"]["content"]], "max_tokens")
    assert (prompt_tokens(reply), reply["usage"]["output_tokens"]) == (chat["usage"]["prompt_tokens"], 20)
    assert reply["usage"]["cache_read_input_tokens"] > 0
    assert server.metric("http_requests_total", handler="/v1/messages", status="2xx") >= 2


def test_count_tokens_counts_the_prompt_of_a_reply_even_past_the_context(agent):
    body = {"model": "tiny", "system": "Be brief.", "messages": [HELLO], "tools": [CLOCK], **NO_THINKING}
    with anthropic_client(agent) as client:
        assert client.beta.messages.count_tokens(**body).input_tokens == prompt_tokens(
            message(agent, **body, max_tokens=1)
        )
        assert client.messages.count_tokens(**body | {"system": "a " * 40000}).input_tokens > 32768


def test_a_special_token_in_a_tool_result_stays_text(server):
    def count(words):
        messages = [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": words}]}]
        return server.http.post("/v1/messages/count_tokens", json={"messages": messages}).json()["input_tokens"]

    assert count("<|turn|>") > count("") + 1


def test_thinking_is_a_block_before_the_structured_text(agent):
    reply = message(
        agent,
        messages=[HELLO],
        thinking={"type": "enabled", "budget_tokens": 1024},
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
        logit_bias={MARKERS["</think>"]: 5, 1: -100},
    )
    thinking, answer = reply["content"]
    assert (json.loads(answer["text"]), reply["stop_reason"]) == ({"a": 1}, "end_turn")
    assert thinking["signature"]
    assert 0 < reply["usage"]["output_tokens_details"]["thinking_tokens"] < reply["usage"]["output_tokens"]
    turn = chat_of(messages=[HELLO, {"role": "assistant", "content": reply["content"]}, HELLO]).messages[1]
    assert turn == {"role": "assistant", "reasoning": thinking["thinking"], "content": answer["text"]}


def test_text_and_calls_come_as_blocks(agent):
    body = saying("Wait.\u2028Now" + call('{"a": "é"}') + call("{}"))
    assert outline(message(agent, **body)) == (["Wait.\u2028Now", {"a": "é"}, {}], "tool_use")
    only_one = {"type": "auto", "disable_parallel_tool_use": True}
    assert outline(message(agent, tool_choice=only_one, **body)) == (["Wait.\u2028Now", {"a": "é"}], "tool_use")
    assert outline(message(agent, tool_choice={"type": "none"}, **body))[1] == "end_turn"


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "clock"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_a_forced_call(agent, choice):
    reply = message(agent, messages=[HELLO], tools=[CLOCK], tool_choice=choice, **NO_THINKING)
    assert outline(reply) == ([{"a": 1}], "tool_use")


@pytest.mark.parametrize(
    ("arguments", "shown", "reason"),
    [
        ('{"a": nope}', '{"a": nope}', "tool_use"),
        ('{"a": 1e999}', '{"a": 1e999}', "tool_use"),
        ('{"a": 1, "b": "xSTOP"}', '{"a": 1, "b": "x', "stop_sequence"),
    ],
)
def test_no_tool_gets_part_of_its_input(agent, arguments, shown, reason):
    reply = message(agent, stop_sequences=["STOP"], **saying(call(arguments)))
    assert outline(reply) == ([{"INVALID_JSON": shown}], reason)
    assert reply["stop_sequence"] == ("STOP" if reason == "stop_sequence" else None)


def test_a_full_context_and_a_full_server(long_model):
    with serving(long_model, "--max-model-len", 32, "--max-num-queued-reqs", 1, "--enforce-eager") as small:
        body = {"messages": [HELLO], "ignore_eos": True}
        reply = message(small, max_tokens=32000, **body)
        assert reply["stop_reason"] == "model_context_window_exceeded"
        assert message(small, max_tokens=reply["usage"]["output_tokens"], **body)["stop_reason"] == "max_tokens"
        with ExitStack() as stalled:

            def is_full():
                # Each may itself be refused, if another request holds the one place just then.
                stalled.enter_context(connect_and_send(small, body, missing_bytes=1, route="/v1/messages"))
                return small.http.post("/v1/messages/count_tokens", json=body).status_code == 429

            wait_until(is_full)
            refusal = small.http.post("/v1/messages", json=body)
        assert (refusal.json()["error"]["type"], refusal.headers["Retry-After"]) == ("rate_limit_error", "1")


def as_claude_code_sends():
    result = {"type": "tool_result", "tool_use_id": "t", "is_error": True, "content": [text("a"), text("b")], **CACHED}
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": CLOCK | {"name": "new"}}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}}
    blocks = [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "thinking", "thinking": "Hm.", "signature": "another's"},
        text("So") | {"citations": None},
        text("."),
    ]
    return {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Code.") | CACHED, text("Well.")],
        "messages": [
            HELLO,
            {"role": "user", "content": [document]},
            {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
            {"role": "assistant", "content": blocks},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "clock", "input": {}}]},
            {"role": "user", "content": [result, {"type": "tool_result", "tool_use_id": "u"}, text("Go on.")]},
            {"role": "system", "content": [text("Mind."), added, removed], "clear_at": "next_user_message"},
        ],
        "tools": [CLOCK | CACHED | {"defer_loading": True}, CLOCK | {"name": "old"}, {"type": "tool_search_tool_bm25"}],
        "metadata": {"user_id": "u"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


def test_no_corrupted_body_gives_anything_but_a_prompt_or_a_refusal(long_model):
    counts = outcomes(MessagesFields, as_claude_code_sends(), long_model)
    assert min(counts["prompt"], counts["refusal"]) > 100


def test_what_claude_code_sends_is_one_chat():
    chat = chat_of(**as_claude_code_sends())
    called = {"id": "t", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    expected = [
        {"role": "system", "content": "Code.\nWell."},
        {"role": "user", "content": "Hello\nT\nD"},
        {"role": "assistant", "reasoning": "Hm.", "content": "So.", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "t", "content": "Error: a\nb"},
        {"role": "tool", "tool_call_id": "u", "content": ""},
        {"role": "user", "content": "Go on."},
        {"role": "system", "content": "Mind."},
    ]
    assert normalize_messages(chat.messages) == normalize_messages(expected)
    functions = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("clock", "new")]
    assert chat.chat().tools == functions
    assert chat.chat().template_kwargs == {"enable_thinking": True, "reasoning_effort": "high"}


@pytest.mark.parametrize(("start", "continues"), [("{", True), ("", False)])
def test_a_last_message_of_the_assistant_is_continued(start, continues):
    chat = chat_of(messages=[HELLO, {"role": "assistant", "content": start}])
    assert (chat.continue_final_message, len(chat.messages)) == (continues, 1 + continues)


def user(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": [], "system": "a"}, "at least one message"),
        ({"messages": [HELLO, {"role": "tool", "content": "a"}]}, "messages[1] must be an object"),
        (user({"type": "image"}), "messages[0].content[0] must have a source"),
        (user({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}), "content[0].content[0]"),
        (user({"type": "document", "source": {"type": "base64"}}), "not plain text"),
        (user({"type": "document", "citations": {"enabled": True}}), "citations"),
        ({"system": 7}, "system must be a string or a list"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0] has the type 'web_search_2"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": [CLOCK, CLOCK]}, "tools[1] has the name of another"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "output_config.format"),
        ({"mcp_servers": [{"url": "a"}]}, "mcp_servers"),
    ],
)
def test_refusals_name_what_was_sent(server, body, words):
    reply = server.http.post("/v1/messages", json={"messages": [HELLO], "stream": True} | body)
    error = anthropic.types.ErrorResponse.model_validate(reply.json()).error
    assert (reply.status_code, error.type) == (400, "invalid_request_error")
    assert words in error.message


def test_tools_that_messages_add_count_against_the_limit():
    def with_one_more(count):
        added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": CLOCK}}
        tools = [CLOCK | {"name": f"f{index}"} for index in range(count - 1)]
        return chat_of(messages=[HELLO, {"role": "system", "content": [added]}], tools=tools)

    assert len(with_one_more(MAX_TOOLS).tools) == MAX_TOOLS
    with pytest.raises(RequestError, match=f"limit of {MAX_TOOLS} tools"):
        with_one_more(MAX_TOOLS + 1)


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/messages/count_tokens"])
def test_every_error_has_anthropics_form(server, route):
    replies = [
        (server.http.post(route, content="{"), 400, "invalid_request_error"),
        (server.http.post(route, json={}, headers={"Origin": "https://other.example"}), 403, "permission_error"),
        (server.http.post(route, json={"model": "claude", "messages": [HELLO]}), 404, "not_found_error"),
        (server.http.post(f"{route}/batches"), 404, "not_found_error"),
        (server.http.get(route), 405, "invalid_request_error"),
        (server.http.post(route, content=b" " * (MAX_BODY_BYTES + 1)), 413, "invalid_request_error"),
    ]
    for reply, status, kind in replies:
        assert (reply.status_code, anthropic.types.ErrorResponse.model_validate(reply.json()).error.type) == (
            status,
            kind,
        )


def test_an_error_in_a_stream(server):
    impossible = {"structured_outputs": {"choice": ["xy"]}, "min_tokens": 3}
    body = {"model": "tiny", "messages": [HELLO], "max_tokens": 9}
    whole = server.http.post("/v1/messages", json=body | impossible)
    assert whole.status_code == 400
    assert (
        named_events(server.http.post("/v1/messages", json=body | impossible | {"stream": True}).text)[-1]
        == whole.json()
    )
    with anthropic_client(server) as client, pytest.raises(anthropic.APIStatusError, match="invalid_request_error"):
        list(client.messages.create(**body, stream=True, extra_body=impossible))
