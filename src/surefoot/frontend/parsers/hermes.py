"""Calls of the form `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

import json
import re

from surefoot.frontend.parsers.calls import CLOSER, OPENER, Calls, ToolFormat
from surefoot.frontend.parsers.reader import Reader, Reading, Sink

_ARGUMENTS_KEY = '"arguments"'
_USUAL_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*')


def _read_call(reader: Reader, calls: Calls) -> Reading[str | None]:
    yield from reader.skip(OPENER)
    head, _ = yield from reader.text_until(_ARGUMENTS_KEY, CLOSER, OPENER)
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
        yield from reader.skip_closer(CLOSER)
        return None
    # In any other order the call cannot be streamed, as its name must be sent first.
    rest, _ = yield from reader.text_until(CLOSER, OPENER)
    closer = CLOSER if (yield from reader.skip(CLOSER)) else ""
    if call := _parse_whole(_without_cut_closer(head + rest)):
        calls.begin(call[0])
        calls.add_arguments(call[1])
        return None
    return OPENER + head + rest + closer


def _pour_rest_of_object(reader: Reader, sink: Sink) -> Reading[None]:
    """Up to the brace that closes the open object, or to a tag if the model forgot the brace."""
    depth = 1
    while depth and (yield from reader.pour_until(("{", "}", '"', CLOSER, OPENER), sink)) in ("{", "}", '"'):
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
    return before if bracket and CLOSER.startswith(bracket + after) else text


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


HERMES = ToolFormat((OPENER,), _read_call)
