"""Checks of single values, for options and requests alike."""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real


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
