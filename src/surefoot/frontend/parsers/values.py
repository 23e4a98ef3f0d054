"""Arguments that are written one by one, not as JSON: what a schema says of each, and from its text to its JSON."""

import ast
import json
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from surefoot.frontend.parsers.base import Function, Schema

_KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANY_KIND = frozenset(_KINDS.values())
SPACES = " \t\r\n"

_JSON_NAMES = {"true": True, "false": False, "null": None}
_MOST_SCHEMAS_VISITED = 256  # References may form a cycle.
_MOST_COUNTED = 16
_LONGEST_PYTHON = 1 << 18  # Its syntax tree takes some hundred bytes a character.
# With any other keyword, a schema may allow arguments that its `properties` do not list.
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_APPLICATORS = {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const"}
_KEYWORDS = {  # That constrain a value of each kind.
    "string": {"minLength", "maxLength", "pattern"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"},
    "object": {*_MAPS, "required", "additionalProperties", "minProperties", "maxProperties", "propertyNames"}
    | {"dependencies", "dependentRequired", "unevaluatedProperties"},
}
_ASSERTIONS = {"type"}.union(_APPLICATORS, *_KEYWORDS.values())


class Inexpressible(Exception):
    """No grammar can hold this format to this function. The message says why."""


def arguments_schema(function: Function) -> dict[str, Any]:
    """JSON Schema allows unlisted properties by default, but no function takes arguments that a model made up."""
    schema = {**(function.parameters or {"properties": {}}), "type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    if is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        return schema | {"additionalProperties": False}
    return schema


class Parameters:
    """Those of one function. Its schema may be malformed."""

    def __init__(self, schema: Schema) -> None:
        self.root = schema
        referred = self._follow(schema.get("$ref")) if schema.keys() & _ASSERTIONS <= {"$ref", "type"} else None
        self._object = referred if isinstance(referred, dict) else schema
        listed = self._object.get("properties")
        self.listed: Schema = listed if isinstance(listed, dict) else {}
        self.others = self._object.get("additionalProperties", True)

    def members(self) -> list[tuple[str, bool]]:
        """Each key that a grammar writes by name, and whether it is required."""
        required = self._object.get("required", [])
        beyond = (self._object.keys() & _ASSERTIONS) - {"type", "properties", "required", "additionalProperties"}
        if self._object.get("propertyNames") == {"type": "string"}:
            beyond.remove("propertyNames")
        if beyond:
            raise Inexpressible(f"its parameters have {min(beyond)} at their top")
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            raise Inexpressible("its `required` is no list of names")
        needed = dict.fromkeys(required)
        return [(key, key in needed) for key in {**self.listed, **needed} if key in needed or self.of(key) is not False]

    def of(self, key: str | None) -> Any:
        return self.listed.get(key, self.others) if key is not None else self.others

    def kinds(self, key: str) -> frozenset[str] | None:
        """Any kind if the key's schema names none. None if it has no schema."""
        if key in self.listed or self._object.get("additionalProperties"):
            return self.kinds_of(self.of(key))
        return None

    def kinds_of(self, schema: Any) -> frozenset[str]:
        kinds: set[str] = set()
        pending = [schema]
        for _ in range(_MOST_SCHEMAS_VISITED):
            if not pending:
                break
            match pending.pop():
                case {"type": str(name)}:
                    kinds.add(name)
                case {"type": list(names)}:
                    kinds.update(name for name in names if isinstance(name, str))
                case {"enum": list(values)}:
                    kinds.update(map(kind_of, values))
                case {"const": value}:
                    kinds.add(kind_of(value))
                case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
                    pending += options
                case {"$ref": reference}:
                    pending.append(self._follow(reference))
        return frozenset(kinds & ANY_KIND) or ANY_KIND

    def variants(self, schema: Any) -> list["Variant"] | None:
        """The schema as a choice among values of one kind each. None if it cannot be taken apart so."""
        variants: list[Variant] = []
        pending = [schema]
        for _ in range(_MOST_SCHEMAS_VISITED):
            if not pending:
                return variants or None
            node = {} if (node := pending.pop(0)) is True else node
            if not isinstance(node, dict):
                return None
            keywords = node.keys() & _ASSERTIONS
            if keywords == {"$ref"}:
                pending.append(self._follow(node["$ref"]))
            elif keywords == {"anyOf"} and isinstance(node["anyOf"], list):
                pending += node["anyOf"]
            elif keywords == {"allOf"} and isinstance(node["allOf"], list) and len(node["allOf"]) == 1:
                pending += node["allOf"]
            elif keywords - {"type"} in ({"enum"}, {"const"}) and isinstance(node.get("enum", []), list):
                variants += _constants(node.get("enum", [node.get("const")]), self.kinds_of(node))
            elif keywords & _APPLICATORS:
                return None
            else:
                variants += [_variant(node, kind) for kind in sorted(self.kinds_of(node))]
        return None

    def standalone(self, schema: Any) -> dict[str, Any]:
        """A part of the schema leaves its document, so it takes along what it refers to."""
        references: dict[str, int] = {}

        def moved(node: Any) -> Any:
            if isinstance(node, list):
                return [*map(moved, node)]
            if not isinstance(node, dict):
                return node
            copy: dict[str, Any] = {}
            for keyword, value in node.items():
                if keyword in _MAPS and isinstance(value, dict):
                    copy[keyword] = {key: moved(each) for key, each in value.items()}
                elif keyword == "$ref" and isinstance(value, str) and value.startswith("#"):
                    copy[keyword] = f"#/$defs/{references.setdefault(value, len(references))}"
                elif keyword in ("enum", "const"):
                    copy[keyword] = value
                elif keyword in _ASSERTIONS or keyword in ("format", "additionalItems", "then", "else"):
                    copy[keyword] = moved(value)
            return copy

        part = moved(schema)
        definitions: dict[str, Any] = {}
        while found := [*references][len(definitions) :]:
            for reference in found:
                if (target := self._follow(reference)) is None:
                    raise Inexpressible(f"its $ref {reference[:100]!r} is no path within its parameters")
                definitions[str(references[reference])] = moved(target)
        return {"allOf": [part], "$defs": definitions}

    def _follow(self, reference: object) -> Any:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        node: Any = self.root
        for key in reference.split("/")[1:]:
            node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node


class Variant(NamedTuple):
    kind: str
    schema: Schema  # It has `type` or `enum`, and only the keywords that constrain its kind.

    @property
    def is_free_text(self) -> bool:
        """The lexer cannot count many characters while it also watches for a closer."""
        shortest = self.schema.get("minLength", 0)
        return self.schema.keys() <= {"type", "minLength"} and type(shortest) is int and 0 <= shortest <= _MOST_COUNTED


def _variant(schema: Schema, kind: str) -> Variant:
    keywords = _KEYWORDS.get("number" if kind == "integer" else kind, ())
    kept = {keyword: value for keyword, value in schema.items() if keyword in keywords}
    if kind == "string" and schema.get("format") in _FORMATS:  # Any other only describes.
        kept["format"] = schema["format"]
    if kind == "array" and "additionalItems" in schema:
        kept["additionalItems"] = schema["additionalItems"]
    return Variant(kind, {"type": kind, **kept})


def _constants(values: list[Any], kinds: Collection[str]) -> Iterator[Variant]:
    by_kind = defaultdict(list)
    for value in values:
        if _is_among(value, kinds):
            by_kind[kind_of(value)].append(value)
    return (Variant(kind, {"enum": alike}) for kind, alike in by_kind.items())


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), "array")  # A caller in Python may have given a tuple.


def _is_among(value: object, kinds: Collection[str]) -> bool:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return kind_of(value) in kinds or (is_whole and ("integer" in kinds or "number" in kinds))


def as_json(text: str, kinds: Collection[str], is_quoted: bool = False) -> str:
    """It may be in JSON or in Python, as templates write earlier calls in either.

    Text that is no value of an allowed kind stays a string, for the client to judge. Unless strings are quoted, so does
    text in quotes.
    """
    literal = text.strip(SPACES)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        try:
            value = json.loads(literal, parse_constant=int)  # `int` refuses NaN and Infinity.
        except ValueError:
            value = _python_value(literal, is_quoted)
            literal = as_text(value)
        if is_quoted if isinstance(value, str) else _is_among(value, kinds):
            return literal
    return json.dumps(text, ensure_ascii=False)


def as_text(value: object) -> str:
    """Raises ValueError for what JSON in UTF-8 cannot hold, such as a lone surrogate."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def _python_value(literal: str, is_quoted: bool) -> object:
    is_likely = is_quoted or literal.startswith(("[", "{", "(")) or literal in ("True", "False", "None")
    if not is_likely or len(literal) > _LONGEST_PYTHON:
        raise ValueError
    with warnings.catch_warnings(action="ignore"):  # Of escapes that Python does not know.
        return ast.literal_eval(_JsonNames().visit(ast.parse(literal, mode="eval")))


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node
