"""Each family's markup for reasoning and for tool calls."""

import re
from dataclasses import replace

from surefoot.frontend.parsers.base import ANY_NAME, NAME, NUMBER
from surefoot.frontend.parsers.gemma_calls import GemmaCalls
from surefoot.frontend.parsers.history import CallIds
from surefoot.frontend.parsers.json_calls import NamedCalls, ObjectCalls
from surefoot.frontend.parsers.pythonic import PythonicCalls
from surefoot.frontend.parsers.reasoning import ReasoningParser
from surefoot.frontend.parsers.tagged_calls import TaggedCalls
from surefoot.frontend.parsers.values import ANY_KIND

THINK = ReasoningParser(name="deepseek_v3", signature="</?think>", opener="<think>", closer="</think>")
MISTRAL_THINK = ReasoningParser(name="mistral", signature=r"\[THINK\]", opener="[THINK]", closer="[/THINK]")
GRANITE_THOUGHTS = ReasoningParser(
    name="granite",
    signature="Here is my thought process",
    opener="Here is my thought process:",
    closer="Here is my response:",
    other_openers=("Here's my thought process:",),
    other_closers=("Here's my response:",),
)
GRANITE_THINK = replace(
    THINK, name="granite", signature="<response></response>", other_markup=("<response>", "</response>")
)
KIMI_K3_THINK = ReasoningParser(
    name="kimi_k3",
    signature=re.escape("<|open|>think<|sep|>"),
    opener="<|open|>think<|sep|>",
    closer="<|close|>think<|sep|>",
    bridge="<|open|>response<|sep|>",
    content_closer="<|close|>response<|sep|><|close|>message<|sep|>",
    other_markup=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
INKLING_THINK = ReasoningParser(
    name="inkling",
    signature=re.escape("<|content_thinking|>"),
    opener="<|content_thinking|>",
    closer="<|end_message|>",
    bridge="<|message_model|>",
    content_opener="<|content_text|>",
    content_closer="<|end_message|>",
    other_markup=("<|content_invoke_tool_json|>", "<|content_invoke_tool_text|>", "<|content_tool_error|>"),
    has_blocks=True,
)
GEMMA4_THINK = ReasoningParser(
    name="gemma4",
    signature=r"<\|channel>thought|<\|think\|>",
    opener="<|channel>thought\n",
    closer="<channel|>",
    ignores_switch=True,
    other_openers=("<|channel>thought", "<|channel>"),
)

_JSON_HEAD = f'{{"name": "{NAME}", "arguments": '

HERMES = ObjectCalls(
    name="hermes",
    signature="",
    opener="<tool_call>",
    head=f"\n{_JSON_HEAD}",
    tail="}",
    closer="\n</tool_call>",
    joiner="\n",
    line_opener="{",
)
LLAMA = ObjectCalls(
    name="llama3_json",
    signature=r'\{"name": "probe", "parameters": \{"key"',
    opener="",
    head=f'{{"name": "{NAME}", "parameters": ',
    tail="}",
    separator="; ",
    other_openers=("<|python_tag|>",),
    line_opener="{",
    one_call_a_turn=True,
)
GRANITE = ObjectCalls(
    name="granite",
    signature=re.escape("<|tool_call|>"),
    opener="<|tool_call|>",
    bracket="[",
    head=_JSON_HEAD,
    tail="}",
    separator=", ",
    closer="]",
    other_openers=("<tool_call>",),
    other_closer="</tool_call>",
)
GRANITE_20B = ObjectCalls(
    name="granite-20b-fc",
    signature="<function_call>",
    opener="<function_call>",
    head=f" {_JSON_HEAD}",
    tail="}",
    joiner="\n",
)
MISTRAL_LIST = replace(
    GRANITE,
    name="mistral",
    signature=r"\[TOOL_CALLS\]\s*\[",
    opener="[TOOL_CALLS]",
    other_openers=(),
    other_closer="",
    ids=CallIds.NINE_CHARACTERS,
)
# Phi-4-mini's own markup, and what vLLM's template for it asks for. Earlier calls are shown to it as Hermes's.
PHI4_MINI = replace(
    GRANITE,
    name="phi4_mini_json",
    signature=r"<\|/tool(_call)?\|>",
    closer="]<|/tool_call|>",
)
PHI4_FUNCTOOLS = replace(
    PHI4_MINI, signature=r"functools\[", opener="functools[", bracket="", closer="]", other_openers=(), other_closer=""
)
INKLING = ObjectCalls(
    name="inkling",
    signature=re.escape("<|content_invoke_tool_json|>"),
    opener="<|content_invoke_tool_json|>",
    head=f'{{"name":"{NAME}","args":',
    tail="}",
    closer="<|end_message|>",
    lead=ANY_NAME,
    joiner=f"<|message_model|>{ANY_NAME}",
    reasoning=INKLING_THINK,
)

MISTRAL = NamedCalls(
    name="mistral",
    signature=r"\[TOOL_CALLS\]probe",
    opener="[TOOL_CALLS]",
    head=f"{NAME}[ARGS]",
    id_marker="[CALL_ID]",
    ids=CallIds.NINE_CHARACTERS,
)
KIMI_K2 = NamedCalls(
    name="kimi_k2",
    signature=re.escape("<|tool_call_argument_begin|>"),
    opener="<|tool_calls_section_begin|>",
    head=f"<|tool_call_begin|>{NAME}<|tool_call_argument_begin|>",
    label=f"functions.{NAME}:{NUMBER}",
    name_in_label=re.compile(r"(?:functions\.)?(.+?)(?::\d+)?"),
    tail="<|tool_call_end|>",
    separator="",
    closer="<|tool_calls_section_end|>",
    bare_opener="<|tool_call_begin|>",
    ids=CallIds.NUMBERED,
)


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


DEEPSEEK_V31 = NamedCalls(
    name="deepseek_v31",
    signature=f"probe{_deepseek('tool sep')}",
    opener=_deepseek("tool calls begin"),
    head=_deepseek("tool call begin") + NAME + _deepseek("tool sep"),
    tail=_deepseek("tool call end"),
    separator="",
    closer=_deepseek("tool calls end"),
    bare_opener=_deepseek("tool call begin"),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek_v3",
    signature=f"{_deepseek('tool sep')}probe",
    head=f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}{NAME}\n```json\n",
    tail=f"\n```{_deepseek('tool call end')}",
    separator="\n",
)

QWEN3_CODER = TaggedCalls(
    name="qwen3_coder",
    signature="<function=probe>\\s*<parameter=",
    opener="<tool_call>",
    head=f"\n<function={NAME}>\n",
    tail="</function>",
    closer="\n</tool_call>",
    joiner="\n",
    bare_opener="<function=",
    key_opener="<parameter=",
    key_closer=">",
    value_opener="\n",
    value_closer="\n</parameter>",
    gap="\n",
    may_leave_open=True,
)
GLM_47 = TaggedCalls(
    name="glm47",
    signature="<tool_call>probe<arg_key>",
    opener="<tool_call>",
    head=NAME,
    closer="</tool_call>",
    key_opener="<arg_key>",
    key_closer="</arg_key>",
    value_opener="<arg_value>",
    value_closer="</arg_value>",
)
GLM_45 = replace(
    GLM_47,
    name="glm45",
    signature="<tool_call>probe\\s+<arg_key>",
    head=f"{NAME}\n",
    joiner="\n",
    attribute="\n",
    gap="\n",
)


def _dsml(name: str, block: str, space: str = "") -> TaggedCalls:
    tag = f"\uff5cDSML\uff5c{space}"
    return TaggedCalls(
        name=name,
        signature=f"<{tag}{block}>",
        opener=f"<{tag}{block}>",
        head=f'\n<{tag}invoke name="{NAME}">\n',
        tail=f"</{tag}invoke>",
        separator="",
        closer=f"\n</{tag}{block}>",
        lead="\n\n",
        bare_opener=f"<{tag}invoke",
        key_opener=f'<{tag}parameter name="',
        key_closer='"',
        attribute=' string="{}"',
        kind_names=dict.fromkeys(ANY_KIND, "false") | {"string": "true"},
        value_opener=">",
        value_closer=f"</{tag}parameter>",
        gap="\n",
    )


DEEPSEEK_V32 = _dsml("deepseek_v32", "function_calls")
DEEPSEEK_V4 = _dsml("deepseek_v4", "tool_calls")
DEEPSEEK_V41 = _dsml("deepseek_v41", "calls", space=" ")
KIMI_K3 = TaggedCalls(
    name="kimi_k3",
    signature=re.escape("<|open|>tools<|sep|>"),
    opener="<|open|>tools<|sep|>",
    head=f'<|open|>call tool="{NAME}" index="{NUMBER}"<|sep|>',
    tail="<|close|>call<|sep|>",
    separator="",
    closer="<|close|>tools<|sep|>",
    lead="<|close|>response<|sep|>",
    trail="<|close|>message<|sep|>",
    bare_opener="<|open|>call",
    key_opener='<|open|>argument key="',
    key_closer='"',
    attribute=' type="{}"',
    kind_names={kind: kind for kind in ANY_KIND} | {"integer": "number"},
    value_opener="<|sep|>",
    value_closer="<|close|>argument<|sep|>",
    escapes=True,
    reasoning=KIMI_K3_THINK,
)

GEMMA4 = GemmaCalls(
    name="gemma4",
    signature=re.escape("<|tool_call>call:probe"),
    opener="<|tool_call>",
    head=f"call:{NAME}{{",
    tail="}",
    closer="<tool_call|>",
    quote='<|"|>',
    reasoning=GEMMA4_THINK,
)
FUNCTION_GEMMA = replace(
    GEMMA4,
    name="functiongemma",
    signature="<start_function_call>call:probe",
    opener="<start_function_call>",
    closer="<end_function_call>",
    quote="<escape>",
    reasoning=None,
)

PYTHONIC = PythonicCalls(
    name="pythonic",
    signature=r"\[probe\(key=",
    opener="",
    bracket="[",
    head=f"{NAME}(",
    tail=")",
    separator=", ",
    closer="]",
    other_openers=("<|python_tag|>", "<|python_start|>"),
    line_opener="[",
)
