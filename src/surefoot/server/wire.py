"""Checks a JSON object against its declared form, and says in one line what is wrong."""

import reprlib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from surefoot.errors import RequestError

Json = dict[str, Any]

_MOST_FIELDS = 256  # Pydantic describes every unknown one, and holds the GIL as it does.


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
