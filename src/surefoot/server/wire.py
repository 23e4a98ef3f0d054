"""JSON on the wire: checks an object against its declared form, describes that form, and writes a long value."""

import difflib
import json
import logging
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, WithJsonSchema, model_validator
from pydantic_core import PydanticCustomError, to_json

from surefoot.errors import RequestError

Json = dict[str, Any]

MOST_IGNORED_NAMES = 256  # In the log.

_log = logging.getLogger(__name__)
_MOST_FIELDS = 256
_LONGEST_NAME = 100  # In a message.
_ITEMS_PER_PIECE = 64
_ignored_names: set[str] = set()
_adapter = cache(TypeAdapter)


class Lacking(NamedTuple):
    """A field that would change the answer and is not implemented."""

    neutral: tuple[object, ...] = ()  # The values that ask for nothing, which are taken.
    remedy: str = "Leave it out"


class WireObject(BaseModel):
    """As in vLLM, a null means the default, "3" and 3.0 are 3, and a field that is not declared is ignored."""

    model_config = ConfigDict(extra="ignore")
    lacking: ClassVar[Mapping[str, Lacking]] = {}

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"It should have at most {_MOST_FIELDS} fields")
        given = {name: value for name, value in given.items() if value is not None}
        if cls.model_config["extra"] == "allow":
            return given
        for name in sorted(given.keys() - (declared := declared_names(cls))):
            # A form spells a list as name[], and an object as name[key].
            if (lacking := cls.lacking.get(name.partition("[")[0])) is None:
                ignore(name, declared)
            elif not any(converted(given[name], type(value)) == value for value in lacking.neutral):
                other = f", or send {json.dumps(lacking.neutral[0])}" if lacking.neutral and lacking.neutral[0] else ""
                raise PydanticCustomError("lacking", "", {"name": name, "remedy": lacking.remedy + other})
        return given

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _explain(error) from None


@cache
def declared_names(form: type[WireObject]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in form.model_fields.items())


def converted(value: object, kind: type) -> Any:
    """As a field of this type would be. What cannot be converted is left for a later check."""
    with suppress(ValidationError):
        return _adapter(kind).validate_python(value)
    return value


def ignore(name: str, declared: Iterable[str] = ()) -> None:
    """Says once that a field has no effect, and which of the `declared` ones may have been meant."""
    if (name := name[:_LONGEST_NAME]) in _ignored_names or len(_ignored_names) >= MOST_IGNORED_NAMES:
        return
    _ignored_names.add(name)
    guess = "".join(f" Did it mean {near}?" for near in difflib.get_close_matches(name, declared, 1, cutoff=0.85))
    last = " No further ones will be named." if len(_ignored_names) == MOST_IGNORED_NAMES else ""
    _log.warning("A request has the field %a, which has no effect.%s%s", name, guess, last)


def json_pieces(value: object, ensure_ascii: bool = False) -> Iterator[bytes]:
    """What `to_json` gives. An iterator is written as a list, of which only a few items exist at a time."""
    if isinstance(value, dict) and value:
        for place, (name, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if place else b"{", to_json(name, ensure_ascii=ensure_ascii))
            yield from json_pieces(item, ensure_ascii)
        yield b"}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for place, item in enumerate(value):
            yield b"," if place else b"["
            yield from json_pieces(item, ensure_ascii)
        yield b"]"
    elif isinstance(value, Iterator):
        yield b"["
        for place, items in enumerate(iter(lambda: list(islice(value, _ITEMS_PER_PIECE)), [])):
            yield (b"," if place else b"") + to_json(items, ensure_ascii=ensure_ascii)[1:-1]
        yield b"]"
    else:
        yield to_json(value, ensure_ascii=ensure_ascii)


def unsupported(name: str, remedy: str = "Leave it out") -> RequestError:
    return RequestError(f"The field {name[:_LONGEST_NAME]} is not supported. {remedy}.", name[:_LONGEST_NAME])


def _explain(error: ValidationError) -> RequestError:
    first = error.errors()[0]
    name = ".".join(str(part)[:_LONGEST_NAME] for part in first["loc"])
    if first["type"] == "lacking":
        return unsupported(".".join(filter(None, (name, first["ctx"]["name"]))), first["ctx"]["remedy"])
    if first["type"] == "missing":
        return RequestError(f"{name} is required.", name)
    wanted = "be an object" if first["type"] == "model_type" else first["msg"].partition(" should ")[2]
    wanted = re.split(" after validation|, unable to|, got a", wanted)[0] or "be of a size that can be read"
    return RequestError(f"{name or 'The body'} must {wanted}, not {reprlib.repr(first['input'])}.", name or None)


def inline_schema(form: Any) -> dict[str, Any]:
    """With no references, so it can stand anywhere in a document."""
    schema = TypeAdapter(form).json_schema()
    definitions = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return [inlined(item) for item in node]
        if not isinstance(node, dict):
            return node
        target = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
        return {key: inlined(value) for key, value in (target | node).items() if key != "$ref"}

    return dict(inlined(schema))


def described_as(form: Any) -> WithJsonSchema:
    """For a field that is checked by hand, which gives a clearer message than a union's many failures."""
    return WithJsonSchema(inline_schema(form))
