"""Checks a JSON object against its declared form, and says in one line what is wrong."""

import reprlib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from surefoot.errors import RequestError

Json = dict[str, Any]


class WireObject(BaseModel):
    """A null means the default."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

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
    return RequestError(f"{name} {wanted.partition(' after validation')[0]}, not {reprlib.repr(first['input'])}.", name)
