"""Tool calls and reasoning, through OpenAI's client. A `choice` of one text makes a random model say just that."""

import json

import openai
import pytest

from support.serving import MARKERS, run_surefoot

HELLO = [{"role": "user", "content": "Hello"}]
UNITS = {"type": "object", "properties": {"unit": {"$ref": "#/$defs/unit"}}, "required": ["unit"]}
UNITS |= {"$defs": {"unit": {"enum": ["°C", "</tool_call>"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": UNITS}},
    {"type": "function", "function": {"name": "clock"}},
]
VALID_CALLS = [("weather", '{"unit": "°C"}'), ("weather", '{"unit": "</tool_call>"}'), ("clock", "{}")]
W = {"prompt": "w"}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
THINKS_BRIEFLY = {"logit_bias": {MARKERS["</think>"]: 5, 1: -100}}
EAGER_TO_CALL = {"logit_bias": {MARKERS["<tool_call>"]: 100}}


def reply(server, **fields):
    """The reasoning, content, calls and finish reason, which the client must find alike whole and streamed."""
    direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=direct) as client:
        body = {"model": "tiny", "messages": HELLO, "extra_body": {"seed": 1, "max_tokens": 300, **fields}}
        whole = client.chat.completions.create(**body)
        type(whole).model_validate(whole.to_dict())  # The client itself takes any shape.
        with client.chat.completions.stream(**body) as stream:
            streamed = stream.until_done().current_completion_snapshot
    results = []
    for (choice,) in (whole.choices, streamed.choices):
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        texts = getattr(choice.message, "reasoning", ""), choice.message.content or ""
        results.append(
            (*texts, [(call.function.name, call.function.arguments) for call in calls], choice.finish_reason)
        )
    assert results[0] == results[1]
    return results[0]


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_auto_needs_no_flag(server):
    call = '<tool_call>{"name": "clock", "arguments": {"zone": "far east"}}</tool_call>'
    fields = {"tools": TOOLS, "structured_outputs": {"choice": [call]}}
    assert reply(server, **fields) == ("", "", [("clock", '{"zone": "far east"}')], "tool_calls")
    assert reply(server, stop="</tool_call>", **fields)[3] == "tool_calls"
    assert reply(server, stop=" east", **fields) == ("", "", [("clock", '{"zone": "far')], "stop")


@pytest.mark.parametrize("mode", ["required", "auto"])
def test_only_an_allowed_tool_is_called(agent, mode):
    """The model prefers the other's first letter."""
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "max_tokens": 80, **NO_THINKING}
    fields["logit_bias"] = {
        **EAGER_TO_CALL["logit_bias"],
        agent.http.post("/tokenize", json=W).json()["tokens"][-1]: 50,
        1: 60,
    }
    assert reply(agent, tool_choice="required", **fields)[2][0][0] == "weather"
    assert reply(agent, tool_choice=allowed(mode, "clock"), **fields) == ("", "", [("clock", "{}")], "tool_calls")


def test_only_what_cannot_be_enforced_is_relaxed(server):
    code = {"type": "string", "pattern": "(?<!x)$", "maxLength": 2}
    locked = {"function": {"name": "lock", "parameters": {"properties": {"code": code}, "required": ["code"]}}}
    fields = {"tool_choice": "required", "parallel_tool_calls": False}
    calls = {call for seed in range(8) for call in reply(server, tools=[TOOLS[0], locked], seed=seed, **fields)[2]}
    assert {name for name, _ in calls} == {"weather", "lock"}
    assert all(call in VALID_CALLS or len(json.loads(call[1])["code"]) <= 2 for call in calls)
    strict = {"function": locked["function"] | {"strict": True}}
    assert server.post(messages=HELLO, tools=[strict], **fields).json()["error"]["param"] == "tools"


def test_a_turn_cannot_end_in_the_reasoning_before_a_forced_call(agent):
    fields = {"tools": TOOLS[1:], "logit_bias": {1: 100, MARKERS["</think>"]: 50}}
    assert reply(agent, tool_choice="required", **fields) == ("", "", [("clock", "{}")], "tool_calls")


@pytest.mark.parametrize("seed", range(3))
def test_a_required_call_needs_no_flag(server, seed):
    _, content, calls, finish = reply(server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, seed=seed)
    assert (content, len(calls), finish) == ("", 1, "tool_calls")
    assert calls[0] in VALID_CALLS


@pytest.mark.parametrize(("more", "arguments"), [({}, '{"a": 1}'), ({"additionalProperties": True}, '{"a": 1, "')])
def test_an_argument_that_is_not_listed_must_be_allowed(server, more, arguments):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], **more}
    tool, comma = {"function": {"name": "f", "parameters": schema}}, "15"
    ((_, written),) = reply(server, tools=[tool], tool_choice=tool, logit_bias={comma: 100}, max_tokens=60)[2]
    assert written.startswith(arguments)


def test_required_calls_may_be_several(agent):
    fields = {"tools": TOOLS, "tool_choice": "required", "logit_bias": {1: -100}, **NO_THINKING}
    _, _, (*calls, _), finish = reply(agent, **fields)
    assert len(calls) > 1
    assert set(calls) <= set(VALID_CALLS)
    assert finish == "length"


def test_a_named_call_follows_the_reasoning(agent):
    named = {"type": "function", "function": {"name": "clock"}}
    reasoning, *rest = reply(agent, tools=TOOLS, tool_choice=named, **THINKS_BRIEFLY)
    assert reasoning
    assert rest == ["", [("clock", "{}")], "stop"]


def test_auto_reads_the_calls_that_the_model_writes(agent):
    fields = {"tools": TOOLS, "max_tokens": 2, **EAGER_TO_CALL, **NO_THINKING}
    assert reply(agent, **fields) == ("", "", [], "length")  # A special token is never content.
    calls = [f'<tool_call>{{"name": "{name}", "arguments": {{"a": "é"}}}}</tool_call>' for name in ("clock", "other")]
    fields = {"tools": TOOLS, "structured_outputs": {"choice": ["Wait.\n" + "\n".join(calls)]}, **NO_THINKING}
    made = [("clock", '{"a": "é"}'), ("other", '{"a": "é"}')]
    assert reply(agent, **fields) == ("", "Wait.", made, "tool_calls")
    assert reply(agent, parallel_tool_calls=False, **fields) == ("", "Wait.", made[:1], "tool_calls")
    assert reply(agent, tool_choice="none", **fields) == ("", "Wait.\n" + "\n".join(calls), [], "stop")


def test_a_strict_tool_gets_valid_arguments_if_it_is_called(agent):
    strict = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    fields = {"tools": strict, "parallel_tool_calls": False, "max_tokens": 100, **NO_THINKING}
    (call,) = reply(agent, **fields, **EAGER_TO_CALL)[2]
    assert call in VALID_CALLS[:2]
    _, content, calls, _ = reply(agent, **fields, logit_bias={MARKERS["<tool_call>"]: -100})
    assert content
    assert not calls


def test_with_a_response_format_the_model_calls_or_answers(agent):
    answer = {"type": "json_schema", "json_schema": {"schema": {"const": ["<tool_call>"]}}}
    fields = {"tools": TOOLS[1:], "response_format": answer, "parallel_tool_calls": False, **NO_THINKING}
    assert reply(agent, **fields, **EAGER_TO_CALL) == ("", "", [("clock", "{}")], "tool_calls")
    assert reply(agent, **fields, logit_bias={MARKERS["<tool_call>"]: -100}) == ("", '["<tool_call>"]', [], "stop")


def test_reasoning_is_split_from_content_and_counted(agent):
    fields = {
        "messages": HELLO,
        "allowed_token_ids": [68, 69, 70, 71, MARKERS["</think>"]],
        "seed": 1,
        "max_tokens": 40,
    }
    whole = agent.ask(return_token_ids=True, **fields)
    ids = whole["choices"][0]["token_ids"]
    text = agent.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    reasoning, _, content = text.partition("</think>")
    assert reasoning and content
    assert reply(agent, **fields) == (reasoning, content, [], "length")
    assert reply(agent, include_reasoning=False, **fields) == ("", content, [], "length")
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": ids.index(MARKERS["</think>"])}


@pytest.mark.parametrize(
    ("fields", "begins_with_reasoning"),
    [
        ({}, True),
        (NO_THINKING, False),
        ({"reasoning_effort": "none"}, False),
        ({"messages": [{"role": "user", "content": "</think>"}]}, True),
        ({"messages": [*HELLO, {"role": "assistant", "content": "<think>Hm"}], "continue_final_message": True}, True),
        ({"messages": [*HELLO, {"role": "assistant", "content": "Well,"}], "continue_final_message": True}, False),
    ],
)
def test_the_prompt_decides_whether_reasoning_comes_first(agent, fields, begins_with_reasoning):
    body = {"messages": HELLO, "add_generation_prompt": "continue_final_message" not in fields, **fields}
    message = agent.ask(allowed_token_ids=[68], max_tokens=2, **body)["choices"][0]["message"]
    written = {"reasoning": "aa", "content": None} if begins_with_reasoning else {"content": "aa"}
    assert message == {"role": "assistant", **written}


def test_a_format_holds_the_content_and_not_the_reasoning(agent):
    reasoning, content, _, _ = reply(agent, structured_outputs={"choice": ["yes"]}, **THINKS_BRIEFLY)
    assert reasoning
    assert content == "yes"


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": allowed("auto", "other")}, "tool_choice", "not in tools"),
        ({"tools": TOOLS, "tool_choice": allowed("any", "clock")}, "tool_choice", "must be"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice", "not in tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "must be"),
        ({"tools": TOOLS * 2}, "tools", "same name"),
        ({"tools": TOOLS * 257}, "tools", "at most 512"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type", "'function'"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools.0.function.name", "must have no space, quote"),
        (
            {"tools": TOOLS, "tool_choice": "required", "structured_outputs": {"regex": "a"}},
            "structured_outputs",
            "forced",
        ),
        (
            {
                "tools": [{"function": {"name": "f", "strict": True, "parameters": {"$ref": "#/nowhere"}}}],
                "tool_choice": "required",
            },
            "tools",
            "tools cannot be used",
        ),
    ],
)
def test_refusals(server, fields, param, cause):
    error = server.post(messages=HELLO, **fields).json()["error"]
    assert (error["code"], error["param"]) == (400, param)
    assert cause in error["message"]


def test_a_reasoning_parser_needs_its_token(long_model):
    done = run_surefoot("serve", long_model, "--port", 0, "--enforce-eager", "--reasoning-parser", "qwen3")
    assert done.returncode == 1
    assert "needs the token </think>" in done.stderr


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_model_that_drafts_for_itself_has_every_draft_of_a_forced_call_accepted(agent, choice):
    names = ["vllm:spec_decode_num_draft_tokens_total", "vllm:spec_decode_num_accepted_tokens_total"]
    names += ["surefoot:draft_masks_total", "surefoot:grammar_waits_total"]
    before = [agent.metric(name) for name in names]
    assert reply(agent, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, **NO_THINKING)[2][0] in VALID_CALLS
    drafted, accepted, masks, waits = (agent.metric(name) - old for name, old in zip(names, before, strict=True))
    assert drafted == accepted > 10 and masks > 0 and waits > 0
