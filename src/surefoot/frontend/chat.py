"""A chat as every API and command states it, the grammar that holds its replies, and how they are parsed."""

import json
import logging
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from surefoot.errors import EngineError, RequestError, warn_once
from surefoot.frontend.parsers import choose_parsers, harmony
from surefoot.frontend.parsers.base import Function, ToolParser
from surefoot.frontend.parsers.formats import HERMES
from surefoot.frontend.parsers.grammar import Beside, Grammar, special_tokens
from surefoot.frontend.parsers.history import calls_of, with_fitted_ids
from surefoot.frontend.parsers.message import Layout
from surefoot.frontend.parsers.reasoning import ReasoningParser, Start
from surefoot.frontend.parsers.values import Inexpressible
from surefoot.sampling_params import PARAM, StructuredOutputsParams, grammar_source
from surefoot.tokenizer.chat import Chat
from surefoot.tokenizer.messages import normalize_messages

if TYPE_CHECKING:
    from surefoot.tokenizer.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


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
    mm_processor_kwargs: object = None
    tool_parser: ToolParser | None = None  # If None, that of the chat template.
    reasoning_parser: ReasoningParser | None = None

    def with_parsers(
        self, tokenizer: "Tokenizer", tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> "ChatRequest":
        """The names are those of the flags."""
        tools, reasoning = choose_parsers(tokenizer, tool_call_parser, reasoning_parser)
        return replace(self, tool_parser=tools, reasoning_parser=reasoning)

    def variables(self, tokenizer: "Tokenizer") -> Mapping[str, Any]:
        """The template's: its own over the engine's defaults."""
        own = {} if self.template_kwargs is None else self.template_kwargs
        if not isinstance(own, Mapping):
            raise RequestError("chat_template_kwargs must be an object.", "chat_template_kwargs")
        return {**tokenizer.template_defaults, **own, **({"tools": self.tools} if self.tools else {})}

    def render(self, tokenizer: "Tokenizer") -> Chat:
        variables = self.variables(tokenizer)
        own = partial(choose_parsers, tokenizer)  # The template's, whichever parsers read the reply.
        if isinstance(effort := variables.get("reasoning_effort"), str) and (reasoning := own().reasoning):
            variables = {**variables, "reasoning_effort": reasoning.efforts.get(effort, effort)}
        messages = with_fitted_ids(self.messages, own().tools.ids) if self.earlier_calls else self.messages
        example = own().tools.example_call if variables.get("tools") else None
        chat = tokenizer.read_chat(
            messages, self.add_generation_prompt, self.continue_final_message, variables, example
        )
        return replace(chat, processor_kwargs=self.mm_processor_kwargs) if self.mm_processor_kwargs else chat

    @cached_property
    def earlier_calls(self) -> int:
        return sum(len(calls_of(each)) for each in self.messages) if isinstance(self.messages, list | tuple) else 0


class ToolUse(NamedTuple):
    mode: Literal["none", "auto", "required", "named"]
    functions: Sequence[Function] = ()  # Those that may be called.
    is_narrowed: bool = False  # The model is shown others too.

    @classmethod
    def of(cls, chat: ChatRequest) -> "ToolUse":
        given = [tool["function"] for tool in chat.tools]
        functions = [Function(each["name"], each.get("parameters") or {}, bool(each.get("strict"))) for each in given]
        by_name = {function.name: function for function in functions}
        if len(by_name) < len(functions):
            raise RequestError("Two tools have the same name. Give each its own.", "tools")

        def named(tool: object) -> str:
            match tool:
                case {"function": {"name": str(name)}} if name in by_name:
                    return name
                case {"function": {"name": str(name)}}:
                    raise RequestError(f"tool_choice names {reprlib.repr(name)}, which is not in tools.", "tool_choice")
            raise RequestError(
                'tool_choice must be "none", "auto", "required", {"type": "function", "function": {"name": ...}} or '
                '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [functions]}}, '
                f"not {reprlib.repr(chat.tool_choice)}.",
                "tool_choice",
            )

        match chat.tool_choice:
            case "none":
                return cls("none")
            case "auto" | "required" as mode:
                allowed = functions
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
                allowed = [by_name[name] for name in dict.fromkeys(map(named, tools))]
            case tool:
                return cls("named", [by_name[named(tool)]])
        if mode == "auto":
            return cls("auto" if allowed else "none", allowed, len(allowed) < len(functions))
        if not allowed:
            raise RequestError('tool_choice is "required", but there are no tools. Give some.', "tool_choice")
        return cls("required", allowed)


class Plan(NamedTuple):
    layout: Layout
    constraint: Constraint | None
    marker_ids: tuple[int, ...]  # Special tokens that the parsers must see.


def plan_replies(chat: ChatRequest, use: ToolUse, prompt: str, tokenizer: "Tokenizer", skips_special: bool) -> Plan:
    beside = _beside_calls(chat, use)
    tools = None if use.mode == "none" else chat.tool_parser or choose_parsers(tokenizer).tools
    try:
        if chat.reasoning_parser is harmony.ANALYSIS:
            return _plan_harmony(chat, use, tools, beside, prompt, tokenizer)
        return _plan(chat, use, tools, beside, prompt, tokenizer, skips_special)
    except Inexpressible as error:
        if beside == "text":
            raise RequestError(
                f"A strict tool cannot be enforced, as {error}. Simplify it, or remove strict.", "tools"
            ) from None
        warn_once(
            _log,
            "A forced call has parameters that the model's own format cannot be held to, such as a oneOf at their top. "
            "Such calls are written in the hermes format.",
        )
        return _plan(chat, use, HERMES, beside, prompt, tokenizer, skips_special)
    except RecursionError:
        raise RequestError("A tool's parameters are nested too deeply. Flatten them.", "tools") from None


def _beside_calls(chat: ChatRequest, use: ToolUse) -> Beside | None:
    """None if no grammar holds the calls."""
    asked = chat.constraint
    if use.mode in ("required", "named"):
        if asked and asked.field != "response_format":  # Which is for the answer that follows the tool's result.
            raise RequestError(f"{asked.field} cannot be combined with a forced tool call. Remove one.", asked.field)
        return "nothing"
    if use.mode == "none":
        return None
    if asked:
        return "json" if grammar_source(asked.params).kind == "json" else None
    return "text" if use.is_narrowed or any(function.strict for function in use.functions) else None


def _plan(
    chat: ChatRequest,
    use: ToolUse,
    tools: ToolParser | None,
    beside: Beside | None,
    prompt: str,
    tokenizer: "Tokenizer",
    skips_special: bool,
) -> Plan:
    reasoning, constraint = chat.reasoning_parser, chat.constraint
    start = _start_of_reasoning(chat, prompt, tokenizer)
    markup = reasoning.content_markup if reasoning else ()
    markers = (*reasoning.openers, *reasoning.closers, *markup) if reasoning and start else markup
    special = special_tokens((*markers, *(tools.markup if tools else ())), tokenizer)
    # The grammar begins after the closer if that is one token which must come. Otherwise it has the reasoning in it.
    # One that allows text around its calls takes the reasoning for text.
    is_ahead = (constraint or beside) and not (beside == "text" and tools and tools.opener)
    after_token = None
    if reasoning and is_ahead and start == "certain" and not reasoning.bridge:
        after_token = tokenizer.token_id(reasoning.closer)
    inner_start = start if is_ahead and after_token is None else None
    frame = None if chat.continue_final_message else reasoning
    grammar, body = Grammar(special), None
    if tools and beside:
        several = chat.parallel_tool_calls and use.mode != "named" and not tools.one_call_a_turn
        field = f"{constraint.field} or tools" if constraint and beside == "json" else "tools"
        if beside == "text":
            body = grammar.calls_within_text(tools, use.functions, several, markers)
        else:
            body = grammar.calls(tools, use.functions, several)
        if constraint and beside == "json":
            answer = grammar.json(json.loads(grammar_source(constraint.params).text))
            body = f"{body} | {grammar.content(frame, answer)}"
    elif constraint and (inner_start or (frame and frame.content_closer)):
        field = constraint.field
        if (source := grammar_source(constraint.params)).kind != "structural_tag":  # Which leaves all text free.
            body = grammar.content(frame, grammar.constraint(source, field))
    if body:
        before = grammar.reasoning(reasoning, inner_start) if reasoning and inner_start else ""
        with blaming(field):
            constraint = Constraint(field, StructuredOutputsParams(grammar=grammar.written(f"{before} ({body})")))
    layout = Layout(
        reasoning=reasoning if start else None,
        reasoning_start=start or "certain",
        calls_in_reasoning=not is_ahead,
        tools=tools,
        schemas={function.name: function.parameters for function in use.functions},
        beside_calls=beside,
        parallel_calls=chat.parallel_tool_calls,
        earlier_calls=chat.earlier_calls,
        # What a grammar allows as text is no special token, even if it spells the name of one.
        markup=(*markup, *special) if skips_special and not constraint else markup,
    )
    return Plan(layout, constraint and replace(constraint, after_token=after_token), tuple(special.values()))


def _plan_harmony(
    chat: ChatRequest,
    use: ToolUse,
    tools: ToolParser | None,
    beside: Beside | None,
    prompt: str,
    tokenizer: "Tokenizer",
) -> Plan:
    special, header = special_tokens(harmony.MARKERS, tokenizer), harmony.open_header(prompt)
    asked, constraint = None if beside == "nothing" else chat.constraint, None
    # A call would end the turn and leave no content, so tools that are only shown need a grammar too.
    if asked or beside or (chat.tools and not tools):
        grammar = Grammar(special)
        field = f"{asked.field}{' or tools' * bool(beside)}" if asked else "tools"
        with blaming(field):
            answer = grammar.constraint(grammar_source(asked.params), asked.field) if asked else None
            rule = harmony.reply_rule(grammar, header, use.functions, beside, answer)
            constraint = Constraint(field, StructuredOutputsParams(grammar=grammar.written(rule)))
    layout = harmony.HarmonyLayout(
        reasoning=harmony.ANALYSIS,
        tools=tools,
        schemas={function.name: function.parameters for function in use.functions},
        beside_calls=beside,
        parallel_calls=chat.parallel_tool_calls,
        header=header or "",
        final_is_last=constraint is not None and beside != "nothing",
    )
    return Plan(layout, constraint, tuple(special.values()))


def _start_of_reasoning(chat: ChatRequest, prompt: str, tokenizer: "Tokenizer") -> Start | None:
    if (parser := chat.reasoning_parser) is None:
        return None
    if chat.continue_final_message:
        return parser.start_within(normalize_messages(chat.messages[-1:])[0]["content"])
    switches = chat.variables(tokenizer)
    # Only some templates know `thinking`, so a model may reason in spite of it.
    parser = replace(parser, is_expected=False) if switches.get("thinking") is False else parser
    return parser.start_after(prompt, thinking=switches.get("enable_thinking") is not False)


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
