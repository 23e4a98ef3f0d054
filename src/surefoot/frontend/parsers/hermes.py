"""Calls of the form `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from surefoot.frontend.parsers.base import Calls, Function, ToolParser
from surefoot.frontend.parsers.reader import Reader, Reading, Sink

if TYPE_CHECKING:
    from surefoot.tokenizer.tokenizer import Tokenizer

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_ARGUMENTS_KEY = '"arguments"'
_USUAL_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*')
# As chat templates write earlier calls. With free spacing, a weak model could fill its reply with blanks.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
# With any other keyword, a schema may allow arguments that its `properties` do not list.
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


def _read_call(reader: Reader, calls: Calls) -> Reading[str | None]:
    yield from reader.skip(_OPENER)
    head, _ = yield from reader.text_until(_ARGUMENTS_KEY, _CLOSER, _OPENER)
    if (yield from reader.skip(_ARGUMENTS_KEY)):
        head += _ARGUMENTS_KEY + (yield from reader.space())
        if (yield from reader.skip(":")):
            head += ":" + (yield from reader.space())
    if (usual := _USUAL_HEAD.fullmatch(head)) and (yield from reader.skip("{")):
        calls.begin(usual[1])
        calls.add_arguments("{")
        yield from _pour_rest_of_object(reader, calls.add_arguments)
        yield from _pour_rest_of_object(reader, lambda _: None)
        yield from reader.space()
        yield from reader.skip_closer(_CLOSER)
        return None
    # In any other order the call cannot be streamed, as its name must be sent first.
    rest, _ = yield from reader.text_until(_CLOSER, _OPENER)
    closer = _CLOSER if (yield from reader.skip(_CLOSER)) else ""
    if call := _parse_whole(_without_cut_closer(head + rest)):
        calls.begin(call[0])
        calls.add_arguments(call[1])
        return None
    return _OPENER + head + rest + closer


def _pour_rest_of_object(reader: Reader, sink: Sink) -> Reading[None]:
    """Up to the brace that closes the open object, or to a tag if the model forgot the brace."""
    depth = 1
    while depth and (yield from reader.pour_until(("{", "}", '"', _CLOSER, _OPENER), sink)) in ("{", "}", '"'):
        sink(mark := (yield from reader.character()))
        if mark == '"':
            yield from _pour_rest_of_string(reader, sink)
        else:
            depth += 1 if mark == "{" else -1


def _pour_rest_of_string(reader: Reader, sink: Sink) -> Reading[None]:
    while (yield from reader.pour_until(('"', "\\"), sink)) == "\\":
        sink((yield from reader.character()))
        sink((yield from reader.character()))
    sink((yield from reader.character()))


def _without_cut_closer(text: str) -> str:
    before, bracket, after = text.rpartition("<")
    return before if bracket and _CLOSER.startswith(bracket + after) else text


def _parse_whole(text: str) -> tuple[str, str] | None:
    try:
        call = json.loads(text)
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str) or not name:
            return None
        arguments = call.get("arguments", call.get("parameters")) or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + arguments).encode()  # An escape may have spelled a lone surrogate.
    except (ValueError, RecursionError):
        return None
    return name, arguments


class _Grammars:
    """They also serve a model whose own form has none, since JSON can be held to any schema."""

    def __init__(self, tokenizer: "Tokenizer", functions: Sequence[Function], several: bool) -> None:
        self._tokenizer = tokenizer
        self._functions = functions
        self._several = several

    def calls_only(self) -> str:
        return self._with_rules("start: calls")

    def calls_or_json(self, schema: Mapping[str, Any]) -> str:
        return self._with_rules(f"start: calls | answer\nanswer: {_json_rule(schema)}")

    def calls_within_text(self) -> str:
        if self._tokenizer.is_special(_OPENER):
            opening = f"opening: TEXT {self._marker(_OPENER)}"
        else:
            opening = f"opening[lazy]: ANY {self._marker(_OPENER)}"
        # Without the exclusion, a model could spell the opener in pieces and go on freely.
        text = f"ANY: /(?s:.*)/\nTEXT: ANY & ~/(?s:.*{_OPENER}.*)/"
        return self._with_rules(f"start: (opening rest_of_call){'*' if self._several else '?'} TEXT\n{opening}\n{text}")

    def _with_rules(self, start: str) -> str:
        names = " | ".join(f"tool_{index}" for index in range(len(self._functions)))
        rules = [
            start,
            'calls: call ("\\n" call)*' if self._several else "calls: call",
            f"call: {self._marker(_OPENER)} rest_of_call",
            f'rest_of_call: ({names}) "}}\\n" {self._marker(_CLOSER)}',
        ]
        for index, function in enumerate(self._functions):
            head = _literal(f'\n{{"name": "{function.name}", "arguments": ')
            rules.append(f"tool_{index}: {head} {_json_rule(_arguments_schema(function))}")
        return "\n".join(rules)

    def _marker(self, text: str) -> str:
        """A grammar matches a special token only by its id."""
        return f"<[{self._tokenizer.token_id(text)}]>" if self._tokenizer.is_special(text) else _literal(text)


def _arguments_schema(function: Function) -> dict[str, Any]:
    """JSON Schema allows unlisted properties by default, but no function takes arguments that a model made up."""
    schema = {**(function.parameters or {"properties": {}}), "type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    if is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        return schema | {"additionalProperties": False}
    return schema


def _json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, **_SPACING}, ensure_ascii=False, separators=(',', ':'))}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


HERMES = ToolParser((_OPENER,), _read_call, _Grammars)
