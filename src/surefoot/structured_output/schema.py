"""Rewrites a JSON schema, or refuses it, wherever llguidance would let a reply break it.

Some replies that are valid may be lost on the way. None that is invalid is gained, unless the schema is relaxed.
"""

import json
import math
import re
from collections.abc import Iterator
from copy import deepcopy
from decimal import Decimal
from fractions import Fraction
from itertools import groupby
from typing import Any, TypeGuard

from jsonschema import Draft202012Validator
from llguidance import LLMatcher
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from surefoot.sampling_params import CLOSED, RELAXED
from surefoot.structured_output.keywords import ASSERTIONS, Gaps, add, restate, restate_property_names
from surefoot.structured_output.lark import literal
from surefoot.structured_output.one_of import Schema, Separator

MAX_OPTIONAL_PROPERTIES = 1000  # In a row. The work of a mask grows with the square of their number.

# Bounded, or a model could fill its whole reply with it.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,64}"
_LARGEST_EXACT = 2**53  # llguidance holds numbers as doubles,
_LARGEST_BOUND = 2**63 - 1024  # and their whole parts in 64 bits.
_MULTIPLE_BITS = 32

_APPLICATORS = ("allOf", "anyOf", "oneOf")
_MAPS = ("properties", "patternProperties")
_NAMING = (*_MAPS, "required")
_CHILDREN = (*_APPLICATORS, *_MAPS, "additionalProperties", "items", "prefixItems", "additionalItems", "propertyNames")
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))

# llguidance's own patterns allow the year 0, February 29 in any year and a leap second in any minute.
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DATE = rf"^(([1-9]...|0[1-9]..|00[1-9].|000[1-9])-(1|0[^2]|02-[01]|02-2[0-8])|{_LEAP_YEAR}-02-29)"
_FORMATS = {
    "date": {"pattern": _DATE},
    "date-time": {"pattern": rf"{_DATE}[-\d]*[tT]..:..:[0-5]"},
    "time": {"pattern": "^..:..:[0-5]"},
    "hostname": {"maxLength": 253},
}


def enforceable(schema: Schema, unenforced: set[str]) -> Schema | str:
    """Changes the schema, and gives it back for `%json`. If it cannot stay a schema, gives a Lark grammar for it.

    The keywords that it drops are added to `unenforced`.
    """
    options = _options(schema)
    gaps = Gaps(schema.pop(RELAXED, None) is True or bool(options.get("lenient")), unenforced)
    _restate(schema, options, gaps)
    targets: dict[int, Any] = {}
    nodes = list(_reachable(schema, targets, gaps))
    if any(_has_free_keys(node) for node in nodes) and any(node.get(key) for node in nodes for key in _NAMING):
        # Or a free key could spell a listed one as \u0061, and take any value.
        options["json_allowed_escapes"] = (options.get("json_allowed_escapes") or 'nrbtf\\"').replace("u", "")
    _check_multiples(nodes, gaps)
    fractional = {int(bound) for node in nodes for bound in _bounds(node) if bound % 1}
    for node in nodes:
        _check_object(node, gaps)
        try:
            _correct_bounds(node, fractional)
        except ValueError as error:
            gaps.give_up(node, *(key for keys in _BOUNDS for key in keys[:2]), why=str(error))
        _correct_items(node)
        if isinstance(name := node.get("format"), str) and name in _FORMATS and _may_be(node, "string"):
            add(node, _FORMATS[name])
    has_escapes = "u" in (options.get("json_allowed_escapes") or "u")
    inexact = {id(node) for node in nodes if not _is_exact([node.get("const"), node.get("enum")], has_escapes)}
    if inexact:
        try:
            return _Speller(schema, nodes, targets, inexact, options).grammar()
        except ValueError as error:
            for node in nodes:
                if id(node) in inexact:
                    gaps.give_up(node, "const", "enum", why=str(error))
    return schema | {"x-guidance": options}


def _restate(schema: Schema, options: Schema, gaps: Gaps) -> None:
    """Leaves only keywords that llguidance has, and no `oneOf` that a value could fit twice."""
    targets: dict[int, Any] = {}
    if schema.pop(CLOSED, None) is True:
        for node in _reachable(schema, {}, gaps):
            if node.keys() & _MAPS:
                node.setdefault("additionalProperties", False)
    nodes = []
    for node in _reachable(schema, targets, gaps):
        restate(node, gaps)
        nodes.append(node)
    separator = Separator(targets)
    plans = [separator.additions(node) for node in nodes if "oneOf" in node]
    if None in plans:
        if not (gaps.is_relaxed or options.get("coerce_one_of")):
            raise ValueError(
                "oneOf cannot be enforced where a value may fit two branches; tell them apart by a type, a constant "
                "or a required property, or use anyOf"
            )
        gaps.noted.add("oneOf")
    if plans:
        options["coerce_one_of"] = True
    for addition in (addition for plan in plans for addition in plan or ()):
        add(*addition)
    for node in nodes:
        restate_property_names(node, targets, gaps)


def _reachable(root: Schema, targets: dict[int, Any], gaps: Gaps) -> Iterator[Schema]:
    """Each schema that applies to some part of a reply. Notes what each `$ref` refers to, by the id of its schema.

    A schema's parts are found after it has been yielded, so the caller may change them.
    """
    draft = specification_with(str(root.get("$schema")), default=DRAFT202012)
    stack, seen = [(root, Registry().resolver_with_root(draft.create_resource(root)))], set()
    while stack:
        node, resolver = stack.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        stack += [(child, resolver.in_subresource(draft.create_resource(child))) for child in _children(node)]
        if "$ref" in node:
            try:
                resolved = resolver.lookup(node["$ref"])
            except Unresolvable:
                gaps.give_up(node, "$ref", why=f"the $ref {node['$ref']!r} refers to nothing in this schema")
                continue
            targets[id(node)] = resolved.contents
            stack.append((resolved.contents, resolved.resolver))


def _children(node: Schema) -> Iterator[Schema]:
    for key in _CHILDREN:
        value = node.get(key)
        parts = value if isinstance(value, list) else value.values() if key in _MAPS and value else [value]
        yield from (part for part in parts if isinstance(part, dict))


def _options(schema: Schema) -> Schema:
    options = dict(schema.pop("x-guidance", None) or {})
    if options.get("whitespace_flexible", True) and options.get("whitespace_pattern") is None:
        options["whitespace_pattern"] = _WHITESPACE
    return options


def _may_be(node: Schema, name: str) -> bool:
    return name in node.get("type", name)


def _has_free_keys(node: Schema) -> bool:
    is_open = node.get("additionalProperties") is not False and node.keys() & {*_NAMING, "additionalProperties"}
    return _may_be(node, "object") and bool(is_open or node.get("patternProperties"))


def _check_object(node: Schema, gaps: Gaps) -> None:
    if not _may_be(node, "object"):
        return
    required = set(names if isinstance(names := node.get("required"), list) else ())
    is_closed = node.get("additionalProperties") is False and not node.get("patternProperties")
    if node.get("minProperties", 0) > len(required) + 1 and not is_closed:
        gaps.give_up(
            node,
            "minProperties",
            why=f"minProperties of {node['minProperties']} cannot be enforced, as a grammar cannot keep free keys from "
            "repeating; name all but one of the keys in 'required', or ask for an array with minItems",
        )
    for is_required, names in groupby(node.get("properties") or (), required.__contains__):
        if not is_required and (count := len(list(names))) > MAX_OPTIONAL_PROPERTIES:
            raise ValueError(
                f"an object has {count:,} optional properties in a row, and the limit is {MAX_OPTIONAL_PROPERTIES:,}; "
                "group them into several objects"
            )


def _correct_items(node: Schema) -> None:
    """llguidance drops prefixItems beside additionalItems, and additionalItems if it is not next to items."""
    if "additionalItems" in node:
        rest = node.pop("additionalItems")
        if isinstance(node.get("items"), list):
            node.update(items=node.pop("items"), additionalItems=rest)


def _check_multiples(nodes: list[Schema], gaps: Gaps) -> None:
    """llguidance's arithmetic on multipleOf overflows in silence, alone and where two of them meet."""
    stepped = [node for node in nodes if _is_number(node.get("multipleOf"))]
    can_meet = any(
        node.keys() & {"allOf", "patternProperties"}
        or (node.keys() & {*_APPLICATORS, "$ref"} and len(node.keys() & ASSERTIONS) > 1)
        for node in nodes
    )
    for together in [*([node] for node in stepped), *([stepped] if can_meet and len(stepped) > 1 else [])]:
        if not (group := [Decimal(repr(node["multipleOf"])) for node in together if "multipleOf" in node]):
            continue
        scale = 10 ** max(0, *(-int(step.normalize().as_tuple().exponent) for step in group))
        whole = [abs(int(step * scale)) for step in group]
        products = (math.lcm(*whole[:index], *whole[index + 1 :]) * each for index, each in enumerate(whole))
        if 0 in whole or max(products) * 10 + scale * 9 >= 2**_MULTIPLE_BITS:
            named = " together with ".join(map(str, dict.fromkeys(group)))
            why = f"multipleOf {named} cannot be enforced; use a positive number with fewer digits"
            for node in together:
                gaps.give_up(node, "multipleOf", why=why)


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)


def _bounds(node: Schema) -> list[float]:
    return [node[key] for keys in _BOUNDS for key in keys[:2] if _is_number(node.get(key))]


def _correct_bounds(node: Schema, fractional: set[int]) -> None:
    """`fractional` has the whole part of each bound, anywhere in the schema, that is no whole number."""
    given = _bounds(node)
    if given and node.get("minimum") == node.get("maximum") == given[0] and not _is_exact(given[0]):
        node.setdefault("const", given[0])
    if not _is_exact([node.get("const"), node.get("enum")]):
        return  # These are checked against its constants, and never reach llguidance.
    for inclusive, exclusive, inward in _BOUNDS:
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:  # Draft 4
            node[exclusive] = node.pop(inclusive)
        if _is_number(bound := node.get(inclusive)) and not _is_exact(bound):
            if inward == -1 and bound >= 2**63 - 1 and node.get("type") == "integer":
                node[inclusive] = 2**63 - 1  # It rounds this up and then clamps it.
            else:
                node[inclusive] = _nearest_within(bound, inward, float(_clamped(bound)), strictly=False)
        if not _is_number(bound := node.get(exclusive)):
            continue
        # With 0 < x <= 0.5, it allows 0.
        lets_itself_in = bound in fractional and bound * inward >= 0
        if lets_itself_in or abs(bound) >= _LARGEST_EXACT or not _is_exact(bound):
            start = float(_clamped(bound)) + lets_itself_in * inward * 1e-15
            del node[exclusive]
            tighter = max if inward == 1 else min
            nearest = _nearest_within(bound, inward, start, strictly=True)
            node[inclusive] = tighter(nearest, node.get(inclusive, nearest))
    if _bounds(node) != given and node.get("minimum", -math.inf) > node.get("maximum", math.inf):
        raise ValueError(f"the bounds {given} are too close to tell apart in 15 digits; list the values in an enum")


def _clamped(bound: float) -> float:
    return max(-_LARGEST_BOUND, min(bound, _LARGEST_BOUND))


def _nearest_within(bound: float, inward: int, start: float, strictly: bool) -> float:
    """A double that llguidance reads as it is, and that is within the bound both by its value and by its digits."""
    if bound * inward >= _LARGEST_BOUND:
        raise ValueError(f"the bound {bound} leaves only numbers beyond 64 bits; ask for a string with a pattern")
    number = start
    while True:
        value = int(number) if number.is_integer() else number
        margin = min(inward * (ours - theirs) for ours in _readings(number) for theirs in _readings(bound))
        if (margin > 0 if strictly else margin >= 0) and _is_read_back(value):
            return value
        number = math.nextafter(number, inward * math.inf)


def _readings(number: float) -> tuple[Fraction, Fraction]:
    return Fraction(number), Fraction(repr(number))


def _is_read_back(number: float) -> bool:
    """llguidance's reading and writing of a decimal may change its last place."""
    if isinstance(number, int):
        return True
    if len(Decimal(number).as_tuple().digits) in (17, 18):  # Halfway between two spellings, it may take the other.
        return False
    # Only with defaults does it parse the text.
    (grammar,) = json.loads(LLMatcher.grammar_from_json_schema(json.dumps({"const": number}), {}))["grammars"]
    return bool(grammar["json_schema"]["const"] == number)


def _is_exact(value: Any, has_escapes: bool = True) -> bool:
    """Whether llguidance would write this very value."""
    if isinstance(value, dict | list):
        return all(_is_exact(part, has_escapes) for part in (value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return has_escapes or not re.search(r"[\x00-\x07\x0b\x0e-\x1f\x7f]", value)
    return not _is_number(value) or (abs(value) <= _LARGEST_EXACT and _is_read_back(value))


class _Speller:
    """Writes a schema in Lark as far down as the constants that llguidance would alter. All else stays `%json`."""

    def __init__(
        self, root: Schema, nodes: list[Schema], targets: dict[int, Any], inexact: set[int], options: Schema
    ) -> None:
        # The parts leave their document, so each takes along what it refers to. The given schema stays as it is.
        copies: dict[int, Any] = {}
        self._root = deepcopy(root, copies)
        self._targets = targets = {id(copies[key]): copies.get(id(target), target) for key, target in targets.items()}
        self._inexact = {id(copies[key]) for key in inexact}
        nodes = [copies[id(node)] for node in nodes]
        self._options = options
        self._rules: list[str] = []
        self._names: dict[int, str] = {}
        for node in nodes:
            for key in ("$id", "id", "$anchor", "$defs", "definitions", "$schema"):
                node.pop(key, None)
        numbers = {target: number for number, target in enumerate(map(id, targets.values()))}
        for node in nodes:
            if "$ref" in node:
                node["$ref"] = f"#/$defs/{numbers[id(targets[id(node)])]}"

    def grammar(self) -> str:
        start = self._rule(self._root)
        lines = [
            '%llguidance {"ignore_once": true}',
            f"start: {start}",
            f"COMMA: {_regex(self._options.get('item_separator', ','))}",
            f"COLON: {_regex(self._options.get('key_separator', ':'))}",
        ]
        if whitespace := self._options.get("whitespace_pattern"):
            lines.append(f"%ignore {_regex(whitespace)}")
        return "\n".join(lines + self._rules)

    def _rule(self, node: Any) -> str:
        if id(node) not in self._names:
            self._names[id(node)] = name = f"value{len(self._names)}"
            below = self._below(node)
            if any(id(each) in self._inexact for each in below):
                self._rules.append(f"{name}: {self._spell(node, name)}")
            else:
                self._rules.append(f"{name}: {self._json(node, below)}")
        return self._names[id(node)]

    def _below(self, node: Any) -> list[Schema]:
        stack, found = [node], {}
        while stack:
            if isinstance(node := stack.pop(), dict) and id(node) not in found:
                found[id(node)] = node
                stack += [*_children(node), self._targets.get(id(node))]
        return list(found.values())

    def _standalone(self, node: Any, below: list[Schema]) -> Schema:
        referring = (each for each in below if "$ref" in each)
        definitions = {each["$ref"].rpartition("/")[2]: self._targets[id(each)] for each in referring}
        return {"allOf": [node], "$defs": definitions}

    def _json(self, node: Any, below: list[Schema]) -> str:
        return f"%json {json.dumps(self._standalone(node, below) | {'x-guidance': self._options})}"

    def _spell(self, node: Schema, name: str) -> str:
        keys, kind = node.keys() & ASSERTIONS, node.get("type")
        if keys & {"const", "enum"}:
            validator = Draft202012Validator(self._standalone(node, self._below(node)), registry=Registry())
            if values := list(filter(validator.is_valid, [node["const"]] if "const" in keys else node["enum"])):
                return " | ".join(map(_constant, values))
            raise ValueError("none of the values of a const or enum fits the keywords beside it")
        if kind is None and keys == {"$ref"}:
            return self._rule(self._targets[id(node)])
        if kind is None and (keys in ({"anyOf"}, {"oneOf"}) or (keys == {"allOf"} and len(node["allOf"]) == 1)):
            return " | ".join(map(self._rule, node[keys.pop()]))
        kinds = {kind} if isinstance(kind, str) else set(kind or ("object", "array"))
        null = ' | "null"' * ("null" in kinds)
        if "array" in kinds and keys <= {"items", "minItems", "maxItems"} and isinstance(node["items"], dict):
            return self._array(node) + null
        is_plain = keys <= {"properties", "required", "additionalProperties"}
        is_listed = set(node.get("required", ())) <= set(node.get("properties", ()))
        if "object" in kinds and is_plain and is_listed and isinstance(node.get("additionalProperties", True), bool):
            return self._object(node, name) + null
        raise ValueError(
            f"a const or enum with a number of more than 15 digits, or with a control character, cannot be enforced "
            f"under {' with '.join(sorted(keys))}; put it under plain properties, items or anyOf"
        )

    def _array(self, node: Schema) -> str:
        item, least, most = self._rule(node["items"]), node.get("minItems", 0), node.get("maxItems", math.inf)
        if least > most:
            raise ValueError(f"minItems ({least}) is greater than maxItems ({most})")
        rest = f"(COMMA {item}){{{max(least - 1, 0)},{'' if most == math.inf else most - 1}}}" if most > 1 else ""
        return f'"[" ({item} {rest}){"" if least else "?"} "]"' if most else '"[" "]"'

    def _object(self, node: Schema, name: str) -> str:
        """Only the listed properties."""
        some, may_be_empty = None, True  # The rule for one or more of the properties so far.
        for index, (key, value) in enumerate(node["properties"].items()):
            is_required = key in node.get("required", ())
            if value is False and not is_required:
                continue
            member = f"{literal(json.dumps(key, ensure_ascii=False))} COLON {self._rule(value)}"
            ways: list[str] = [f"{some} COMMA {member}", *[some] * (not is_required)] if some else []
            some = f"{name}-{index}"
            self._rules.append(f"{some}: {' | '.join(ways + [member] * may_be_empty)}")
            may_be_empty &= not is_required
        return f'"{{" {some}{"?" * may_be_empty} "}}"'


def _constant(value: Any) -> str:
    if isinstance(value, list):
        return f'"[" {" COMMA ".join(map(_constant, value))} "]"'
    if isinstance(value, dict):
        members = (f"{_constant(key)} COLON {_constant(part)}" for key, part in value.items())
        return f'"{{" {" COMMA ".join(members)} "}}"'
    return literal(json.dumps(value, ensure_ascii=False))


def _regex(pattern: str) -> str:
    return "/" + re.sub(r"\\.|/", lambda found: r"\/" if found[0] == "/" else found[0], pattern, flags=re.DOTALL) + "/"
