"""gpt-oss with no flag, through each API. A bias on tokens and the grammars make its random weights write Harmony."""

import json

import pytest

from support import harmony
from support.apis import message, respond
from support.families import write_family
from support.families.gpt_oss import GPT_OSS
from support.serving import serving

IDS = {name: 320 + index for index, name in enumerate(harmony.MARKERS)}
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
ASKED = [{"role": "user", "content": "Hello"}]
# Where it may, it takes the channel that begins with neither c nor f, and before long ends its reasoning.
BIAS = {IDS["<|channel|>"]: 50, IDS["<|message|>"]: 50, IDS["<|end|>"]: 4, 70: -30, 73: -30}
LEADING = {"seed": 1, "logit_bias": BIAS}


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("gpt_oss"), GPT_OSS, vocab_size=320 + len(IDS))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {token: {"content": name, "special": True} for name, token in IDS.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": harmony.TEMPLATE}))
    with serving(folder, "--enforce-eager") as server:
        yield server


def test_chat(gpt_oss):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    body = {"messages": ASKED, "tools": tools, "tool_choice": "required", **LEADING}
    whole = gpt_oss.ask(**body)
    said = whole["choices"][0]["message"]
    assert (whole["choices"][0]["finish_reason"], said["content"]) == ("tool_calls", None)
    assert said["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a":1}'}
    assert 0 < whole["usage"]["completion_tokens_details"]["reasoning_tokens"] < whole["usage"]["completion_tokens"]
    deltas = [choice["delta"] for chunk in gpt_oss.stream(**body) for choice in chunk["choices"]]
    assert "".join(delta.get("reasoning") or "" for delta in deltas) == said["reasoning"] != ""
    result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "7"}
    again = gpt_oss.ask(messages=[*ASKED, said, result], tools=tools, max_tokens=1, return_prompt_text=True)
    assert harmony.ANALYSIS + said["reasoning"] + harmony.NEXT in again["prompt_text"]


def test_responses(gpt_oss):
    form = {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    thought, answer = respond(gpt_oss, input="Hello", text=form, reasoning={"effort": "minimal"}, **LEADING)["output"]
    assert (thought["type"], json.loads(answer["content"][0]["text"])) == ("reasoning", {"a": 1})


def test_messages(gpt_oss):
    tools = [{"name": "f", "input_schema": SCHEMA}]
    whole = message(gpt_oss, messages=ASKED, tools=tools, tool_choice={"type": "any"}, **LEADING)
    thought, used = whole["content"]
    assert (thought["type"], used["name"], used["input"], whole["stop_reason"]) == (
        "thinking",
        "f",
        {"a": 1},
        "tool_use",
    )
