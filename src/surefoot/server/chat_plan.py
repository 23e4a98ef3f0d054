"""Decides, for one chat request, how its replies are parsed."""

from surefoot.checkpoint.messages import normalize_messages
from surefoot.errors import RequestError
from surefoot.server.fields import ChatFields
from surefoot.server.options import ServerOptions
from surefoot.server.parsing import REASONING_FORMATS, TOOL_FORMATS
from surefoot.server.parsing.message import Layout
from surefoot.server.parsing.reasoning import ReasoningFormat
from surefoot.server.tools import ToolUse


def layout_of(options: ServerOptions, fields: ChatFields, use: ToolUse, prompt: str) -> Layout:
    reasoning = _reasoning_ahead(options, fields, prompt)
    if use.mode == "none":
        return Layout(reasoning=reasoning)
    if use.mode != "auto":
        raise RequestError('tool_choice must be "none" or "auto".', "tool_choice")
    if not options.enable_auto_tool_choice or options.tool_call_parser is None:
        raise RequestError(
            'tool_choice "auto", the default with tools, needs a server that was started with '
            '--enable-auto-tool-choice and --tool-call-parser. Start it so, or send "required" or a tool\'s name.',
            "tool_choice",
        )
    schemas = {function.name: function.parameters or {} for function in use.functions}
    return Layout(reasoning=reasoning, tools=TOOL_FORMATS[options.tool_call_parser], schemas=schemas)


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
