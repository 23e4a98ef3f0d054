"""Calls of the form `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""

import json
from collections.abc import Mapping
from typing import Any

from surefoot.frontend.parsers.base import Calls, ToolParser
from surefoot.frontend.parsers.reader import Reader, Reading

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}  # Templates write earlier calls like this.
_MOST_SCHEMAS_VISITED = 256  # References may form a cycle.
_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
# The line breaks around a value belong to the markup. Models sometimes forget to close a value.
_VALUE_ENDS = (f"\n{_PARAMETER_END}", _PARAMETER_END, f"\n{_PARAMETER}", f"\n{_FUNCTION_END}")


def allowed_types(schema: Mapping[str, Any], parameter: str) -> frozenset[str]:
    """Any type if the parameter's schema names none, and a string if it has no schema."""
    properties = schema.get("properties")
    if not isinstance(properties, dict) or parameter not in properties:
        return frozenset({"string"})
    types: set[str] = set()
    pending = [properties[parameter]]
    for _ in range(_MOST_SCHEMAS_VISITED):
        match pending.pop() if pending else None:
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(name for name in names if isinstance(name, str))
            case {"enum": list(values)}:
                types.update(_TYPE_NAMES[type(value)] for value in values)
            case {"const": value}:
                types.add(_TYPE_NAMES[type(value)])
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
                pending += options
            case {"$ref": str(reference)} if reference.startswith("#/"):
                pending.append(_follow(schema, reference))
    return frozenset(types or _TYPE_NAMES.values())


def as_json(text: str, types: frozenset[str]) -> str:
    """Text that is no value of an allowed type stays a string, for the client to judge."""
    literal = _PYTHON_SPELLINGS.get(text.strip(), text.strip())
    try:
        kind = _TYPE_NAMES[type(json.loads(literal, parse_constant=int))]  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError):
        kind = "string"
    if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
        return literal
    return json.dumps(text, ensure_ascii=False)


def _follow(schema: object, reference: str) -> object:
    for key in reference.split("/")[1:]:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def _read_call(reader: Reader, calls: Calls) -> Reading[str | None]:
    head = _OPENER if (yield from reader.skip(_OPENER)) else ""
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
    yield from reader.skip_closer(_CLOSER)
    return None


def _read_parameters(reader: Reader, calls: Calls, schema: Mapping[str, Any]) -> Reading[None]:
    """A call that is cut off is left as unfinished JSON, so that no client runs it with half of its arguments."""
    calls.add_arguments("{")
    separator = ""
    while (marker := (yield from reader.text_until(_PARAMETER, _FUNCTION_END, _CLOSER))[1]) == _PARAMETER:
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


QWEN3_CODER = ToolParser((_OPENER, _FUNCTION), _read_call)
