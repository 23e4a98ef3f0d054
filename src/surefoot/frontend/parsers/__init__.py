"""The parsers of reasoning and tool calls by their names in vLLM, and which of them a chat template calls for."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from surefoot.errors import ConfigError, RequestError
from surefoot.frontend.parsers import formats, harmony
from surefoot.frontend.parsers.base import ToolParser
from surefoot.frontend.parsers.reasoning import ReasoningParser

if TYPE_CHECKING:
    from surefoot.tokenizer.tokenizer import Tokenizer

AUTO = "auto"

_log = logging.getLogger(__name__)
_Parser = TypeVar("_Parser", ToolParser, ReasoningParser)

TOOL_PARSERS: dict[str, ToolParser] = {
    "deepseek_v3": formats.DEEPSEEK_V3,
    "deepseek_v31": formats.DEEPSEEK_V31,
    "deepseek_v32": formats.DEEPSEEK_V32,
    "deepseek_v4": formats.DEEPSEEK_V4,
    "deepseek_v41": formats.DEEPSEEK_V41,
    "functiongemma": formats.FUNCTION_GEMMA,
    "gemma4": formats.GEMMA4,
    "glm45": formats.GLM_45,
    "glm47": formats.GLM_47,
    "granite": formats.GRANITE,
    "granite-20b-fc": formats.GRANITE_20B,
    "granite4": formats.HERMES,
    "hermes": formats.HERMES,
    "inkling": formats.INKLING,
    "kimi_k2": formats.KIMI_K2,
    "kimi_k3": formats.KIMI_K3,
    "llama3_json": formats.LLAMA,
    "llama4_json": formats.LLAMA,
    "llama4_pythonic": formats.PYTHONIC,
    "mistral": formats.MISTRAL_LIST,
    "openai": harmony.CALLS,
    "phi4_mini_json": formats.PHI4_FUNCTOOLS,
    "pythonic": formats.PYTHONIC,
    "qwen3_coder": formats.QWEN3_CODER,
    "qwen3_json": formats.HERMES,
    "qwen3_xml": formats.QWEN3_CODER,
}
_EXPECTING = (
    "deepseek_r1",
    "deepseek_v4",
    "deepseek_v41",
    "glm45",
    "glm47",
    "granite_thinking_parser",
    "kimi_k2",
    "qwen3",
)
REASONING_PARSERS: dict[str, ReasoningParser] = {
    **{name: replace(formats.THINK, name=name, is_expected=True) for name in _EXPECTING},
    "deepseek_v3": formats.THINK,
    "gemma4": formats.GEMMA4_THINK,
    "granite": formats.GRANITE_THOUGHTS,
    "inkling": formats.INKLING_THINK,
    "kimi_k3": formats.KIMI_K3_THINK,
    "mistral": formats.MISTRAL_THINK,
    "openai_gptoss": harmony.ANALYSIS,
}
# These names also stand for another generation of their format, if that is the one which the template writes.
_OTHER_CALLS = {
    "glm45": formats.GLM_47,
    "glm47": formats.GLM_45,
    "mistral": formats.MISTRAL,
    "phi4_mini_json": formats.PHI4_MINI,
}
_OTHER_REASONING = {"granite": formats.GRANITE_THINK, "mistral": replace(formats.THINK, name="mistral")}
# Any template fits Hermes's signature: a model whose template has no calls is told to write them so.
DETECTED_CALLS = (
    formats.PHI4_MINI,  # Ahead of Granite, whose opener it has.
    *(each for each in (*TOOL_PARSERS.values(), formats.MISTRAL) if each is not formats.HERMES),
    formats.HERMES,
)
# None of them expects reasoning, as a template may know `<think>` though its model never writes it.
_DETECTED_REASONING = (
    harmony.ANALYSIS,
    formats.GEMMA4_THINK,
    formats.KIMI_K3_THINK,
    formats.INKLING_THINK,
    formats.MISTRAL_THINK,
    formats.GRANITE_THOUGHTS,
    formats.GRANITE_THINK,
    formats.THINK,
)

_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}
_PROBE_CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
_PROBE = [
    {"role": "user", "content": "Question"},
    {"role": "assistant", "content": "", "reasoning": "Thought", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "tool_call_id": _PROBE_CALL["id"], "name": "probe", "content": "Result"},
]


class Parsers(NamedTuple):
    tools: ToolParser
    reasoning: ReasoningParser | None


_chosen: WeakKeyDictionary["Tokenizer", dict[tuple[str, str | None], Parsers]] = WeakKeyDictionary()


def choose_parsers(tokenizer: "Tokenizer", tools: str | None = None, reasoning: str | None = None) -> Parsers:
    """By the names of the flags. Without one, calls are read as `auto` says, and reasoning stays in the content."""
    known, names = _chosen.setdefault(tokenizer, {}), (tools or AUTO, reasoning)
    if names not in known:
        tool_parser = _tool_parser(tokenizer, tools or AUTO)
        reasoning_parser = _reasoning_parser(tokenizer, reasoning) if reasoning else None
        if reasoning_parser is harmony.ANALYSIS and names[0] == AUTO:
            tool_parser = harmony.CALLS
        known[names] = Parsers(tool_parser, reasoning_parser or tool_parser.reasoning)
    return known[names]


def announce_parsers(tokenizer: "Tokenizer", tools: str | None, reasoning: str | None) -> None:
    """Logs what the flags come to for this model, or refuses them."""
    chosen = choose_parsers(tokenizer, tools, reasoning)
    if (chosen.tools is harmony.CALLS) != (chosen.reasoning is harmony.ANALYSIS):
        raise ConfigError(
            f"Harmony is one format of calls and reasoning, so --tool-call-parser {harmony.CALLS.name} and "
            f"--reasoning-parser {harmony.ANALYSIS.name} go only with each other. Leave both flags out."
        )
    if chosen.reasoning and chosen.reasoning.is_expected and tokenizer.token_id(chosen.reasoning.closer) is None:
        raise ConfigError(  # Every reply would be nothing but reasoning.
            f"--reasoning-parser {reasoning} needs the token {chosen.reasoning.closer}, which this model lacks. "
            "Leave the flag out."
        )
    if not tokenizer.has_chat_template:
        return
    own = choose_parsers(tokenizer, AUTO, AUTO)
    source = ", from the chat template" if tools in (None, AUTO) else ""
    if chosen.reasoning:
        split = f"{chosen.reasoning.name} ({chosen.reasoning.opener.strip()} to {chosen.reasoning.closer})"
    elif own.reasoning:
        split = f"none, so reasoning stays in the content (--reasoning-parser {AUTO} splits it off)"
    else:
        split = "none, as the chat template has no reasoning"
    _log.info("Tool call parser: %s%s. Reasoning parser: %s.", chosen.tools.name, source, split)
    if own.tools is not chosen.tools:
        _log.warning(
            "The model is shown calls in the %s format, which --tool-call-parser %s may not read. Leave the flag out.",
            own.tools.name,
            tools,
        )


def _sample(tokenizer: "Tokenizer", **variables: object) -> str:
    """Templates build their markup from pieces, so it is sought in what they write."""
    text = ""
    for messages in (_PROBE, _PROBE[:1]):
        with suppress(RequestError):
            text += tokenizer.read_chat(messages, template_kwargs=variables).text
    return text


def _tool_parser(tokenizer: "Tokenizer", name: str) -> ToolParser:
    parsers = DETECTED_CALLS if name == AUTO else (TOOL_PARSERS[name], _OTHER_CALLS.get(name))
    return _first_written(parsers, _sample(tokenizer, tools=[_PROBE_TOOL])) or TOOL_PARSERS[name]


def _reasoning_parser(tokenizer: "Tokenizer", name: str) -> ReasoningParser | None:
    text = "".join(_sample(tokenizer, thinking=each, enable_thinking=each) for each in (True, False))
    parsers = _DETECTED_REASONING if name == AUTO else (REASONING_PARSERS[name], _OTHER_REASONING.get(name))
    return _first_written(parsers, text) or REASONING_PARSERS.get(name)


def _first_written(parsers: Iterable[_Parser | None], text: str) -> _Parser | None:
    return next((parser for parser in parsers if parser and re.search(parser.signature, text)), None)
