"""The chat template picks the parsers, and takes back the calls that they have read."""

import json
import logging

import pytest

from support.markup import FORMATS, parse, wide, write_tokenizer
from surefoot.frontend.chat import ChatRequest, ToolUse, plan_replies
from surefoot.frontend.output_processor import OutputProcessor
from surefoot.frontend.parsers import announce_parsers, choose_parsers, formats
from surefoot.outputs import CompletionOutput
from surefoot.tokenizer.tokenizer import Tokenizer

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("weather", "clock")]
MADE = [("weather", {"city": 'Zü"rich', "days": 2, "at": {"a": [True, None]}}), ("clock", {"zone": "12"})]
ASKED = [{"role": "user", "content": "Q"}]


def writing(folder, calls="", prompt=""):
    """Its template writes this in place of any calls."""
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }} {{ m.tool_call_id }}{% for c in m.tool_calls %}"
        f"{{{{ {json.dumps(calls)} | replace('probe', c.function.name) }}}} {{{{ c.id }}}}"
        f" {{{{ c.function | tojson }}}}{{% endfor %}}{{% endfor %}}{prompt}"
    )
    return Tokenizer.open(write_tokenizer(folder, False, template))


def answered(calls, ids):
    """The results come in another order than the calls."""
    made = [
        {"id": each, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for each, (name, arguments) in zip(ids, calls, strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": each, "content": f"Result {each}."} for each in reversed(ids)]
    return [{"role": "assistant", "reasoning": "Hm.", "tool_calls": made}, *results]


@pytest.mark.parametrize("family", FORMATS)
def test_the_template_picks_the_parser_of_calls(tmp_path, family):
    parser, write = FORMATS[family]
    tokenizer = writing(tmp_path, write([("probe", {"key": "value"})]))
    assert choose_parsers(tokenizer) == choose_parsers(tokenizer, parser.name) == (parser, parser.reasoning)
    assert choose_parsers(tokenizer, "hermes").tools is formats.HERMES
    if family.startswith("glm"):
        assert choose_parsers(tokenizer, "glm45").tools is choose_parsers(tokenizer, "glm47").tools is parser


@pytest.mark.parametrize(
    ("prompt", "parser"),
    [
        ("", None),
        ("{{ '<think></think>' if enable_thinking is false }}", formats.THINK),
        ("{{ '<think>' if thinking }}", formats.THINK),
        ("Think within [THINK] and [/THINK].", formats.MISTRAL_THINK),
        ("Use <think></think> and <response></response>.", formats.GRANITE_THINK),
    ],
)
def test_the_template_picks_the_parser_of_reasoning(tmp_path, prompt, parser):
    tokenizer = writing(tmp_path, prompt=prompt)
    assert choose_parsers(tokenizer, None, "auto").reasoning is parser
    assert choose_parsers(tokenizer).reasoning is None


def test_the_log_names_the_parsers(tmp_path, caplog):
    tokenizer = writing(tmp_path, FORMATS["glm 4.7"][1]([("probe", {"key": "value"})]), "<think>")
    with caplog.at_level(logging.INFO, "surefoot"):
        announce_parsers(tokenizer, None, None)
        announce_parsers(tokenizer, "hermes", "auto")
    default, named, warning = caplog.messages
    assert "glm47, from the chat template" in default and "--reasoning-parser auto" in default
    assert named == "Tool call parser: hermes. Reasoning parser: deepseek_v3 (<think> to </think>)."
    assert "in the glm47 format" in warning


def test_kimi_s_ids_count_through_the_conversation(tmp_path):
    write = FORMATS["kimi k2"][1]
    tokenizer = writing(tmp_path, write([("probe", {})]))
    messages = [*ASKED, *answered(MADE, ["a", "b"]), *answered(MADE[1:], ["a"])]
    chat = ChatRequest(messages=messages, tools=TOOLS, tool_choice="auto")
    text = chat.render(tokenizer).text
    for result in "b. functions.clock:1", "a. functions.weather:0", "a. functions.clock:2":
        assert f"Result {result}" in text
    layout = plan_replies(chat, ToolUse.of(chat), text, tokenizer, skips_special=True).layout
    calls = OutputProcessor(layout, str).push(CompletionOutput(0, write(MADE)))
    assert [call.id for call in calls] == ["functions.weather:3", "functions.clock:4"]


@pytest.mark.parametrize(
    ("model_type", "family", "end", "results"),
    [
        (
            "deepseek_v4",
            "deepseek v4",
            wide("<|end~of~sentence|>"),
            wide(
                "<|User|><tool_result>Result a.</tool_result>\n\n"
                "<tool_result>Result b.</tool_result><|Assistant|><think>"
            ),
        ),
        (
            "kimi_k3",
            "kimi k3",
            "<|end_of_msg|>",
            '<|open|>message role="tool" tool="weather" index="1"<|sep|>Result a.<|close|>message<|sep|><|end_of_msg|>'
            '<|open|>message role="tool" tool="clock" index="2"<|sep|>Result b.<|close|>message<|sep|><|end_of_msg|>'
            '<|open|>message role="assistant"<|sep|><|open|>think<|sep|>',
        ),
    ],
    ids=["deepseek_v4", "kimi_k3"],
)
def test_a_built_in_template_writes_back_what_was_read(tmp_path, model_type, family, end, results):
    write_tokenizer(tmp_path, True)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = Tokenizer.open(str(tmp_path))

    def chat(messages):
        request = ChatRequest(messages=messages, tools=TOOLS, tool_choice="auto", template_kwargs={"thinking": True})
        return request.with_parsers(tokenizer, "auto", "auto")

    first, second = chat(ASKED), chat([*ASKED, *answered(MADE, ["a", "b"])]).render(tokenizer).text
    prompt = first.render(tokenizer).text
    assert first.tool_parser is FORMATS[family][0]
    assert "<tools>" not in prompt and '"weather"' in prompt
    assert second.startswith(prompt)
    reply, _, rest = second[len(prompt) :].partition(end)
    reasoning, content, calls = parse(plan_replies(first, ToolUse.of(first), prompt, tokenizer, True).layout, reply)
    assert (reasoning, content, [(name, json.loads(text)) for name, text in calls]) == ("Hm.", "", MADE)
    assert rest == results


def shown(folder, template, messages):
    tokenizer = Tokenizer.open(write_tokenizer(folder, True, template))
    return tokenizer, tokenizer.read_chat(messages, template_kwargs={"tools": TOOLS[:1]}).text


def test_tools_reach_a_template_that_wants_them_in_the_system_message(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}{% endfor %}"
    tokenizer, text = shown(tmp_path, template, ASKED)
    assert text == '<|tool|>[{"name": "weather", "parameters": {}}]<|/tool|>Q'
    assert choose_parsers(tokenizer).tools is formats.PHI4_MINI


def test_tools_reach_a_template_that_calls_them_xml_tools(tmp_path):
    template = "{% for t in xml_tools %}{{ t.function.name }} {% endfor %}{{ messages[0].content }}"
    assert shown(tmp_path, template, ASKED)[1] == "weather Q"


def test_reasoning_reaches_a_template_that_reads_it_only_as_a_part(tmp_path):
    template = (
        "{{ tools[0].function.name if tools }}{% for m in messages %}{% if m.content is string %} {{ m.content }}"
        "{% else %}{% for p in m.content %} {{ p.text or '(' + p.thinking + ')' }}{% endfor %}{% endif %}{% endfor %}"
    )
    messages = [*ASKED, {"role": "assistant", "content": "A", "reasoning": "Hm."}, *ASKED]
    assert shown(tmp_path, template, messages)[1] == "weather Q (Hm.) A Q"


@pytest.mark.parametrize("family", ["deepseek v3", "deepseek v3.1"])
def test_a_template_that_lists_no_tools_is_told_the_format_that_is_read(tmp_path, family):
    parser, write = FORMATS[family]
    calls = json.dumps(write([("probe", {"key": "value"})]))
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        f"{{{{ {calls} | replace('probe', c.function.name) }}}}{{% endfor %}}{{% endfor %}}"
    )
    tokenizer = Tokenizer.open(write_tokenizer(tmp_path, False, template))
    assert choose_parsers(tokenizer).tools is parser
    told = ChatRequest(messages=ASKED, tools=TOOLS).render(tokenizer).text.partition("To call one, write:\n")[2]
    assert told.replace("{...}", '{"a": 1}') == write([("NAME", {"a": 1})]) + "Q"
