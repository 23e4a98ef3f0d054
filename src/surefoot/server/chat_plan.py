"""Decides, for one chat request, which grammar holds its replies and how they are parsed."""

import json
from dataclasses import dataclass, replace

from surefoot.errors import ConfigError, RequestError
from surefoot.frontend.parsers import REASONING_FORMATS, TOOL_FORMATS
from surefoot.frontend.parsers.calls import ToolFormat
from surefoot.frontend.parsers.hermes import HERMES
from surefoot.frontend.parsers.message import Layout
from surefoot.frontend.parsers.reasoning import ReasoningFormat
from surefoot.sampling_params import StructuredOutputsParams, grammar_source
from surefoot.server.call_grammar import CallGrammars
from surefoot.server.openai.requests import ChatFields, Constraint, ToolUse, blaming
from surefoot.server.options import ServerOptions
from surefoot.tokenizer.messages import normalize_messages
from surefoot.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatPlan:
    layout: Layout
    constraint: Constraint | None


def check_reasoning_parser(tokenizer: Tokenizer, options: ServerOptions) -> None:
    if (name := options.reasoning_parser) and tokenizer.token_id(closer := REASONING_FORMATS[name].closer) is None:
        raise ConfigError(
            f"--reasoning-parser {name} needs the token {closer}, which this model lacks. Leave the flag out."
        )


def plan_chat(tokenizer: Tokenizer, options: ServerOptions, fields: ChatFields, use: ToolUse, prompt: str) -> ChatPlan:
    plan = _plan_tools(tokenizer, options, fields, use)
    if (reasoning := _reasoning_ahead(options, fields, prompt)) is None:
        return plan
    if plan.constraint is None:
        return ChatPlan(replace(plan.layout, reasoning=reasoning), None)
    # The grammar begins after the closer, so nothing else may end the reasoning.
    return ChatPlan(
        replace(plan.layout, reasoning=replace(reasoning, ends_at_a_call=False)),
        replace(plan.constraint, after_token=tokenizer.token_id(reasoning.closer)),
    )


def _plan_tools(tokenizer: Tokenizer, options: ServerOptions, fields: ChatFields, use: ToolUse) -> ChatPlan:
    asked = fields.constraint()
    if use.mode == "none":
        return ChatPlan(Layout(), asked)
    grammars = CallGrammars(tokenizer, use, several=fields.parallel_tool_calls and use.mode != "named")
    if use.mode != "auto":
        if asked and asked.field != "response_format":  # Which is for the answer that follows the tool's result.
            raise RequestError(f"{asked.field} cannot be combined with a forced tool call. Remove one.", asked.field)
        return ChatPlan(Layout(tools=HERMES, beside_calls="nothing"), _constraint("tools", grammars.calls_only()))
    own_format = _own_format(options)
    if asked and (source := grammar_source(asked.params)).kind == "json":
        either = _constraint(f"{asked.field} or tools", grammars.calls_or_json(json.loads(source.text)))
        return ChatPlan(Layout(tools=HERMES, beside_calls="json"), either)
    if not asked and any(function.strict for function in use.functions):
        return ChatPlan(Layout(tools=HERMES, beside_calls="text"), _constraint("tools", grammars.calls_within_text()))
    schemas = {function.name: function.parameters or {} for function in use.functions}
    return ChatPlan(Layout(tools=own_format, schemas=schemas), asked)


def _constraint(field: str, grammar: str) -> Constraint:
    with blaming(field):
        return Constraint(field, StructuredOutputsParams(grammar=grammar))


def _own_format(options: ServerOptions) -> ToolFormat:
    if not options.enable_auto_tool_choice or options.tool_call_parser is None:
        raise RequestError(
            'tool_choice "auto", the default with tools, needs a server that was started with '
            '--enable-auto-tool-choice and --tool-call-parser. Start it so, or send "required" or a tool\'s name.',
            "tool_choice",
        )
    return TOOL_FORMATS[options.tool_call_parser]


def _reasoning_ahead(options: ServerOptions, fields: ChatFields, prompt: str) -> ReasoningFormat | None:
    """The format of the reasoning that the reply starts with, if it starts with any."""
    if options.reasoning_parser is None:
        return None
    reasoning = REASONING_FORMATS[options.reasoning_parser]
    if fields.continue_final_message:
        ahead = reasoning.is_left_open_by(normalize_messages(fields.messages[-1:])[0]["content"])
    else:
        ahead = reasoning.follows(prompt, thinking=fields.template_variables().get("enable_thinking") is not False)
    return reasoning if ahead else None
