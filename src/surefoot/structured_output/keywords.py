"""Says in llguidance's keywords what a schema says in others, and drops or refuses what cannot be said."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator
from llguidance import LLMatcher
from referencing import Specification
from referencing.jsonschema import specification_with

from surefoot.structured_output.lookahead import without_lookaheads
from surefoot.structured_output.one_of import Schema

ASSERTIONS = frozenset(Draft202012Validator.VALIDATORS) - {"type", "format"} | {"additionalItems", "dependencies"}

_LACKING = (
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
)
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = ASSERTIONS | {*_LACKING, "type", "format", "$schema", "$id", "id", "$anchor"}
_FORMATS = ("date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
# zod's pattern for a duration, which every string of that format matches.
_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
_TYPES = ("null", "boolean", "number", "string", "array", "object")
_IN_PLACE = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas"}


class Gaps:
    """The keywords of one schema that are not enforced."""

    def __init__(self, is_relaxed: bool, noted: set[str]) -> None:
        self.is_relaxed = is_relaxed
        self.noted = noted

    def give_up(self, node: Schema, *keywords: str, why: str) -> None:
        if not self.is_relaxed:
            raise ValueError(why)
        self.drop(node, *keywords)

    def drop(self, node: Schema, *keywords: str) -> None:
        for keyword in node.keys() & keywords:
            self.noted.add(keyword)
            del node[keyword]


def add(node: Schema, *schemas: Any) -> None:
    """Nothing is moved, as a `$ref` may point at any part."""
    node["allOf"] = [*node.get("allOf", ()), *schemas]


def restate(node: Schema, gaps: Gaps) -> None:
    """Only this node's own keywords. What is left over in a strict schema, llguidance refuses by name."""
    for key, value in list(node.items()):
        if _asks_nothing(key, value):
            del node[key]
        elif key in _COUNTS and isinstance(value, float) and value.is_integer():
            node[key] = int(value)
    if node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if "uniqueItems" in node:  # A set, in pydantic and zod.
        why = "uniqueItems cannot be enforced; ask for a list, or set strict to false to take repeated items"
        gaps.give_up(node, "uniqueItems", why=why)
    if "unevaluatedProperties" in node and not node.keys() & _IN_PLACE:
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    _restate_not(node)
    _restate_format(node, gaps)
    if (pattern := node.get("pattern")) == _DURATION and node.get("format") == "duration":
        del node["pattern"]
    elif isinstance(pattern, str) and (patterns := without_lookaheads(pattern)):
        parts = [{"pattern": each} for each in patterns]
        if all(map(_compiles, parts)):
            del node["pattern"]
            add(node, *parts)
    if gaps.is_relaxed:
        _drop_what_fails(node, gaps)


def _asks_nothing(key: str, value: object) -> bool:
    if key not in _KEYWORDS:  # Beside a recursive $ref, llguidance would try to apply it. An object may hold schemas.
        return key == "discriminator" or not isinstance(value, dict | list)
    if key == "$schema":  # llguidance would try to fetch one that it does not know.
        return specification_with(str(value), default=Specification.OPAQUE) is Specification.OPAQUE
    if key == "required" and isinstance(value, bool):  # Draft 3 marked the property itself.
        return True
    return (value is None and key != "const") or (key == "uniqueItems" and value is False)


def _restate_not(node: Schema) -> None:
    if (given := node.get("not")) is None:
        return
    asked = {key: given[key] for key in given.keys() & _KEYWORDS} if isinstance(given, dict) else given
    match asked:
        case False:
            pass
        case {"required": [_, *_] as names, **others} if not others:
            add(node, {"type": "object", "anyOf": [{"properties": {name: False}} for name in names]})
        case {"type": str(kind), **others} if not others and kind in _TYPES:
            add(node, {"type": [other for other in _TYPES if other != kind]})
        case _ if asked in (True, {}):  # How zod says `never`, and `undefined`.
            add(node, False)
        case _:
            return
    del node["not"]


def _restate_format(node: Schema, gaps: Gaps) -> None:
    if (name := node.get("format", "uri")) in _FORMATS:
        return
    if version := re.fullmatch(r"uuid([1-8])", str(name)):  # pydantic's
        node["format"] = "uuid"
        add(node, {"pattern": f"^.{{14}}{version[1]}.{{4}}[89abAB]"})
    else:
        gaps.drop(node, "format")  # By the standard it only describes.


def _drop_what_fails(node: Schema, gaps: Gaps) -> None:
    alone = node.keys() & {"type", "pattern", "required", *_COUNTS}
    gaps.drop(node, *_LACKING, *(key for key in alone if not _compiles({key: node[key]})))
    gaps.drop(node, *(key for key in _NUMBERS if not isinstance(node.get(key, 0), int | float)))
    for name, part in node.get("properties", {}).items():
        if not isinstance(part, dict | bool):  # Such as a type's bare name.
            node["properties"][name] = True
            gaps.noted.add("properties")
    outline: Schema = {
        key: dict.fromkeys(node[key], True) for key in ("properties", "patternProperties") if key in node
    }
    if "patternProperties" in outline and not _compiles(outline):
        gaps.drop(node, "patternProperties", "additionalProperties")  # Which would now apply to their keys.
        del outline["patternProperties"]
    if counts := {key: node[key] for key in ("minProperties", "maxProperties") if key in node}:
        is_open = node.get("additionalProperties") is not False
        others = {"required": node.get("required", []), "additionalProperties": is_open}
        if not _compiles({"type": "object"} | outline | others | counts):
            gaps.drop(node, *counts)


def restate_property_names(node: Schema, targets: Mapping[int, Any], gaps: Gaps) -> None:
    """How zod and pydantic describe the keys of a record. `targets` has what each `$ref` refers to."""
    if (names := node.get("propertyNames")) is None:
        return
    if isinstance(names, dict) and names.keys() & ASSERTIONS == {"$ref"}:
        names = targets[id(names)]
    names = names if isinstance(names, dict) else {} if names else {"enum": []}
    asked = {key: names[key] for key in names.keys() & ASSERTIONS}
    keys: Schema | None = None
    if asked.keys() & {"enum", "const"} and "$ref" not in json.dumps(asked):
        listed = filter(Draft202012Validator(names).is_valid, asked.get("enum", [asked.get("const")]))
        keys = {"properties": {name: True for name in listed if isinstance(name, str)}}
    elif asked.keys() == {"pattern"}:
        keys = {"patternProperties": {asked["pattern"]: True}}
    elif asked and asked.keys() <= {"minLength", "maxLength"}:
        keys = {"patternProperties": {rf"^[\s\S]{{{asked.get('minLength', 0)},{asked.get('maxLength', '')}}}$": True}}
    is_of_strings = "string" in names.get("type", "string")
    if not is_of_strings or (asked and (keys is None or "patternProperties" in keys.keys() & node.keys())):
        why = "propertyNames can be enforced only with an enum, a pattern or lengths; use one of them"
        gaps.give_up(node, "propertyNames", why=why)
        return
    if "format" in names:
        gaps.noted.add("format")
    del node["propertyNames"]
    if keys is not None:
        add(node, keys | {"additionalProperties": False})


def _compiles(schema: Schema) -> bool:
    return _is_valid(json.dumps({"grammars": [{"json_schema": schema}]}))


@lru_cache(1024)
def _is_valid(grammar: str) -> bool:
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]
