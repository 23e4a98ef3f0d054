"""Jinja's immutable sandbox, with what transformers offers to a chat template."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

_LIST_CHANGES = ("append", "pop")  # Some of Kimi-K2's templates keep a queue of the calls' ids.


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters.update(tojson=_to_json, own_list=_OwnList)
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)

    def from_tree(self, tree: nodes.Template, variables: Mapping[str, Any]) -> jinja2.Template:
        """It may change `tree`."""
        if any(each.attr in _LIST_CHANGES for each in tree.find_all(nodes.Getattr)):
            tree = _OwnLists().visit(tree)
        return self.from_string(tree, dict(variables))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (isinstance(obj, _OwnList) and attr in _LIST_CHANGES) or super().is_safe_attribute(obj, attr, value)


class _OwnList(list[object]):
    """A list that the template wrote out. Unlike what it is given, this lasts for one render and is never shared."""


class _OwnLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Filter:
        return nodes.Filter(self.generic_visit(node), "own_list", [], [], None, None, lineno=node.lineno)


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
