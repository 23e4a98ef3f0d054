"""Makes the branches of a `oneOf` exclude each other. A grammar can only offer them all, as for `anyOf`."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import combinations
from typing import Any, NamedTuple

Schema = dict[str, Any]

_DEPTH = 4  # Of the search for a property that tells two objects apart.
_KINDS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_ALL_KINDS = frozenset({*_KINDS.values(), "integer", "number"})  # Here a "number" has a fraction.
_CONTEXT = ("type", "const", "enum", "required", "properties", "patternProperties", "additionalProperties")


class Addition(NamedTuple):
    """A schema that must hold beside `node`."""

    node: Schema
    schema: Schema


class _Shape:
    """What is sure of every value that fits all of some schemas."""

    def __init__(self, schemas: tuple[Any, ...], targets: Mapping[int, Any]) -> None:
        self.schemas = schemas
        self.kinds = _ALL_KINDS
        self.values: frozenset[tuple[str, object]] | None = None  # With their kinds, if it lists them.
        found: dict[int, Schema] = {}
        stack = list(schemas[::-1])
        while stack:
            if (node := stack.pop()) is False:
                self.kinds = frozenset()
            elif isinstance(node, dict) and id(node) not in found:
                found[id(node)] = node
                stack += [*node.get("allOf", ()), targets.get(id(node))]
                self._narrow(node)
        self._nodes = list(found.values())
        self.required = dict.fromkeys(name for node in self._nodes for name in node.get("required", ()))
        self.listed = dict.fromkeys(name for node in self._nodes for name in node.get("properties", ()))
        self.choices = [node[key] for node in self._nodes for key in ("anyOf", "oneOf") if key in node]

    def _narrow(self, node: Schema) -> None:
        if named := node.get("type"):
            kinds = {named} if isinstance(named, str) else set(named)
            self.kinds &= kinds | {"integer"} if "number" in kinds else kinds
        if "const" in node or "enum" in node:
            values = frozenset(map(_comparable, [node["const"]] if "const" in node else node["enum"]))
            self.values = values if self.values is None else self.values & values
            self.kinds &= {kind for kind, _ in self.values}

    def at(self, key: str) -> Iterator[Any]:
        for node in self._nodes:
            if key in node.get("properties", ()):
                yield node["properties"][key]
            elif "additionalProperties" in node and not node.get("patternProperties"):
                yield node["additionalProperties"]


def _comparable(value: Any) -> tuple[str, object]:
    """All lists count as equal, and so do all objects."""
    if type(value) in (int, float):
        return "number" if value % 1 else "integer", Decimal(repr(value))
    return _KINDS[type(value)], None if isinstance(value, list | dict) else value


class Separator:
    """It reasons from the schema as it was given, so add nothing before every `oneOf` has been asked about."""

    def __init__(self, targets: Mapping[int, Any]) -> None:
        """`targets` has what each `$ref` refers to, by the id of its schema."""
        self._targets = targets
        self._shapes: dict[tuple[int, ...], _Shape] = {}

    def additions(self, node: Schema) -> list[Addition] | None:
        """With them, a value that fits one branch fits no other. None if there is no telling two branches apart."""
        context = {key: node[key] for key in _CONTEXT if key in node}
        shapes = [self._shape(branch, context) for branch in node["oneOf"]]
        values = [value for shape in shapes for value in shape.values or ()]
        if all(shape.values for shape in shapes) and len(set(values)) == len(values):
            return []  # An enum with titles, which may be too long to take in pairs.
        found: dict[tuple[int, str], Addition] = {}
        for pair in combinations(shapes, 2):
            if not self._are_apart(*pair, _DEPTH):
                for own, other in (pair, pair[::-1]):
                    if (addition := self._excluding(own, other)) is None:
                        return None
                    found[id(addition.node), repr(addition.schema)] = addition
        return list(found.values())

    def _shape(self, *schemas: Any) -> _Shape:
        if (key := tuple(map(id, schemas))) not in self._shapes:
            self._shapes[key] = _Shape(schemas, self._targets)
        return self._shapes[key]

    def _are_apart(self, one: _Shape, other: _Shape, depth: int) -> bool:
        shared = one.kinds & other.kinds
        if one.values is not None and other.values is not None:
            shared &= {kind for kind, _ in one.values & other.values}
        if not shared or not depth:
            return not shared
        if shared == {"object"} and any(self._differ(key, one, other, depth) for key in one.required | other.required):
            return True
        return any(
            all(self._are_apart(self._shape(branch), rest, depth - 1) for branch in branches)
            for split, rest in ((one, other), (other, one))
            for branches in split.choices
        )

    def _differ(self, key: str, one: _Shape, other: _Shape, depth: int = _DEPTH) -> bool:
        return self._are_apart(self._shape(*one.at(key)), self._shape(*other.at(key)), depth - 1)

    def _excluding(self, own: _Shape, other: _Shape) -> Addition | None:
        """One key to write or to leave out, chosen so as to lose the fewest valid objects."""
        if "object" not in own.kinds & other.kinds or not isinstance(branch := own.schemas[0], dict):
            return None
        # llguidance cannot add to a reference that is recursive, so what loses little is added to its target.
        target = found if isinstance(found := self._targets.get(id(branch)), dict) else branch
        differing = [
            key
            for key in own.required | own.listed
            if self._differ(key, own, other) and self._shape(*own.at(key)).kinds
        ]
        tags = [key for key in differing if key in own.required or len(self._shape(*own.at(key)).values or ()) == 1]
        theirs = [key for key in other.required if key not in own.required]
        for node, keys, must_have in (
            (target, tags, True),
            (target, [key for key in theirs if key not in own.listed], False),
            (branch, theirs, False),
            (branch, differing, True),
        ):
            if keys:
                rule = {"required": keys[:1]} if must_have else {"properties": {keys[0]: False}}
                return Addition(node, {"type": "object", **rule})
        return None
