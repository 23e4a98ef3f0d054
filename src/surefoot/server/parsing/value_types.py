"""Gives a JSON type to a value that a model wrote as bare text, by its tool's schema."""

import json
from collections.abc import Mapping
from typing import Any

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
