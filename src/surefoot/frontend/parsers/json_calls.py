"""Formats whose arguments are a JSON object: within another that has the name, or after markup that has it."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from surefoot.frontend.parsers.base import LONGEST_NAME, NAME, NAME_CHARACTERS, NUMBER, Calls, Function, ToolParser
from surefoot.frontend.parsers.reader import Reader, Reading, Sink, ignore
from surefoot.frontend.parsers.values import Inexpressible, arguments_schema, as_text

if TYPE_CHECKING:
    from surefoot.frontend.parsers.grammar import Grammar

_ARGUMENTS_KEYS = ("arguments", "parameters", "args")
_KEYS = ("name", *_ARGUMENTS_KEYS, "type", "id")
_SCALAR = re.compile(r"[\w.+-]*")
_KEY = re.compile(r"\w*")


@dataclass(frozen=True, kw_only=True)
class ObjectCalls(ToolParser):
    """`{"name": ..., "arguments": {...}}`, with its keys in any order."""

    def arguments_rule(self, grammar: "Grammar", function: Function) -> str:
        return grammar.json(arguments_schema(function), function.strict, compact=" " not in self.head)

    def _read_call(self, reader: Reader, calls: Calls, is_bare: bool, is_first: bool) -> Reading[bool]:
        if is_first and self.bracket:
            yield from reader.skip_markup(self.bracket)
        if not (yield from reader.skip_markup("{")):
            return False
        stops = tuple(filter(None, (self.opener, self.closer.strip().strip("]"))))
        # If the format has an opener, only its closer tells a call without one from JSON that shows a call.
        needs_closer = is_bare and bool(self.opener)
        written: dict[str, str] = {}
        while (key := (yield from _read_key(reader))) and (key in _KEYS or not is_bare):
            name = _text(written.get("name"))
            if is_bare and name and name not in calls.schemas:
                return False
            if key in _ARGUMENTS_KEYS and name and not needs_closer and (yield from reader.sees("{")):
                yield from stream_call(reader, calls, name, stops)
                yield from _copy_rest_of_brackets(reader, ignore, stops)
                return True
            # In any other order the call cannot be streamed, as its name must be sent first.
            pieces: list[str] = []
            if not (yield from copy_json(reader, pieces.append, stops)):
                return False
            written[key] = "".join(pieces)
            if not (yield from reader.skip_markup(",")):
                break
        if not (yield from reader.skip_markup("}")) or not (name := _text(written.get("name"))):
            return False
        given = next((written[key] for key in _ARGUMENTS_KEYS if key in written), None)
        if is_bare and (given is None or name not in calls.schemas):
            return False
        if needs_closer:
            yield from reader.space()
            if not (yield from reader.sees(self.closer.strip())):
                return False
        return _add_call(calls, name, _arguments(given))


@dataclass(frozen=True, kw_only=True)
class NamedCalls(ToolParser):
    """The head has the name, and the arguments follow it."""

    label: str = NAME  # What stands in the head in place of the name,
    name_in_label: re.Pattern[str] = re.compile("(.+)")  # and how the name is read from that.
    id_marker: str = ""  # After the name, it may lead an id of the model's own.

    @property
    def markup(self) -> Iterable[str]:
        return (*super().markup, self.id_marker)

    @property
    def example_call(self) -> str:
        return f"{self.opener}{self.head_of('NAME')}{{...}}{self.tail}{self.closer}".replace(NUMBER, "0")

    def head_of(self, name: str) -> str:
        return super().head_of(self.label.replace(NAME, name))

    def arguments_rule(self, grammar: "Grammar", function: Function) -> str:
        if not NAME_CHARACTERS.fullmatch(function.name):
            raise Inexpressible("its name has a bracket")
        return grammar.json(arguments_schema(function), function.strict)

    def _read_call(self, reader: Reader, calls: Calls, is_bare: bool, is_first: bool) -> Reading[bool]:
        label = self.name_in_label.fullmatch((yield from self._read_name(reader)))
        if not label or (is_bare and label[1] not in calls.schemas):
            return False
        if self.id_marker and (yield from reader.skip(self.id_marker)):
            yield from reader.run(NAME_CHARACTERS, LONGEST_NAME)
        is_marked = yield from self._skip_rest_of_head(reader)
        yield from reader.space()
        if (yield from reader.sees("{")):
            yield from stream_call(reader, calls, label[1], (self.tail.strip() or self.opener,))
        elif is_marked and self.tail and (yield from reader.sees(self.tail.strip())):
            _add_call(calls, label[1], "{}")
        elif is_marked and (yield from reader.sees('"')):
            pieces: list[str] = []
            yield from copy_json(reader, pieces.append)
            if not _add_call(calls, label[1], _arguments("".join(pieces))):
                return False
        else:
            return False
        yield from reader.skip_markup(self.tail, may_be_cut=True)
        return True


def _add_call(calls: Calls, name: str, arguments: str) -> bool:
    if arguments:
        calls.begin(name)
        calls.add_arguments(arguments)
        calls.end()
    return bool(arguments)


def stream_call(reader: Reader, calls: Calls, name: str, stops: tuple[str, ...]) -> Reading[None]:
    """A model may forget a brace. Its call is whole all the same, for the client to judge."""
    calls.begin(name)
    if (yield from copy_json(reader, calls.add_arguments, stops)) or (yield from reader.peek()):
        calls.end()


def copy_json(reader: Reader, sink: Sink, stops: tuple[str, ...] = ()) -> Reading[bool]:
    """One value, unchecked. False if the reply's end comes first, or one of `stops` outside a string."""
    if (first := (yield from reader.peek())) not in ('"', "{", "["):
        sink(scalar := (yield from reader.run(_SCALAR)))
        return bool(scalar)
    sink((yield from reader.character()))
    return (
        yield from _copy_rest_of_string(reader, sink) if first == '"' else _copy_rest_of_brackets(reader, sink, stops)
    )


def _copy_rest_of_brackets(reader: Reader, sink: Sink, stops: tuple[str, ...]) -> Reading[bool]:
    depth, markers = 1, ('"', "{", "}", "[", "]", *stops)
    while depth:
        if (mark := (yield from reader.copy_until(markers, sink))) is None or mark in stops:
            return False
        sink((yield from reader.character()))
        if mark == '"':
            yield from _copy_rest_of_string(reader, sink)
        else:
            depth += 1 if mark in "{[" else -1
    return True


def _copy_rest_of_string(reader: Reader, sink: Sink) -> Reading[bool]:
    while (yield from reader.copy_until(('"', "\\"), sink)) == "\\":
        sink((yield from reader.character()))
        sink((yield from reader.character()))
    sink(quote := (yield from reader.character()))
    return bool(quote)


def _read_key(reader: Reader) -> Reading[str]:
    """Up to its value. Empty if none comes."""
    if (yield from reader.skip_markup('"')):
        key = yield from reader.run(_KEY, LONGEST_NAME)
        if (yield from reader.skip_markup('" :')):
            yield from reader.space()
            return key
    return ""


def _text(written: str | None) -> str:
    """The string that this JSON spells, if it spells one."""
    try:
        value = json.loads(written or "")
        return value.encode().decode() if isinstance(value, str) else ""  # An escape may spell a lone surrogate.
    except (ValueError, RecursionError):
        return ""


def _arguments(written: str | None) -> str:
    """Empty if they are no JSON. Models also write them as a string that holds the JSON."""
    try:
        value = json.loads(written or "null") or {}
        return _text(written) if isinstance(value, str) else as_text(value)
    except (ValueError, RecursionError):
        return ""
