"""Checks of the values that users give, for options and requests alike."""

import difflib
import json
import math
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from surefoot.errors import ConfigError

MAX_NESTING = 64  # Of JSON, wherever a user gives it.
# The values of the options that a target and its drafter each have.
QUANTIZATIONS = ("none", "int8", "int4", "fp8")  # fp8 only states what the checkpoint is.
ATTENTION_BACKENDS = ("native", "torch")
RESERVED_TEMPLATE_VARIABLES = ("messages", "add_generation_prompt", "continue_final_message", "chat_template")


@dataclass(frozen=True)
class Checks:
    """Each method returns the value as a plain Python one, or raises `error(message, name)`."""

    error: Callable[[str, str], Exception]

    def refuse(self, name: str, value: object, wanted: str) -> Exception:
        shown = "a huge integer" if isinstance(value, int) and value.bit_length() > 256 else reprlib.repr(value)
        return self.error(f"{name} must be {wanted}, not {shown}.", name)

    def integer(self, name: str, value: object, least: int, most: int | None = None) -> int:
        number = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
        if number is not None and least <= number and (most is None or number <= most):
            return number
        bounds = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise self.refuse(name, value, f"an integer {bounds}")

    def number(self, name: str, value: object, least: float, most: float, *, above_least: bool = False) -> float:
        try:
            number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
        except OverflowError:
            number = math.nan
        if least <= number <= most and not (above_least and number == least):
            return number
        bounds = f"above {least:g} and at most {most:g}" if above_least else f"from {least:g} to {most:g}"
        raise self.refuse(name, value, f"a number {bounds}")

    def flag(self, name: str, value: object) -> bool:
        if isinstance(value, bool):
            return value
        raise self.refuse(name, value, "true or false")

    def text(self, name: str, value: object) -> str:
        if isinstance(value, str) and value:
            return value
        raise self.refuse(name, value, "a string that is not empty")

    def name(self, name: str, value: object) -> str:
        """A text or a path."""
        return self.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)

    def choice(self, name: str, value: object, allowed: Sequence[str]) -> str:
        """Ignores case."""
        for option in allowed:
            if isinstance(value, str) and value.lower() == option.lower():
                return option
        raise self.refuse(name, value, f"one of {', '.join(allowed)}")

    def items(self, name: str, value: object, most: int) -> list[object]:
        if isinstance(value, list | tuple | set | frozenset | range) and len(value) <= most:
            return list(value)
        raise self.refuse(name, value, f"a list of at most {most:,} items")

    def known(self, kind: str, given: Iterable[str], allowed: Sequence[str]) -> None:
        for name in given:
            if name not in allowed:
                near = difflib.get_close_matches(str(name), allowed, 1)
                guess = f" Did you mean {near[0]}?" if near else ""
                raise self.error(f"The {kind} {name!r} is not supported.{guess} Allowed: {', '.join(allowed)}.", name)

    def json_object(self, name: str, value: object, keys: Sequence[str]) -> dict[str, Any]:
        """From a mapping or its JSON. A key whose value is None is left out."""
        wanted = f"object with some of the keys {', '.join(keys)}"
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError) as error:
                raise self.error(f"{name} is not valid JSON ({error}). Give an {wanted}.", name) from None
        if not isinstance(value, Mapping):
            raise self.refuse(name, value, f"a JSON {wanted}")
        self.known(f"{name} key", value, keys)
        return {key: item for key, item in value.items() if item is not None}


OPTION_CHECKS = Checks(lambda message, _name: ConfigError(message))


def json_levels(value: object) -> Iterator[list[object]]:
    """`value`, then the keys and values in it, then those in them. Integers are left out: long lists are token ids.

    Past MAX_NESTING lists and objects it raises RecursionError, as the parser does much deeper. A level is gathered
    only when it is asked for, so the caller can stop at a Python object that holds the same part many times.
    """
    level, depth = [value], 0
    while level:
        yield level
        nests = [part for part in level if isinstance(part, (dict, list, tuple))]
        if nests and depth == MAX_NESTING:
            raise RecursionError
        contents = ((*nest, *nest.values()) if isinstance(nest, dict) else nest for nest in nests)
        level, depth = [item for items in contents for item in items if type(item) is not int], depth + 1
