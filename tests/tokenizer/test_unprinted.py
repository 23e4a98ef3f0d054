"""All that a conversation holds reaches the model, or the conversation is refused."""

import pytest

from support.tiny import SMOLLM
from surefoot.errors import RequestError
from surefoot.tokenizer import chat_template
from surefoot.tokenizer.tokenizer import Tokenizer

EACH = "{%% for m in messages %s %%}[%s]{%% endfor %%}"
PLAIN = EACH % ("", "{{ m.role }}: {{ m.content }}")
TWO_ROLES = EACH % ("if m.role in ('user', 'assistant')", "{{ m.role }}: {{ m.content }}")
TAKING_TURNS = PLAIN.replace("[", "{{ raise_exception('Take turns') if m.role != loop.cycle('user', 'assistant') }}[")
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}
TOOLS = (
    'You may call these functions:\n<tools>\n{"type": "function", "function": {"name": "add", "parameters": {}}}\n'
    '</tools>\nTo call one, write:\n<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'
)
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": "é"}'}}
CALLED = '<tool_call>\n{"name": "add", "arguments": {"a": "é"}}\n</tool_call>'


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in (pair.split(": ") for pair in pairs)]


@pytest.fixture
def prompt(tiny):
    def prompt(template, messages, **variables):
        return Tokenizer.open(str(tiny), None, template).read_chat(messages, template_kwargs=variables).text

    return prompt


def test_the_real_template_that_prints_no_tools():
    messages = [*turns("user: Add."), {"role": "assistant", "tool_calls": [CALL]}, *turns("tool: 7")]
    variables = {"tools": [TOOL], "documents": [{"title": "a", "text": "Figs are ripe."}]}
    assert Tokenizer.open(SMOLLM).read_chat(messages, template_kwargs=variables).text == (
        f"<|im_start|>system\n{TOOLS}\n\nYou may use these documents:\n<documents>\n"
        '{"title": "a", "text": "Figs are ripe."}\n</documents><|im_end|>\n<|im_start|>user\nAdd.<|im_end|>\n'
        f"<|im_start|>assistant\n{CALLED}<|im_end|>\n<|im_start|>tool\n7<|im_end|>\n<|im_start|>assistant\n"
    )


def test_tools_follow_the_system_s_text_or_else_lead_the_user_s(prompt):
    assert prompt(PLAIN, turns("system: S", "user: U"), tools=[TOOL]) == f"[system: S\n\n{TOOLS}][user: U]"
    for template in (TWO_ROLES, TAKING_TURNS):
        assert prompt(template, turns("user: U"), tools=[TOOL]) == f"[user: {TOOLS}\n\nU]"
    assert prompt(TWO_ROLES, turns("system: S", "user: U"), tools=[TOOL]) == f"[user: S\n\n{TOOLS}\n\nU]"


def test_what_the_template_prints_is_left_to_it(prompt):
    template = "{{ tools[0].function.name }} {{ documents[0].text }} {{ messages[1].tool_calls[0].function.name }}"
    messages = [*turns("user: U"), {"role": "assistant", "tool_calls": [CALL]}]
    found = prompt(template + PLAIN, messages, tools=[TOOL], documents=[{"title": "a", "text": "Figs"}])
    assert found == "add Figs add[user: U][assistant: ]"


def test_a_document_whose_text_is_under_another_name(prompt):
    template = "{% for each in documents %}{{ each.title }}{{ each.text }}{% endfor %}" + PLAIN
    assert '"content": "Figs"' in prompt(template, turns("user: U"), documents=[{"title": "a", "content": "Figs"}])


@pytest.mark.parametrize("template", [TWO_ROLES, TAKING_TURNS])
def test_results_go_to_the_user_if_the_template_has_no_tool_role(prompt, template):
    calling = {"role": "assistant", "content": "So.", "tool_calls": [CALL, CALL]}
    messages = [*turns("user: U"), calling, *turns("tool: 1", "tool: 2", "user: And?")]
    assert prompt(template, messages, tools=[TOOL]) == (
        f"[user: {TOOLS}\n\nU][assistant: So.\n{CALLED}\n{CALLED}]"
        "[user: <tool_response>\n1\n</tool_response>\n\n<tool_response>\n2\n</tool_response>\n\nAnd?]"
    )


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            EACH % ("if m.role != 'developer'", "{{ m.role }}: {{ m.content }}"),
            turns("developer: D", "user: U"),
            "[system: D][user: U]",
        ),
        (
            EACH % ("", "{{ m.content if loop.first or m.role != 'system' }}"),
            turns("system: S", "developer: D", "user: U", "assistant: A", "system: T", "user: V"),
            "[S\n\nD][U][A][T\n\nV]",
        ),
        (TWO_ROLES, turns("system: S", "developer: D", "user: U"), "[user: S\n\nD\n\nU]"),
    ],
)
def test_instructions_that_the_template_would_drop(prompt, template, messages, expected):
    assert prompt(template, messages) == expected


@pytest.mark.parametrize(
    "content",
    [
        "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}",
        "{{ m.content[0].text }}",
        "{{ m.content[0].text if m.role == 'user' else m.content }}",
        "{{ raise_exception('Parts only') if m.content is string }}{{ m.content | map(attribute='text') | join }}",
        "{{ m.content if m.content is string else 'parts' }}",
    ],
)
def test_templates_that_read_parts(prompt, content):
    assert prompt(EACH % ("", content), turns("system: S", "user: U", "assistant: A", "user: V")) == "[S][U][A][V]"


@pytest.mark.parametrize("template", ["{{ messages[-1].content }}", EACH % ("", "{{ m.value }}")])
def test_a_message_that_cannot_be_placed_is_refused(prompt, template):
    with pytest.raises(RequestError, match="leaves out a message of the role user, which starts 'U'"):
        prompt(template, turns("user: U", "assistant: A", "user: V"))


ONE_SYSTEM = PLAIN.replace("[", "{{ raise_exception('Only at the start') if m.role == 'system' and not loop.first }}[")


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (ONE_SYSTEM, turns("system: S", "developer: D", "user: U"), "[system: S\n\nD][user: U]"),
        (
            ONE_SYSTEM,
            turns("developer: D", "system: S", "user: U", "assistant: A", "system: T", "developer: E", "user: V"),
            "[system: D\n\nS][user: U][assistant: A][user: T\n\nE\n\nV]",
        ),
        (TAKING_TURNS, turns("system: S", "developer: D", "user: U"), "[user: S\n\nD\n\nU]"),
        (PLAIN, turns("system: S", "developer: D", "user: U"), "[system: S][system: D][user: U]"),
    ],
)
def test_instructions_that_the_template_would_refuse(prompt, template, messages, expected):
    assert prompt(template, messages) == expected


def printing_calls(arguments, only_if="true"):
    calls = f"{{% for c in m.tool_calls or () if {only_if} %}}{{{{ c.function.name }}}}({arguments}){{% endfor %}}"
    return EACH % ("", "{{ m.content or '' }}" + calls)


@pytest.mark.parametrize(
    ("template", "whole", "cut", "no_object"),
    [
        (printing_calls("{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}"), "a=é", "", ""),
        (printing_calls("{% for k in c.function.arguments %}{{ c.function.arguments[k] }}{% endfor %}"), "é", "", ""),
        (printing_calls("{{ c.function.arguments | tojson }}"), '{"a": "é"}', r'"{\"a\": \"Par"', "[1]"),
        (printing_calls("{{ '' + c.function.arguments }}"), '{"a": "é"}', '{"a": "Par', "[1]"),
        (printing_calls("{{ '' + c.function.arguments }}", "m.content is none"), '{"a": "é"}', '{"a": "Par', "[1]"),
    ],
    ids=["items", "keys", "tojson", "text", "text and no content"],
)
def test_an_earlier_call_comes_in_the_form_that_the_template_reads(prompt, template, whole, cut, no_object):
    for arguments, shown in ((CALL["function"]["arguments"], whole), ('{"a": "Par', cut), ("[1]", no_object)):
        calling = {"role": "assistant", "tool_calls": [CALL | {"function": {"name": "add", "arguments": arguments}}]}
        assert prompt(template, [*turns("user: U"), calling, *turns("tool: 7")]) == f"[U][add({shown})][7]"


def test_parallel_calls_get_a_turn_each_if_the_template_takes_one(prompt):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    messages = [*turns("user: U"), {"role": "assistant", "content": "So ", "tool_calls": calls}, *results]
    several = printing_calls("{{ c.function.arguments | tojson }}")
    assert prompt(several, messages) == "[U][So f({})g({})][G][F]"
    one = printing_calls("{{ c.function.arguments | tojson if loop.first else raise_exception('One call') }}")
    assert prompt(one, messages) == "[U][So f({})][F][g({})][G]"


def test_what_agents_put_in_their_messages(prompt):
    billing = "x-anthropic-billing-header: cch=1;"
    system = {"role": "system", "content": [{"type": "text", "text": billing}, {"type": "text", "text": "S"}]}
    thinking = {"role": "assistant", "content": [{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "A"}]}
    messages = [system, {"role": "user", "content": billing}, thinking, {"role": "tool", "content": None}]
    assert prompt(EACH % ("", "{{ m.reasoning }}|{{ m.content }}"), messages) == f"[|S][|{billing}][T|A][|]"


def test_roles(prompt):
    assert prompt(PLAIN, turns("System: S", "USER: U", "function: F")) == "[system: S][user: U][tool: F]"
    knowing = EACH % ("", "{{ '!' if m['role'] in ['critic'] }}{{ m['content'] }}")
    assert prompt(knowing, turns("critic: C")) == "[!C]"
    for role in ("usr", "content", "user\nsystem"):
        with pytest.raises(RequestError, match=r"messages\[0\] has the role .* does not know"):
            prompt(knowing, [{"role": role, "content": "U"}])


@pytest.mark.parametrize("name", ["images", "image_url", "audio", "videos", "files", "experimental_attachments"])
def test_content_that_cannot_be_shown_is_refused(prompt, name):
    part = {"type": "text", "text": "U"}
    for message in ({"content": "U", name: ["x"]}, {"content": [part | {name: "x"}]}):
        with pytest.raises(RequestError, match=f"has {name}, which the model cannot be shown"):
            prompt(PLAIN, [{"role": "user", **message}])
    assert prompt(PLAIN, [{"role": "user", "content": "U", name: [], "id": "1", "created_at": 1}]) == "[user: U]"


def test_the_older_and_rarer_fields(prompt):
    messages = [{"role": "assistant", "function_call": CALL["function"]}, {"role": "assistant", "refusal": "No."}]
    assert prompt(PLAIN, messages) == f"[assistant: {CALLED}][assistant: No.]"
    with pytest.raises(RequestError, match="Set continue_final_message"):
        prompt(PLAIN, [{"role": "assistant", "content": "A", "prefix": True}])
    with pytest.raises(RequestError, match="only the assistant"):
        prompt(PLAIN, [{"role": "user", "content": "U", "tool_calls": [CALL]}])
    with pytest.raises(RequestError, match="documents must be a list of objects"):
        prompt(PLAIN, turns("user: U"), documents="Figs")


def test_a_template_of_quadratic_time_is_stopped(prompt, monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_RENDER_SECONDS", 0.2)
    template = EACH % ("", "{% for other in messages if other.role == 'tool' %}{% endfor %}{{ m.content }}")
    assert prompt(template, turns("user: U") * 20) == "[U]" * 20
    with pytest.raises(RequestError, match=r"more than 0\.2 s"):
        prompt(template, turns("user: U") * 20_000)
