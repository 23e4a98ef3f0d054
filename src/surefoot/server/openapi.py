"""The OpenAPI description. Bodies are read by hand, within limits, so FastAPI cannot infer their forms."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from surefoot import __version__
from surefoot.server.auth import OPEN_PATHS
from surefoot.server.openai.requests import Fields
from surefoot.server.schemas import Error
from surefoot.server.wire import Json, inline_schema

_ERROR = {"description": "An error.", "content": {"application/json": {"schema": inline_schema(Error)}}}
_EVENTS = {"schema": {"type": "object", "description": "An event's data is a chunk in JSON, or [DONE] at the end."}}


def takes(*forms: type[BaseModel]) -> dict[str, Any]:
    """The keywords for the decorator of a route whose body has one of the forms."""
    schemas = [inline_schema(form) for form in forms]
    extra: Json = {}
    if issubclass(forms[0], Fields):
        extra["responses"] = {"200": {"content": {"text/event-stream": _EVENTS}}}
    schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    extra["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return {"openapi_extra": extra}


def takes_form(form: type[BaseModel]) -> dict[str, Any]:
    """As `takes`, for a multipart body whose reply may also be events or plain text."""
    body = {"required": True, "content": {"multipart/form-data": {"schema": inline_schema(form)}}}
    replies = {"text/event-stream": _EVENTS, "text/plain": {"schema": {"type": "string"}}}
    return {"openapi_extra": {"requestBody": body, "responses": {"200": {"content": replies}}}}


def describe(app: FastAPI) -> Json:
    description = get_openapi(title="Surefoot", version=__version__, routes=app.routes)
    description["components"]["securitySchemes"] = {
        "key": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    for path, operations in description["paths"].items():
        for operation in operations.values():
            operation["responses"] |= {"4XX": _ERROR, "5XX": _ERROR}
            if path not in OPEN_PATHS:
                operation["security"] = [{"key": []}, {"x-api-key": []}, {}]  # A server may have no key.
    return description
