"""Calls of the form `[get_weather(city="Oslo", days=2), get_time()]`."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from surefoot.frontend.parsers.base import LONGEST_NAME, NAME_CHARACTERS, Calls, Function, ToolParser
from surefoot.frontend.parsers.reader import Reader, Reading, Sink
from surefoot.frontend.parsers.values import ANY_KIND, Inexpressible, Parameters, arguments_schema, as_json, as_text
from surefoot.structured_output.lark import literal

if TYPE_CHECKING:
    from surefoot.frontend.parsers.grammar import Grammar

_KEY_CHARACTERS = re.compile(r"[\w.$-]*")
_QUOTES = ('"""', "'''", '"', "'")


@dataclass(frozen=True, kw_only=True)
class PythonicCalls(ToolParser):
    def arguments_rule(self, grammar: "Grammar", function: Function) -> str:
        """Values are in JSON, which is Python but for three names. Those have either spelling if they stand alone."""
        parameters = Parameters(arguments_schema(function))
        members = parameters.members()
        keys = [key for key, _ in members]
        if not NAME_CHARACTERS.fullmatch(function.name) or not all(
            key and _KEY_CHARACTERS.fullmatch(key) for key in keys
        ):
            raise Inexpressible("its name or that of a parameter is no name in Python")

        def argument(keys: str, schema: Any) -> str:
            values = [grammar.json(parameters.standalone(schema), function.strict)]
            for kind, part in parameters.variants(schema) or ():
                names = {"null": [None], "boolean": part.get("enum", [True, False])}.get(kind, ())
                values += [literal(repr(name)) for name in names]
            return grammar.rule(f"{grammar.ending_in(keys, '=')} ({' | '.join(values)})")

        listed = [(argument(literal(key), parameters.of(key)), is_required) for key, is_required in members]
        other = None if parameters.others is False else argument(grammar.other_keys(keys), parameters.others)
        return grammar.separated(listed, other, ", ")

    def _read_call(self, reader: Reader, calls: Calls, is_bare: bool, is_first: bool) -> Reading[bool]:
        if is_first and not (yield from reader.skip_markup(self.bracket)):
            return False
        name = yield from self._read_name(reader)
        if not name or (is_bare and is_first and name not in calls.schemas) or not (yield from reader.skip("(")):
            return False
        if not (key := (yield from _read_key(reader))) and (key is None or not (yield from reader.sees(")"))):
            return False
        calls.begin(name)
        calls.add_arguments("{")
        separator = ""
        while key:
            calls.add_arguments(f"{separator}{as_text(key)}: ")
            pieces: list[str] = []
            if not (yield from _copy_value(reader, pieces.append)):
                return True
            calls.add_arguments(as_json("".join(pieces), ANY_KIND, is_quoted=True))
            separator, key = ", ", (yield from _read_key(reader)) if (yield from reader.skip(",")) else ""
        if key is not None and (yield from reader.skip(")")):
            calls.add_arguments("}")
            calls.end()
        return True


def _read_key(reader: Reader) -> Reading[str | None]:
    """Up to its value. Empty if no word comes, and None if one comes that is no key."""
    yield from reader.space()
    key = yield from reader.run(_KEY_CHARACTERS, LONGEST_NAME)
    return key if not key or (yield from reader.skip_markup("=")) else None


def _copy_value(reader: Reader, sink: Sink) -> Reading[bool]:
    """Up to the comma or bracket that ends it. False if the reply ends first."""
    depth = 0
    while mark := (yield from reader.copy_until((*_QUOTES, *"()[]{},"), sink)):
        if mark in ",)]}" and not depth:
            return True
        sink((yield from reader.skip_any([mark])))
        if mark in _QUOTES:
            while (yield from reader.copy_until((mark, "\\"), sink)) == "\\":
                sink((yield from reader.character()) + (yield from reader.character()))
            sink((yield from reader.skip_any([mark])))
        else:
            depth += (mark in "([{") - (mark in ")]}")
    return False
