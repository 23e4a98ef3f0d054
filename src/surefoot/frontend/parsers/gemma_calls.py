"""Calls of the form `call:NAME{city:<|"|>Oslo<|"|>,days:2}`: JSON with bare keys, and strings that have no escapes."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from surefoot.frontend.parsers.base import LONGEST_NAME, NAME_CHARACTERS, Calls, Function, ToolParser
from surefoot.frontend.parsers.reader import Reader, Reading, Sink
from surefoot.frontend.parsers.values import (
    ANY_KIND,
    SPACES,
    Inexpressible,
    Parameters,
    Variant,
    arguments_schema,
    as_json,
    as_text,
)
from surefoot.structured_output.lark import literal

if TYPE_CHECKING:
    from surefoot.frontend.parsers.grammar import Grammar

_KEY_CHARACTERS = re.compile(r'[^:{}"<\n]*')
_BARE_KEY = r'[^\x00-\x20\s:{}"<),](?:[^\x00-\x1f:{}"<]{0,126}[^\x00-\x20\s:{}"<])?'  # In Python and in a grammar.
_CLOSERS = {"{": "}", "[": "]", "(": ")"}  # A model may put its arguments in parentheses.
_DEEPEST = 6  # A schema may refer to itself, so values below this are held to it in JSON.
_MOST_COUNTED = 1000  # Items of an array.


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(ToolParser):
    quote: str

    @property
    def markup(self) -> Iterable[str]:
        return (*super().markup, self.quote)

    def arguments_rule(self, grammar: "Grammar", function: Function) -> str:
        if not NAME_CHARACTERS.fullmatch(function.name):
            raise Inexpressible("its name has a character of the markup")
        parameters = Parameters(arguments_schema(function))
        return _Rules(grammar, parameters, self.quote, function.strict).members(parameters, 0)

    def _read_call(self, reader: Reader, calls: Calls, is_bare: bool, is_first: bool) -> Reading[bool]:
        yield from reader.space()
        if not (yield from reader.skip_any(["call:", ":"])):  # Some models leave the word out.
            return False
        yield from reader.space()
        name = yield from reader.run(NAME_CHARACTERS, LONGEST_NAME)
        if not name or not (bracket := (yield from reader.skip_any("{("))):
            return False
        yield from reader.space()
        key = None
        if not (yield from reader.sees(_CLOSERS[bracket])) and (key := (yield from self._read_key(reader))) is None:
            return False
        calls.begin(name)
        if (yield from self._read_arguments(reader, calls, name, bracket, key)):
            calls.end()
        return True

    def _read_arguments(self, reader: Reader, calls: Calls, name: str, bracket: str, key: str | None) -> Reading[bool]:
        """From the value of the first `key`. A call that is cut off is left as unfinished JSON."""
        parameters = Parameters({} if calls.is_enforced else calls.schemas.get(name, {}))
        emit, closers, separator = calls.add_arguments, [_CLOSERS[bracket]], ""
        emit("{")
        while closers:
            if key is None:
                yield from reader.space()
                if (yield from reader.skip(",")):
                    continue
                # A model may forget the last brackets.
                if (yield from reader.skip(closers[-1])) or (yield from reader.sees(self.closer)):
                    emit("]" if closers.pop() == "]" else "}")
                    separator = ", "
                    continue
                if closers[-1] != "]" and (key := (yield from self._read_key(reader))) is None:
                    return False
            kinds = parameters.kinds(key) if key is not None and len(closers) == 1 else None
            emit(separator if key is None else f"{separator}{as_text(key)}: ")
            key, separator = None, ", "
            yield from reader.space()
            if opened := (yield from reader.skip_any("{[")):
                emit(opened)
                closers.append(_CLOSERS[opened])
                separator = ""
            elif not (yield from self._read_scalar(reader, emit, kinds or ANY_KIND, closers[-1])):
                return False
        return True

    def _read_key(self, reader: Reader) -> Reading[str | None]:
        """With its colon. None if there is none."""
        if (yield from reader.skip(self.quote)):
            key, _ = yield from reader.text_until(self.quote)
            yield from reader.skip(self.quote)
        elif (yield from reader.skip('"')):
            key = yield from _read_json_string(reader)
        elif not (key := (yield from reader.run(_KEY_CHARACTERS, LONGEST_NAME)).strip(SPACES)):
            return None
        return key if (yield from reader.skip_markup(":")) else None

    def _read_scalar(self, reader: Reader, emit: Sink, kinds: frozenset[str], closer: str) -> Reading[bool]:
        """A schema overrules the quotes on a value's kind."""
        if (yield from reader.skip('"')):
            text = yield from _read_json_string(reader)
            emit(as_text(text) if (is_whole := bool((yield from reader.peek()))) else "")
            return is_whole
        if not (yield from reader.skip(self.quote)):
            text, end = yield from reader.text_until(",", closer, self.closer)
            if end:
                emit(as_json(text.strip(SPACES), kinds | {"null"}))
            return bool(end)
        if "string" in kinds:  # It is streamed, as it may be a whole file.
            emit('"')
            end = yield from reader.copy_until((self.quote,), lambda text: emit(as_text(text)[1:-1]))
            rest = '"'
        else:
            text, end = yield from reader.text_until(self.quote)
            rest = as_json(text, kinds)
        if end:
            emit(rest)
        return (yield from reader.skip(self.quote))


def _read_json_string(reader: Reader) -> Reading[str]:
    """From after its first quote. One that JSON cannot read stays as it was written."""
    pieces: list[str] = []
    while (yield from reader.copy_until(('"', "\\"), pieces.append)) == "\\":
        pieces.append((yield from reader.character()) + (yield from reader.character()))
    yield from reader.skip('"')
    with suppress(ValueError):
        as_text(text := json.loads(f'"{"".join(pieces)}"', strict=False))
        return str(text)
    return "".join(pieces)


class _Rules:
    """What the format cannot be held to, such as a string with a pattern, is written in JSON."""

    def __init__(self, grammar: "Grammar", parameters: Parameters, quote: str, is_strict: bool) -> None:
        self._grammar = grammar
        self._parameters = parameters
        self._quote = quote
        self._is_strict = is_strict
        self._made: dict[tuple[int, int], str] = {}  # By a part of the schema, and its depth.

    def members(self, fields: Parameters, depth: int) -> str:
        """In the order of the alphabet, as the template shows them and writes earlier calls."""
        grammar, members = self._grammar, sorted(fields.members(), key=lambda member: member[0].lower())

        def member(keys: str, schema: Any) -> str:
            return grammar.rule(f"{grammar.ending_in(keys, ':')} {self._value(schema, depth + 1)}")

        listed = [
            (member(literal(key if re.fullmatch(_BARE_KEY, key) else literal(key)), fields.of(key)), is_required)
            for key, is_required in members
        ]
        other = None
        if fields.others is not False:
            other = member(grammar.other_keys([key for key, _ in members], _BARE_KEY), fields.others)
        return grammar.separated(listed, other, ",")

    def _value(self, schema: Any, depth: int) -> str:
        if (id(schema), depth) not in self._made:
            variants = self._parameters.variants(schema) if depth <= _DEEPEST else None
            options = (
                [self._own(variant, depth) or self._json(variant.schema) for variant in variants]
                if variants
                else [self._json(schema)]
            )
            self._made[id(schema), depth] = self._grammar.rule(" | ".join(options))
        return self._made[id(schema), depth]

    def _json(self, schema: Any) -> str:
        return self._grammar.json(self._parameters.standalone(schema), self._is_strict, compact=True)

    def _own(self, variant: Variant, depth: int) -> str | None:
        keywords = variant.schema.keys() - {"type"}
        if variant.kind == "string":
            return self._string(variant)
        if variant.kind == "array" and keywords <= {"items", "minItems", "maxItems"}:
            return self._array(variant, depth)
        if variant.kind == "object" and keywords <= {"properties", "required", "additionalProperties"}:
            with suppress(Inexpressible):
                return f'"{{" {self.members(Parameters(variant.schema), depth)} "}}"'
        return None

    def _string(self, variant: Variant) -> str | None:
        grammar, quote = self._grammar, self._quote
        if "enum" in variant.schema:
            if any(quote in value for value in variant.schema["enum"]):
                return None
        elif not variant.is_free_text:
            return None
        return f"{grammar.markup(quote)} {grammar.ending_in(grammar.unescaped(variant, quote), quote)}"

    def _array(self, variant: Variant, depth: int) -> str | None:
        items, fewest, most = (
            variant.schema.get("items", True),
            variant.schema.get("minItems", 0),
            variant.schema.get("maxItems"),
        )
        counts = [fewest] if most is None else [fewest, most]
        if not all(type(count) is int and 0 <= count <= _MOST_COUNTED for count in counts) or counts != sorted(counts):
            return None
        if most == 0 or not (items is True or isinstance(items, dict)):
            return None
        item = self._value(items, depth + 1)
        more = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        rest = "" if most == 1 else f'("," {item}){more}'
        return f'"[" ({item} {rest}){"?" * (fewest == 0)} "]"'
