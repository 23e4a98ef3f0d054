"""Typed access to the fields of a checkpoint's JSON files, whatever the model's family."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any

from surefoot.checkpoint.reading import read_json
from surefoot.errors import CheckpointError


class Config:
    """A JSON object. A null field counts as absent, and a field read without a default is required.

    It notes which fields were asked for, in it and in the sections and copies that come from it.
    """

    def __init__(
        self, fields: Mapping[str, Any], file: str = "config.json", prefix: str = "", asked: set[str] | None = None
    ) -> None:
        self._given = fields
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._file = file
        self._prefix = prefix
        self.asked = set() if asked is None else asked  # As paths with dots.

    @classmethod
    def read(cls, path: Path | None) -> "Config":
        """An optional file that does not exist, given as None, has no fields."""
        return cls({}) if path is None else cls(read_json(path), str(path))

    def __contains__(self, name: str) -> bool:
        self.asked.add(self._prefix + name)
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    @property
    def fields(self) -> Mapping[str, Any]:
        """All of them, none of which this counts as asked for."""
        return self._fields

    @property
    def architecture(self) -> str:
        names = self._get("architectures", ..., 'a list such as ["LlamaForCausalLM"]', _is_list_of_names)
        return str(names[0])

    def integer(self, name: str, default: int | EllipsisType = ..., *, minimum: int = 1) -> int:
        expected = f"a whole number of at least {minimum}"
        return int(self._get(name, default, expected, lambda value: _is_whole(value) and value >= minimum))

    def number(self, name: str, default: float | EllipsisType = ..., *, allow_zero: bool = False) -> float:
        def is_valid(value: Any) -> bool:
            return _is_finite(value) and (value >= 0 if allow_zero else value > 0)

        return float(self._get(name, default, "a number of at least 0" if allow_zero else "a number above 0", is_valid))

    def flag(self, name: str, default: bool | EllipsisType = ...) -> bool:
        return bool(self._get(name, default, "true or false", lambda value: isinstance(value, bool)))

    def text(self, name: str, default: str | EllipsisType = ...) -> str:
        return str(self._get(name, default, "a string", lambda value: isinstance(value, str)))

    def section(self, name: str) -> "Config":
        """A nested object, empty if it is absent."""
        fields = self._get(name, {}, "an object", lambda value: isinstance(value, dict))
        self.asked.add(f"{self._prefix}{name}.")
        return Config(fields, self._file, f"{self._prefix}{name}.", self.asked)

    def unreported(self, name: str) -> "Config":
        """A section whose fields `unread` leaves out."""
        fields = self._get(name, {}, "an object", lambda value: isinstance(value, dict))
        return Config(fields, self._file, f"{self._prefix}{name}.")

    def token_ids(self, name: str) -> list[int]:
        """One id or a list of them, empty if the field is absent."""

        def is_valid(value: Any) -> bool:
            return all(_is_whole(item) and item >= 0 for item in _as_list(value))

        return [int(item) for item in _as_list(self._get(name, [], "a token id or a list of them", is_valid))]

    def integers(self, name: str, *, minimum: int) -> list[int]:
        def is_valid(value: Any) -> bool:
            return isinstance(value, list) and bool(value) and all(_is_whole(n) and n >= minimum for n in value)

        return [int(n) for n in self._get(name, ..., f"a list of whole numbers of at least {minimum}", is_valid)]

    def numbers(self, name: str) -> tuple[float, ...]:
        def is_valid(value: Any) -> bool:
            return isinstance(value, list) and all(_is_finite(number) and number > 0 for number in value)

        return tuple(map(float, self._get(name, ..., "a list of numbers above 0", is_valid)))

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config({**self._given, **defaults, **self._fields}, self._file, self._prefix, self.asked)

    def with_nullable(self, name: str, default: object) -> "Config":
        """For the few fields where null means none, and only an absent one takes the default."""
        return self if name in self._given else self.with_defaults({name: default})

    def without(self, *names: str) -> "Config":
        """The caller reads these itself, or knows that they do nothing in its family."""
        self.asked.update(self._prefix + name for name in names)
        return Config({**self._given, **dict.fromkeys(names)}, self._file, self._prefix, self.asked)

    def unread(self) -> Iterator[str]:
        """The fields that nobody has asked for, also in the sections that were opened."""
        for name, value in self._fields.items():
            if self._prefix + name not in self.asked:
                yield self._prefix + name
            elif isinstance(value, dict) and f"{self._prefix}{name}." in self.asked:
                yield from self.section(name).unread()

    def text_model(self) -> "Config":
        """The fields of the language model, which a multimodal config nests."""
        return self.section("text_config") or self

    def require(self, name: str, *supported: object) -> None:
        """For an option that changes the arithmetic. It may be absent."""
        if name in self and self._fields[name] not in supported:
            raise self.error(
                name, f"but only {' or '.join(map(json.dumps, supported))} is supported. Use another model."
            )

    def refuse(self, name: str) -> None:
        if self.raw(name):
            raise self.error(name, "which is not supported. Use another model.")

    def spelling(self, *names: str) -> str:
        """The first of a field's names that the file uses, or else the last. In transformers an alias wins."""
        given = [name for name in names if name in self]
        return given[0] if given else names[-1]

    def layer_kinds(self, name: str, allowed: Sequence[str], default: list[str]) -> list[str]:
        """A list with a kind for each layer, as `default` is."""
        kinds = self.raw(name) or default
        if not isinstance(kinds, list) or len(kinds) != len(default):
            raise self.error(name, f"but it must list a kind for each of the {len(default)} layers. Fix the file.")
        if any(kind not in allowed for kind in kinds):
            raise self.error(name, f"but only {' and '.join(allowed)} layers are supported. Use another model.")
        return kinds

    def raw(self, name: str) -> object:
        """The field as JSON gave it, or None, for a field that has several forms."""
        return self._fields[name] if name in self else None

    def error(self, name: str, problem: str) -> CheckpointError:
        """An error that names the file, the field and its value. `problem` finishes the sentence."""
        value = json.dumps(self._fields[name]) if name in self else "missing"
        shown = value if len(value) <= 60 else f"{value[:57]}..."
        return CheckpointError(f"In {self._file}, {self._prefix}{name} is {shown}, {problem}")

    def _get(self, name: str, default: object, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        if name not in self and default is not ...:
            return default
        if name not in self or not is_valid(self._fields[name]):
            raise self.error(name, f"but it must be {expected}. Fix the file or download it again.")
        return self._fields[name]


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_whole(value: Any) -> bool:
    return _is_finite(value) and value == int(value)


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(name, str) for name in value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
