"""The OpenAPI description. Bodies are read by hand, within limits, so FastAPI cannot infer their forms."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from surefoot import __version__
from surefoot.server.anthropic.schemas import AnthropicError
from surefoot.server.auth import OPEN_PATHS
from surefoot.server.http import is_anthropic
from surefoot.server.openai.requests import Fields
from surefoot.server.schemas import Error
from surefoot.server.wire import Json, inline_schema

_EVENTS = {"schema": {"type": "object", "description": "An event's data is JSON. [DONE] ends a stream of choices."}}


def takes(*forms: type[BaseModel], streams: bool = True) -> dict[str, Any]:
    """The keywords for the decorator of a route whose body has one of the forms."""
    schemas = [inline_schema(form) for form in forms]
    extra: Json = {}
    if streams and issubclass(forms[0], Fields):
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
        schema = inline_schema(AnthropicError if is_anthropic(path) else Error)
        error = {"description": "An error.", "content": {"application/json": {"schema": schema}}}
        for operation in operations.values():
            operation["responses"] |= {"4XX": error, "5XX": error}
            if path not in OPEN_PATHS:
                operation["security"] = [{"key": []}, {"x-api-key": []}, {}]  # A server may have no key.
    return description
