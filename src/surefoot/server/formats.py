"""`response_format` and `structured_outputs`: two ways to ask for a grammar."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from surefoot.errors import RequestError
from surefoot.sampling_params import PARAM, StructuredOutputsParams
from surefoot.server.wire import Json, WireObject, unsupported


class NamedSchema(WireObject):
    """Only the schema has an effect. It is always enforced."""

    json_schema: Json = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(WireObject):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    structures: list[Json] = Field(default=[], fail_fast=True)
    triggers: list[str] = Field(default=[], fail_fast=True)


@dataclass(frozen=True)
class Constraint:
    field: str  # The one that asked for it, or "this or that".
    params: StructuredOutputsParams
    after_token: int | None = None  # The reply is free up to this token.


def constraint_of(response_format: ResponseFormat | None, structured_outputs: Json) -> Constraint | None:
    direct = _direct(structured_outputs)
    if response_format is None or response_format.type == "text":
        return direct
    if direct:
        raise RequestError(f"response_format and {PARAM} both constrain the reply. Give one.", "response_format")
    with blaming("response_format"):
        return Constraint("response_format", _from_format(response_format))


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """The engine knows every grammar as `structured_outputs`. Its refusals should name the field that was sent."""
    try:
        yield
    except RequestError as error:
        if field == PARAM or error.param not in (PARAM, "ignore_eos"):
            raise
        message = re.sub(rf"{PARAM}(\.\w+)?", field, str(error), count=1)
        raise RequestError(message, field.split()[0] if error.param == PARAM else error.param) from None


def _direct(given: Json) -> Constraint | None:
    # vLLM's clients may send all of its switches, each turned off.
    asked = {name: value for name, value in given.items() if value is not None and value is not False}
    if unknown := asked.keys() - StructuredOutputsParams.__dataclass_fields__.keys():
        raise unsupported(f"{PARAM}.{min(unknown)}")
    return Constraint(PARAM, StructuredOutputsParams(**asked)) if asked else None


def _from_format(given: ResponseFormat) -> StructuredOutputsParams:
    if given.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if given.type == "structural_tag":
        return StructuredOutputsParams(structural_tag={"structures": given.structures, "triggers": given.triggers})
    if given.json_schema is None:
        raise RequestError("response_format.json_schema is required for this type.", "response_format.json_schema")
    return StructuredOutputsParams(json=given.json_schema.json_schema)
