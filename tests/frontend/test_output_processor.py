"""Reasoning, content and tool calls come out the same wherever the text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.markup import parse, parse_pieces
from surefoot.frontend.output_processor import Finished, OutputProcessor
from surefoot.frontend.parsers import REASONING_PARSERS, TOOL_PARSERS
from surefoot.frontend.parsers.base import ReasoningDelta, TextDelta, ToolCallDelta
from surefoot.frontend.parsers.message import Layout
from surefoot.outputs import CompletionOutput

SCHEMA = {
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "ratio": {"type": "number"},
        "flag": {"type": "boolean"},
        "items": {"type": "array"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "size": {"$ref": "#/$defs/size"},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"size": {"enum": ["1", "2"]}},
}
HERMES = Layout(tools=TOOL_PARSERS["hermes"])
CODER = Layout(tools=TOOL_PARSERS["qwen3_coder"], schemas={"f": SCHEMA})
QWEN3 = Layout(reasoning=REASONING_PARSERS["qwen3"], tools=TOOL_PARSERS["hermes"])
R1 = Layout(reasoning=REASONING_PARSERS["deepseek_r1"], tools=TOOL_PARSERS["hermes"])


def hermes(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def coder(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


TRICKY = json.dumps({"a": '} </tool_call> " \\', "b": {"c": ["é😀"]}}, ensure_ascii=False)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("a < b <tool \n", "a < b <tool \n", []),
        (hermes(TRICKY), "", [("f", TRICKY)]),
        (f"Wait.\n{hermes('{}')}\n{hermes('{ }', 'g')}\n", "Wait.", [("f", "{}"), ("g", "{ }")]),
        (f"{hermes('{}')} Done.", " Done.", [("f", "{}")]),
        ('<tool_call>{"arguments":{"a":"é"},"name":"f"}</tool_call>', "", [("f", '{"a": "é"}')]),
        (hermes(json.dumps('{"a":1}')), "", [("f", '{"a":1}')]),
        ('<tool_call>{"name": "f"}', "", [("f", "{}")]),
        (hermes('{}, "id": {"n": 1}'), "", [("f", "{}")]),
        ('<tool_call>{"name": "f", "arguments": {}\n' + hermes("{}", "g"), "", [("f", "{}"), ("g", "{}")]),
        ('<tool_call>{"name": "f", "arguments": {"a": "cut', "", [("f", '{"a": "cut')]),
    ],
)
def test_hermes(text, content, calls):
    assert parse(HERMES, text) == ("", content, calls)


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        (HERMES, "Use <tool_call> and </tool_call> tags. "),
        (HERMES, '<tool_call>{"name": "f", "argum'),
        (HERMES, '<tool_call>{"name": "\\ud800"}</tool_call>'),
        (HERMES, '<tool_call>{"arguments": {"a": NaN}, "name": "f"}</tool_call>'),
        (HERMES, "<tool_call>" + "[" * 2000),
        (CODER, "Use <tool_call> and <function=\nname> tags."),
        (Layout(tools=TOOL_PARSERS["hermes"], beside_calls="json"), json.dumps(['<tool_call>{"name":"f"}'])),
    ],
    ids=range(7),
)
def test_what_is_no_call_stays_content(layout, text):
    assert parse(layout, text) == ("", text, [])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", ' two\n"lines" <b> \\\n', ' two\n"lines" <b> \\\n'),
        ("text", "End it with </parameter> and go on.", "End it with </parameter> and go on."),
        ("text", "a\n</parameter>", "a\n</parameter>"),
        ("text", "a\n<parameter=first>\n</function>\nb", "a\n<parameter=first>\n</function>\nb"),
        ("items", "['a', 'b']", ["a", "b"]),
        ("loop", "{'on': True, 'off': null}", {"on": True, "off": None}),
        ("items", "[__import__('os')]", "[__import__('os')]"),
        ("items", "[" * 3000, "[" * 3000),
        ("text", "12", "12"),
        ("text", "", ""),
        ("count", " 12 ", 12),
        ("count", "twelve", "twelve"),
        ("ratio", "1", 1),
        ("ratio", "NaN", "NaN"),
        ("flag", "True", True),
        ("items", '[1, {"a": null}]', [1, {"a": None}]),
        ("maybe", "null", None),
        ("maybe", "5", "5"),
        ("size", "1", "1"),
        ("loop", "1", 1),
        ("unknown", "1", "1"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_qwen3_coder_types_values_by_the_schema(key, written, value):
    _, content, [(name, arguments)] = parse(CODER, "Hm.\n\n" + coder(first="x", **{key: written}))
    assert (content, name, arguments) == ("Hm.", "f", json.dumps({"first": "x", key: value}))


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (coder() + "\n" + coder(count=1), ["{}", '{"count": 1}']),
        ("<function=f><parameter=count>1</parameter></function>\n</tool_call>", ['{"count": 1}']),
        (coder(text="a", count=1).replace("</parameter>\n", ""), ['{"text": "a", "count": 1}']),
        ("<tool_call><function=f><parameter=text>\nrm -rf /tm", ['{"text": "rm -rf /tm']),
        ("<tool_call><function=f><parameter=count>\n1", ['{"count": ']),
    ],
    ids=["two", "no opener", "values not closed", "cut in a string", "cut in a number"],
)
def test_qwen3_coder_markup(text, arguments):
    assert parse(CODER, text) == ("", "", [("f", each) for each in arguments])


@pytest.mark.parametrize(
    ("layout", "text", "parts"),
    [
        (QWEN3, "\n<think>\nHm.\n</think>\n\nYes.", ("\nHm.\n", "\n\nYes.", [])),
        (QWEN3, " Hm.</think>Write </think>.", (" Hm.", "Write </think>.", [])),
        (QWEN3, "<think>Cut </thi", ("Cut </thi", "", [])),
        (QWEN3, f"Hm.</think>\n\n{hermes('{}')}", ("Hm.", "", [("f", "{}")])),
        (QWEN3, f"Hm.{hermes('{}')}", ("Hm.", "", [("f", "{}")])),
        (R1, f"{hermes('{}')}</think>No.", (hermes("{}"), "No.", [])),
    ],
)
def test_reasoning(layout, text, parts):
    assert parse(layout, text) == parts


FRAGMENTS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>", "</parameter>"],
    *["<parameter=text>", "<parameter=count>", '<tool_call>{"name": "f", "arguments": {', '"arguments"', '"name"'],
    *'{}":,\\<>\n 1é',
]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from([HERMES, CODER, QWEN3, R1]), st.lists(st.sampled_from(FRAGMENTS), min_size=5, max_size=25))
def test_no_cut_changes_the_parts(layout, fragments):
    assert parse_pieces(layout, fragments)[:3] == parse(layout, "".join(fragments))


@pytest.mark.parametrize(
    ("layout", "start"),
    [(HERMES, '<tool_call>{"name": "f", "arguments": {"text": "'), (CODER, "<function=f><parameter=text>\n")],
)
def test_a_long_argument_is_streamed_as_it_comes(layout, start):
    processor = OutputProcessor(layout, str)
    processor.push(CompletionOutput(0, start))
    for _ in range(3):
        assert processor.push(CompletionOutput(0, "word ")) == [ToolCallDelta("word ", 0)]


@pytest.mark.parametrize("beside_calls", ["nothing", "json", "text"])
def test_enforced_calls_leave_no_markup_wherever_they_are_cut(beside_calls):
    layout, text = Layout(tools=TOOL_PARSERS["hermes"], beside_calls=beside_calls), hermes('{"a": "<b"}')
    # Among text, the beginning of an opener may be text too.
    for end in range(len("<tool_call>") if beside_calls == "text" else 0, len(text) + 1):
        assert parse(layout, text[:end])[1] == ""
        _, content, calls = parse(layout, f"{text}\n{text[:end]}")
        assert (content, calls[0]) == ("", ("f", '{"a": "<b"}'))


@pytest.mark.parametrize(
    ("layout", "text"),
    [(HERMES, hermes("{}")), (HERMES, '<tool_call>{"arguments": {}, "name": "f"}</tool_call>'), (CODER, coder())],
)
def test_a_call_that_is_cut_inside_its_closing_tag(layout, text):
    for cut in range(1, len("</tool_call>") + 1):
        assert parse(layout, text[:-cut]) == ("", "", [("f", "{}")])


def test_events_keep_the_order_of_the_text():
    text = f"<think>why</think>before{hermes('{}')}after"
    processor = OutputProcessor(QWEN3, ["<think>", "why", "</", "think>", "before"].__getitem__)
    events = processor.push(CompletionOutput(0, text, [0, 1, 2, 3, 4], finish_reason="stop"))
    call = ToolCallDelta("{}", 0, events[2].id, "f")
    assert events == [
        ReasoningDelta("why"),
        TextDelta("before"),
        call,
        TextDelta("after"),
        Finished("stop", None, True, 2),
    ]
