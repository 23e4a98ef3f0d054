"""What a request's reply must look like."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from surefoot.engine.checks import Checks
from surefoot.errors import RequestError

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_SCHEMA_DEPTH = 64

PARAM = "structured_outputs"
_check = Checks(lambda message, _: RequestError(message, PARAM))


class GrammarSource(NamedTuple):
    kind: str  # The name of the field.
    text: str  # JSON, unless it is a regex or a grammar.


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Give exactly one field. They mean what they do in vLLM; see docs/structured-output.md."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        grammar_source(self)


def grammar_source(params: StructuredOutputsParams) -> GrammarSource:
    """Checks all that can be checked without compiling it."""
    given = {field.name: value for field in fields(params) if (value := getattr(params, field.name)) is not None}
    if not _check.flag(f"{PARAM}.json_object", given.get("json_object", False)):
        given.pop("json_object", None)
    if len(given) != 1:
        raise RequestError(
            f"{PARAM} has {' and '.join(given) or 'no constraint'}. "
            f"Give exactly one of {', '.join(field.name for field in fields(params))}.",
            PARAM,
        )
    ((kind, value),) = given.items()
    name = f"{PARAM}.{kind}"
    match kind:
        case "json_object":
            return GrammarSource("json", '{"type":"object"}')
        case "regex" | "grammar":
            text = _check.text(name, value)
        case "choice":
            if not (choices := _check.items(name, value, MAX_GRAMMAR_CHARACTERS)):
                raise _check.refuse(name, value, "a list of at least one string")
            text = _as_json(name, [_check.text(f"Each of {name}", choice) for choice in choices])
        case _:
            text = _as_json(name, _json_object(name, value))
    _check_length(name, len(text))
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{name} holds a lone surrogate. Send valid Unicode.", PARAM) from None
    return GrammarSource(kind, text)


def _json_object(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, str):
        _check_length(name, len(value))
        try:
            value = json.loads(value)
        except RecursionError:
            raise _too_deep(name) from None
        except ValueError as error:
            raise RequestError(f"{name} is not valid JSON ({error}). Give an object.", PARAM) from None
    if not isinstance(value, Mapping):
        raise _check.refuse(name, value, "a JSON object, or a string that holds one")
    return dict(value)


def _as_json(name: str, value: object) -> str:
    # Measured first, level by level, as a Python object may hold itself, or the same part many times.
    level, least_length = [value], 0
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        below: list[object] = []
        for part in level:
            if isinstance(part, dict | list | tuple | str):
                least_length += len(part)
                _check_length(name, least_length)
                below += () if isinstance(part, str) else part.values() if isinstance(part, dict) else part
        level = below
    if level:
        raise _too_deep(name)
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name} cannot be written as JSON ({error}). Use only JSON's values.", PARAM) from None


def _check_length(name: str, length: int) -> None:
    if length > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"{name} is longer than {MAX_GRAMMAR_CHARACTERS:,} characters. Shorten it.", PARAM)


def _too_deep(name: str) -> RequestError:
    return RequestError(f"{name} is nested more than {MAX_SCHEMA_DEPTH} deep. Move some parts into $defs.", PARAM)
