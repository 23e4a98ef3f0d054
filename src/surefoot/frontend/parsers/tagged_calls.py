"""Formats in which each argument stands between tags, and a string is written as it is, without quotes or escapes."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from surefoot.frontend.parsers.base import NAME, NAME_CHARACTERS, Calls, Function, ToolParser
from surefoot.frontend.parsers.json_calls import copy_json
from surefoot.frontend.parsers.reader import Reader, Reading, Sink, ignore
from surefoot.frontend.parsers.values import (
    ANY_KIND,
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

_STRING = frozenset({"string"})
_FIRST_CHARACTERS = {"array": "[(", "object": "{"}  # Of a value that is read as one of that kind.
_KEY_CHARACTERS = re.compile(r"[^<>\n]*")


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(ToolParser):
    """Each argument is `key_opener KEY key_closer attribute value_opener VALUE value_closer gap`."""

    key_opener: str
    key_closer: str
    attribute: str = ""  # Its braces stand for the name of the value's kind.
    kind_names: Mapping[str, str] = field(default_factory=dict)  # If there are none, only the schema tells the kind.
    value_opener: str = ""
    value_closer: str
    gap: str = ""
    may_leave_open: bool = False  # Its models sometimes forget the value's closer.
    escapes: bool = False  # Names and keys have `&amp;` and `&quot;`.

    @property
    def markup(self) -> Iterable[str]:
        return (*super().markup, self.key_opener, self.key_closer, self.value_opener, self.value_closer)

    def head_of(self, name: str) -> str:
        return super().head_of(self._escaped(name))

    def arguments_rule(self, grammar: "Grammar", function: Function) -> str:
        parameters = Parameters(arguments_schema(function))
        members = parameters.members()
        keys = [self._escaped(key) for key, _ in members]
        if not NAME_CHARACTERS.fullmatch(function.name) or not all(map(self._can_be_key, keys)):
            raise Inexpressible("its name or that of a parameter has a character of the markup")

        def argument(keys: str, schema: Any) -> str:
            opening = f"{grammar.rule(grammar.markup(self.key_opener))} {grammar.ending_in(keys, self.key_closer)}"
            return grammar.rule(f"{opening} {self._value_rule(grammar, function, parameters, schema)}")

        rules = [
            argument(literal(written), parameters.of(key)) + "?" * (not is_required)
            for written, (key, is_required) in zip(keys, members, strict=True)
        ]
        if parameters.others is not False:
            rules.append(argument(grammar.other_keys(keys), parameters.others) + "*")
        return " ".join(rules)

    def _can_be_key(self, key: str) -> bool:
        return bool(_KEY_CHARACTERS.fullmatch(key)) and self.key_closer not in key and key == key.strip() != ""

    def _value_rule(self, grammar: "Grammar", function: Function, parameters: Parameters, schema: Any) -> str:
        def opened(kinds: Iterable[str], rule: str) -> str:
            attributes = sorted({self.attribute.format(self.kind_names.get(kind)) for kind in kinds})
            return f"({' | '.join(grammar.markup(each + self.value_opener) for each in attributes)}) {rule}"

        def in_json(part: Any) -> str:
            return f"{grammar.json(parameters.standalone(part), function.strict)} {grammar.markup(self.value_closer)}"

        if (variants := self._unquoted_variants(parameters, schema)) is None:
            kinds = parameters.kinds_of(schema)
            options = [opened(kinds - _STRING or {"object"}, in_json(schema))]
        else:
            options = []
            for variant in variants:
                if text := self._text_rule(grammar, variant, {each.kind for each in variants}):
                    options.append(opened([variant.kind], grammar.ending_in(text, self.value_closer)))
                else:
                    options.append(opened([variant.kind], in_json(variant.schema)))
        return grammar.rule(f"({' | '.join(options)}) {grammar.markup(self.gap)}")

    def _text_rule(self, grammar: "Grammar", variant: Variant, kinds: Iterable[str]) -> str | None:
        """A terminal for the value. The lexer never backs up, so what may begin as a string does must be one."""
        if variant.kind in ("null", "boolean"):
            values = variant.schema.get("enum", [None] if variant.kind == "null" else [True, False])
            spellings = (as_text,) if self.kind_names else (as_text, repr)
            return " | ".join(literal(spell(value)) for value in values for spell in spellings)
        if variant.kind != "string":
            return None
        text = grammar.unescaped(variant, self.value_closer)
        if "enum" in variant.schema:
            return text
        if not self.kind_names and (first := "".join(_FIRST_CHARACTERS.get(kind, "") for kind in sorted(kinds))):
            text += rf" & ~/(?s:[ \t\r\n]*[{re.escape(first)}].*)/"
        return text

    def _unquoted_variants(self, parameters: Parameters, schema: Any) -> list[Variant] | None:
        """None if a grammar can hold the value to its schema only in JSON, where a string has quotes."""
        if (variants := parameters.variants(schema)) is None:
            return None
        kinds = _STRING if self.kind_names else {variant.kind for variant in variants}
        # Text that looks like a number or a boolean is read as one, whatever their schema says.
        is_ambiguous = any(
            variant.kind in kinds - {"string", "null", *_FIRST_CHARACTERS} and _is_bound(variant)
            for variant in variants
        )
        for variant in variants:
            if variant.kind != "string":
                continue
            if "enum" in variant.schema:
                if not all(self._reads_back(value, kinds) for value in variant.schema["enum"]):
                    return None
            elif is_ambiguous or not variant.is_free_text:
                return None
        return variants

    def _reads_back(self, text: str, kinds: Collection[str]) -> bool:
        first = tuple("".join(_FIRST_CHARACTERS.get(kind, "") for kind in kinds))
        if self.value_closer in text or text.startswith(first):
            return False
        return kinds == _STRING or as_json(text, kinds)[0] == '"'

    def _read_call(self, reader: Reader, calls: Calls, is_bare: bool, is_first: bool) -> Reading[bool]:
        name = self._unescaped((yield from self._read_name(reader)))
        if not name or not (yield from self._skip_rest_of_head(reader)):
            return False
        yield from reader.space()
        # Prose may show a head, or only the tags around a word.
        has_keys, is_offered = (yield from reader.sees(self.key_opener)), name in calls.schemas
        if not (has_keys or (yield from reader.sees(self._end))):
            return False
        if not is_offered and (is_bare or (not has_keys and not self.head.replace(NAME, "").strip())):
            return False
        calls.begin(name)
        calls.add_arguments("{")
        if (yield from self._read_arguments(reader, calls, name)):
            calls.add_arguments("}")
            calls.end()
            yield from reader.skip_markup(self.tail, may_be_cut=True)
        return True

    @property
    def _end(self) -> str:
        """What follows the last argument."""
        return (self.tail or self.closer).strip()

    def _read_arguments(self, reader: Reader, calls: Calls, name: str) -> Reading[bool]:
        """A call that is cut off is left as unfinished JSON, so that no client runs it with half of its arguments."""
        schema = calls.schemas.get(name, {})
        parameters = Parameters(arguments_schema(Function(name, schema, False)) if calls.is_enforced else schema)
        unwritten, separator = set(parameters.listed), ""
        markers = (self.key_opener, self._end, self.closer.strip())
        key = None  # If the end of the last value has already read it.
        while key is not None or (yield from reader.copy_until(markers, ignore)) == self.key_opener:
            if key is None:
                yield from reader.skip(self.key_opener)
                key = (yield from reader.text_until(self.key_closer))[0]
            key = self._unescaped(key.strip())
            if not (yield from reader.skip(self.key_closer)):
                return False
            unwritten.discard(key)
            calls.add_arguments(f"{separator}{as_text(key)}: ")
            separator, is_string = ", ", (yield from self._read_attribute(reader))
            if calls.is_enforced:
                yield from self._read_enforced_value(reader, calls, parameters, key, is_string)
                key = None
            else:
                key = yield from self._read_value(reader, calls, parameters.kinds(key), is_string, unwritten)
        return bool((yield from reader.peek()))

    def _read_attribute(self, reader: Reader) -> Reading[bool | None]:
        """Up to the value. Whether the markup calls it a string, if it says."""
        if not self.value_opener.strip():
            yield from reader.skip(self.value_opener)
            return None
        attribute, _ = yield from reader.text_until(self.value_opener)
        yield from reader.skip(self.value_opener)
        named = re.search(r'"(\w+)"', attribute) if self.kind_names else None
        return named[1] == self.kind_names["string"] if named else None

    def _read_value(
        self, reader: Reader, calls: Calls, kinds: frozenset[str] | None, is_string: bool | None, unwritten: set[str]
    ) -> Reading[str | None]:
        """Returns the next key, if that is what ended the value. A schema overrules the markup on a value's kind."""
        if is_string and (kinds is None or "string" in kinds):
            kinds = _STRING
        value = _Value(calls, kinds or (_STRING if is_string is None else ANY_KIND), is_quoted=is_string is False)
        closer = self.value_closer.strip()
        left_open = (f"\n{self.key_opener}", f"\n{self._end}") if self.may_leave_open else ()
        # A tag ends the value only if the markup goes on after it, as a value may speak of tags.
        while marker := (yield from reader.copy_until((self.value_closer, closer, *left_open), value.add)):
            passed, next_key = (yield from reader.skip_any([marker])), None
            if marker.endswith(closer):
                passed += yield from reader.space()
                ends = (yield from reader.sees_start(self.key_opener)) or (yield from reader.sees_start(self._end))
                ends = ends or (yield from reader.sees(self.closer.strip()))
            elif marker.endswith(self.key_opener):
                next_key = yield from reader.run(_KEY_CHARACTERS)
                passed += next_key
                ends = next_key in unwritten and (yield from reader.sees(self.key_closer))
            else:
                passed += yield from reader.space()
                ends = yield from reader.sees(self.closer.strip())
            if ends:
                value.end()
                return next_key
            if passed.endswith("\n") and self.value_closer.startswith("\n") and (yield from reader.sees(closer)):
                passed = passed[:-1]  # That line break is the next closer's.
            value.add(passed)
        return None

    def _read_enforced_value(
        self, reader: Reader, calls: Calls, parameters: Parameters, key: str, is_string: bool | None
    ) -> Reading[None]:
        variants = self._unquoted_variants(parameters, parameters.of(key))
        kinds = _STRING if is_string else frozenset(variant.kind for variant in variants or ())
        first = yield from reader.peek()
        is_bracketed = bool(first) and any(first in _FIRST_CHARACTERS.get(kind, "") for kind in kinds)
        if variants is None or is_string is False or is_bracketed:
            yield from copy_json(reader, calls.add_arguments)  # Its strings may hold the closer.
        else:
            value = _Value(calls, kinds, is_quoted=False)
            if (yield from reader.copy_until((self.value_closer,), value.add)):
                value.end()

    def _escaped(self, text: str) -> str:
        return text.replace("&", "&amp;").replace('"', "&quot;") if self.escapes else text

    def _unescaped(self, text: str) -> str:
        return text.replace("&quot;", '"').replace("&amp;", "&") if self.escapes else text


class _Value:
    """A string, such as a whole file, is streamed. Of any other value, only all of its text tells the kind."""

    def __init__(self, calls: Calls, kinds: frozenset[str], is_quoted: bool) -> None:
        self._emit: Sink = calls.add_arguments
        self._kinds = kinds
        self._is_quoted = is_quoted
        self._pieces: list[str] | None = None if kinds == _STRING and not is_quoted else []
        if self._pieces is None:
            self._emit('"')

    def add(self, text: str) -> None:
        if self._pieces is None:
            self._emit(as_text(text)[1:-1])
        else:
            self._pieces.append(text)

    def end(self) -> None:
        self._emit('"' if self._pieces is None else as_json("".join(self._pieces), self._kinds, self._is_quoted))


def _is_bound(variant: Variant) -> bool:
    return variant.schema.keys() != {"type"}
