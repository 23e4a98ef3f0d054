"""A chat as every API and command states it, the grammar that holds its replies, and how they are parsed."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from surefoot.errors import EngineError, RequestError
from surefoot.frontend.parsers import REASONING_PARSERS, TOOL_PARSERS
from surefoot.frontend.parsers.base import Function, ToolParser
from surefoot.frontend.parsers.hermes import HERMES
from surefoot.frontend.parsers.reasoning import ReasoningParser
from surefoot.sampling_params import PARAM, StructuredOutputsParams, grammar_source
from surefoot.tokenizer.chat import Chat
from surefoot.tokenizer.messages import normalize_messages

if TYPE_CHECKING:
    from surefoot.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Constraint:
    field: str  # The one that asked for it, or "this or that".
    params: StructuredOutputsParams
    after_token: int | None = None  # The reply is free up to this token.


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """Messages, tools and `tool_choice` have the forms of OpenAI's chat completions, which chat templates expect."""

    messages: Any  # The tokenizer checks them.
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: object = "none"
    parallel_tool_calls: bool = True
    constraint: Constraint | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # The template writes them.
    template_kwargs: Mapping[str, Any] | None = None
    tool_parser: ToolParser | None = None  # The model's own form of a call. "auto" needs it.
    reasoning_parser: ReasoningParser | None = None

    def with_parsers(
        self, tokenizer: "Tokenizer", tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> "ChatRequest":
        """The names are those of the flags."""
        tools, reasoning = TOOL_PARSERS[tool_call_parser or "hermes"], REASONING_PARSERS.get(reasoning_parser or "")
        return replace(self, tool_parser=tools, reasoning_parser=reasoning)

    def render(self, tokenizer: "Tokenizer") -> Chat:
        variables = {**(self.template_kwargs or {}), "tools": self.tools} if self.tools else self.template_kwargs
        return tokenizer.read_chat(self.messages, self.add_generation_prompt, self.continue_final_message, variables)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the replies to one request may hold beside content."""

    reasoning: ReasoningParser | None = None
    reasoning_end_ids: frozenset[int | None] = frozenset()  # Of `reasoning_ends`. None for one that is no token.
    tools: ToolParser | None = None
    schemas: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # What a grammar allows beside whole calls, if one holds them: text around them, JSON in their place, or nothing.
    beside_calls: Literal["text", "json", "nothing"] | None = None
    parallel_calls: bool = True  # If not, those after the first are dropped.

    @property
    def markers(self) -> list[str]:
        reasoning = [self.reasoning.opener, self.reasoning.closer] if self.reasoning else []
        return [*reasoning, *(self.tools.openers if self.tools else ())]

    @property
    def reasoning_ends(self) -> tuple[str, ...]:
        if self.reasoning is None:
            return ()
        return (self.reasoning.closer, *(self.tools.openers if self.tools and self.reasoning.ends_at_a_call else ()))


class ToolUse(NamedTuple):
    mode: Literal["none", "auto", "required", "named"]
    functions: Sequence[Function] = ()  # Those that may be called.

    @classmethod
    def of(cls, chat: ChatRequest) -> "ToolUse":
        given = [tool["function"] for tool in chat.tools]
        functions = [Function(each["name"], each.get("parameters", {}), each.get("strict", False)) for each in given]
        by_name = {function.name: function for function in functions}
        if len(by_name) < len(functions):
            raise RequestError("Two tools have the same name. Give each its own.", "tools")
        match chat.tool_choice:
            case "none":
                return cls("none")
            case "auto":
                return cls("auto" if functions else "none", functions)
            case "required" if functions:
                return cls("required", functions)
            case "required":
                raise RequestError('tool_choice is "required", but there are no tools. Give some.', "tool_choice")
            case {"function": {"name": str(name)}} if name in by_name:
                return cls("named", [by_name[name]])
            case {"function": {"name": str(name)}}:
                raise RequestError(f"tool_choice names {reprlib.repr(name)}, which is not in tools.", "tool_choice")
        raise RequestError(
            'tool_choice must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}, '
            f"not {reprlib.repr(chat.tool_choice)}.",
            "tool_choice",
        )


def plan_replies(
    chat: ChatRequest, use: ToolUse, prompt: str, tokenizer: "Tokenizer"
) -> tuple[Layout, Constraint | None]:
    layout, constraint = _plan_tools(chat, use, tokenizer)
    if reasoning := _reasoning_ahead(chat, prompt):
        if constraint:  # The grammar begins after the closer, so nothing else may end the reasoning.
            reasoning = replace(reasoning, ends_at_a_call=False)
            constraint = replace(constraint, after_token=tokenizer.token_id(reasoning.closer))
        layout = replace(layout, reasoning=reasoning)
    end_ids = frozenset(map(tokenizer.token_id, layout.reasoning_ends))
    return replace(layout, reasoning_end_ids=end_ids, parallel_calls=chat.parallel_tool_calls), constraint


def _plan_tools(chat: ChatRequest, use: ToolUse, tokenizer: "Tokenizer") -> tuple[Layout, Constraint | None]:
    asked, own = chat.constraint, chat.tool_parser
    if use.mode == "none":
        return Layout(), asked
    forced = own if own and own.grammars else HERMES
    assert forced.grammars is not None
    grammars = forced.grammars(tokenizer, use.functions, chat.parallel_tool_calls and use.mode != "named")
    if use.mode != "auto":
        if asked and asked.field != "response_format":  # Which is for the answer that follows the tool's result.
            raise RequestError(f"{asked.field} cannot be combined with a forced tool call. Remove one.", asked.field)
        return Layout(tools=forced, beside_calls="nothing"), _constraint("tools", grammars.calls_only())
    if own is None:
        raise RequestError(
            'tool_choice "auto", the default with tools, needs a server that was started with '
            '--enable-auto-tool-choice and --tool-call-parser. Start it so, or send "required" or a tool\'s name.',
            "tool_choice",
        )
    if asked and (source := grammar_source(asked.params)).kind == "json":
        either = _constraint(f"{asked.field} or tools", grammars.calls_or_json(json.loads(source.text)))
        return Layout(tools=forced, beside_calls="json"), either
    if not asked and any(function.strict for function in use.functions):
        return Layout(tools=forced, beside_calls="text"), _constraint("tools", grammars.calls_within_text())
    return Layout(tools=own, schemas={function.name: function.parameters for function in use.functions}), asked


def _constraint(field: str, grammar: str) -> Constraint:
    with blaming(field):
        return Constraint(field, StructuredOutputsParams(grammar=grammar))


def _reasoning_ahead(chat: ChatRequest, prompt: str) -> ReasoningParser | None:
    """The parser of the reasoning that the reply starts with, if it starts with any."""
    if (parser := chat.reasoning_parser) is None:
        return None
    if chat.continue_final_message:
        ahead = parser.is_left_open_by(normalize_messages(chat.messages[-1:])[0]["content"])
    else:
        ahead = parser.follows(prompt, thinking=(chat.template_kwargs or {}).get("enable_thinking") is not False)
    return parser if ahead else None


def blamed(error: EngineError | RequestError, field: str) -> EngineError | RequestError:
    """The core knows every grammar as `structured_outputs`. Its refusals should name the field that was sent."""
    if field == PARAM or not isinstance(error, RequestError) or error.param not in (PARAM, "ignore_eos"):
        return error
    message = re.sub(rf"{PARAM}(\.\w+)?", field, str(error), count=1)
    return RequestError(message, field.split()[0] if error.param == PARAM else error.param)


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise blamed(error, field) from None
