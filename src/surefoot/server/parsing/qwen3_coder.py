"""Calls of the form `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""

import json
from collections.abc import Mapping
from typing import Any

from surefoot.server.parsing.calls import CLOSER, OPENER, Calls, ToolFormat
from surefoot.server.parsing.reader import Reader, Reading
from surefoot.server.parsing.value_types import allowed_types, as_json

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
# The line breaks around a value belong to the markup. Models sometimes forget to close a value.
_VALUE_ENDS = (f"\n{_PARAMETER_END}", _PARAMETER_END, f"\n{_PARAMETER}", f"\n{_FUNCTION_END}")


def _read_call(reader: Reader, calls: Calls) -> Reading[str | None]:
    head = OPENER if (yield from reader.skip(OPENER)) else ""
    head += yield from reader.space()
    if not (yield from reader.skip(_FUNCTION)):
        return head
    name, _ = yield from reader.text_until(">", "<", "\n")
    if not name.strip() or not (yield from reader.skip(">")):
        return head + _FUNCTION + name
    calls.begin(name.strip())
    yield from _read_parameters(reader, calls, calls.schemas.get(name.strip(), {}))
    yield from reader.skip(_FUNCTION_END)
    yield from reader.space()
    yield from reader.skip_closer(CLOSER)
    return None


def _read_parameters(reader: Reader, calls: Calls, schema: Mapping[str, Any]) -> Reading[None]:
    """A call that is cut off is left as unfinished JSON, so that no client runs it with half of its arguments."""
    calls.add_arguments("{")
    separator = ""
    while (marker := (yield from reader.text_until(_PARAMETER, _FUNCTION_END, CLOSER))[1]) == _PARAMETER:
        yield from reader.skip(_PARAMETER)
        key, _ = yield from reader.text_until(">")
        if not (yield from reader.skip(">")):
            return
        calls.add_arguments(f'{separator}"{_escaped(key.strip())}": ')
        separator = ", "
        yield from reader.skip("\n")
        yield from _read_value(reader, calls, allowed_types(schema, key.strip()))
    if marker is not None:
        calls.add_arguments("}")


def _read_value(reader: Reader, calls: Calls, types: frozenset[str]) -> Reading[None]:
    if types == {"string"}:  # Such as a whole file, which is worth streaming.
        calls.add_arguments('"')
        if (yield from reader.pour_until(_VALUE_ENDS, lambda text: calls.add_arguments(_escaped(text)))):
            calls.add_arguments('"')
    else:
        text, marker = yield from reader.text_until(*_VALUE_ENDS)
        if marker is not None:
            calls.add_arguments(as_json(text, types))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


QWEN3_CODER = ToolFormat((OPENER, _FUNCTION), _read_call)
