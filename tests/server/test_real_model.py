import pytest

from support.serving import serving
from support.tiny import SMOLLM

CYCLE = " red green blue amber violet plum" * 8


@pytest.fixture(scope="module")
def smol():
    drafter = ["-sc.method=ngram", "-sc.num_speculative_tokens=4", "-sc.enable_adaptive_verification=false"]
    with serving(SMOLLM, *drafter, "--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder") as server:
        yield server


@pytest.mark.parametrize(
    ("limits", "text", "finish_reason", "stop_reason"),
    [
        ({"stop": "ue amb"}, " red green bl", "stop", "ue amb"),
        ({"stop": " blue whale", "max_tokens": 3}, " red green blue", "length", None),
    ],
)
def test_a_stream_holds_back_what_may_be_a_stop_string(smol, limits, text, finish_reason, stop_reason):
    choices = [chunk["choices"][0] for chunk in smol.stream(prompt=CYCLE, temperature=0, **limits)]
    assert "".join(choice["text"] for choice in choices) == text
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == (finish_reason, stop_reason)
    assert smol.ask(prompt=CYCLE, temperature=0, **limits)["choices"][0]["text"] == text
    assert smol.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def test_a_chat_reply_ends_by_itself(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = smol.ask(model=SMOLLM, messages=question, temperature=0)["choices"]
    assert "Paris" in choice["message"]["content"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", None)


@pytest.mark.parametrize(
    ("strict", "steering"),
    [
        (False, {"structured_outputs": {"choice": ["<function=add><parameter=a>2</parameter></function>"]}}),
        (True, {"messages": [{"role": "user", "content": "Repeat this word and nothing else: <tool_call>"}]}),
    ],
)
def test_a_call_whose_markers_are_plain_text(smol, strict, steering):
    schema = {"properties": {"a": {"const": 2}}, "required": ["a"], "additionalProperties": False}
    tools = [{"function": {"name": "add", "parameters": schema, "strict": strict}}]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "temperature": 0, "max_tokens": 40}
    calls = smol.ask(**body | steering)["choices"][0]["message"]["tool_calls"]
    assert calls[0]["function"] == {"name": "add", "arguments": '{"a": 2}'}
