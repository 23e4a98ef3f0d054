"""JSON on the wire: checks an object against its declared form, describes that form, and writes a long value."""

import reprlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, WithJsonSchema, model_validator
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from surefoot.errors import RequestError
from surefoot.sampling_params import Default

Json = dict[str, Any]

_MOST_FIELDS = 256  # Pydantic describes every unknown one, and holds the GIL as it does.
_ITEMS_PER_PIECE = 64


class WireObject(BaseModel):
    """A null means the default."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"It should have at most {_MOST_FIELDS} fields")
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _explain(error) from None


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
    return RequestError(f"The field {name[:100]} is not supported. {remedy}.", name[:100])


def _explain(error: ValidationError) -> RequestError:
    first = error.errors()[0]
    name = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        return unsupported(name)
    if first["type"] == "missing":
        return RequestError(f"{name} is required.", name)
    wanted = "must be an object" if first["type"] == "model_type" else f"must{first['msg'].partition(' should')[2]}"
    wanted = wanted.partition(" after validation")[0]
    return RequestError(f"{name or 'The body'} {wanted}, not {reprlib.repr(first['input'])}.", name or None)


class _Generator(GenerateJsonSchema):
    def encode_default(self, dft: Any) -> Any:
        return int(dft) if isinstance(dft, Default) else super().encode_default(dft)


def inline_schema(form: Any) -> dict[str, Any]:
    """With no references, so it can stand anywhere in a document."""
    schema = TypeAdapter(form).json_schema(schema_generator=_Generator)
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
