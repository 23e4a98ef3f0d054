"""What a chat template gets to see of tools and of earlier turns."""

import json

import pytest

from surefoot.errors import RequestError
from surefoot.server.openai.requests import Conversation
from surefoot.tokenizer.tokenizer import Tokenizer

HELLO = {"role": "user", "content": "Hello"}


def seen(model, variable, *messages, template="", **fields):
    source = f"{{{{ {variable} | tojson }}}}\n\n{{{{ [messages, tools, documents] }}}}{template}"
    chat = (
        Conversation.parse({"messages": [HELLO, *messages], **fields})
        .chat()
        .render(Tokenizer.open(str(model), None, source))
    )
    return json.loads(chat.text.partition("\n")[0])


@pytest.mark.parametrize(
    ("sent", "shown"), [('{"a": "é"}', {"a": "é"}), ({"a": 1}, {"a": 1}), ("", {}), (None, {}), ('{"cut', '{"cut')]
)
def test_arguments_reach_the_template_as_an_object(long_model, sent, shown):
    def turn(arguments, content):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"role": "assistant", "content": content, "tool_calls": [call]}

    result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "{{ 7 }}"}]}
    assert seen(long_model, "messages[1:]", turn(sent, None), result) == [
        turn(shown, ""),
        result | {"content": "{{ 7 }}"},
    ]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
def test_a_message_that_is_sent_back_as_it_came(long_model, name):
    sent = {"role": "assistant", "content": "Hi", "tool_calls": [], "refusal": None, name: "Hm."}
    shown = {"role": "assistant", "content": "Hi", "reasoning": "Hm.", "reasoning_content": "Hm.", "thinking": "Hm."}
    assert seen(long_model, "messages[1]", sent) == shown


@pytest.mark.parametrize("calls", ["f", ["f"], [{"function": {"arguments": "{}"}}]])
def test_bad_calls(long_model, calls):
    with pytest.raises(RequestError, match=r"messages\[1\].tool_calls"):
        seen(long_model, "messages", {"role": "assistant", "tool_calls": calls})


def test_a_developer_is_the_system_unless_the_template_knows_better(long_model):
    message = {"role": "developer", "content": "Be brief."}
    assert seen(long_model, "messages[1].role", message) == "system"
    assert (
        seen(long_model, "messages[1].role", message, template="{{ messages[0].role == 'developer' }}") == "developer"
    )


def test_fields_that_become_variables(long_model):
    function = {"name": "f", "parameters": {"properties": {"z": {"default": None}, "a": {}}}}
    tools = seen(long_model, "tools", tools=[{"function": function | {"description": None}, "cache_control": {}}])
    assert json.dumps(tools) == json.dumps([{"type": "function", "function": function}])
    assert seen(long_model, "[tools, documents]", tools=[], documents=[{"text": "a"}]) == [None, [{"text": "a"}]]
    assert seen(long_model, "[reasoning_effort, enable_thinking]", reasoning_effort="none") == ["none", False]


def test_a_tool_keeps_the_fields_that_describe_it(long_model):
    function = {"name": "f", "parameters": {}, "return": {"type": "string"}}
    assert seen(long_model, "tools[0].function", tools=[{"function": function | {"defer_loading": True}}]) == function


@pytest.mark.parametrize(
    "tool", [{"function": {"name": "f", "input_schema": {}}}, {"function": {"name": "f"}, "parameters": {}}]
)
def test_a_schema_in_the_wrong_place_is_refused(long_model, tool):
    with pytest.raises(RequestError, match=r"tools\.0 must have its schema in function\.parameters"):
        seen(long_model, "tools", tools=[tool])
