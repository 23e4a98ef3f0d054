"""Renders one chat template, in a sandbox that offers what transformers offers to templates."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from surefoot.checkpoint.reading import one_line
from surefoot.errors import CheckpointError, RequestError

_END_MARK = "SUREFOOT_MESSAGE_ENDS_HERE"


class ChatTemplate:
    def __init__(self, source: str, origin: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        self.source = source
        self._knows_developers = "'developer'" in source or '"developer"' in source
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"The chat template in {origin} has an error on line {error.lineno}: {one_line(error)}. "
                "Fix it, or give another with --chat-template."
            ) from error

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        if not self._knows_developers:  # OpenAI's newer name for the system role
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        try:
            return self._template.render({**variables, "messages": messages})
        except Exception as error:  # a template is a program, and odd messages can make it fail in any way
            raise RequestError(f"The chat template refused these messages: {one_line(error)}.", "messages") from error

    def render_unfinished(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """Render up to the end of the last message's content, leaving out whatever closes its turn."""
        *earlier, last = messages
        # The space after the mark shows whether the template trims content; if it does, ours is trimmed too.
        marked = self.render([*earlier, {**last, "content": f"{last['content']}{_END_MARK} "}], variables)
        text, mark, rest = marked.rpartition(_END_MARK)
        if not mark or last["content"].strip() not in text:
            raise RequestError(
                "The chat template changes or drops the last message, so it cannot be continued. "
                "Leave out continue_final_message.",
                "continue_final_message",
            )
        return text if rest.startswith(" ") else text.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
