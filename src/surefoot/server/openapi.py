"""The OpenAPI description. Bodies are read by hand, within limits, so FastAPI cannot infer their forms."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel

from surefoot import __version__
from surefoot.server.anthropic.schemas import AnthropicError
from surefoot.server.auth import OPEN_PATHS
from surefoot.server.http import is_anthropic
from surefoot.server.openai.requests import Fields
from surefoot.server.schemas import Error
from surefoot.server.wire import Json, inline_schema

_EVENTS = {"schema": {"type": "object", "description": "An event's data is JSON. [DONE] ends a stream of choices."}}
_FORMS = "forms"  # A route's media type and forms, which `describe` turns into schemas.


def takes(*forms: type[BaseModel], streams: bool = True) -> dict[str, Any]:
    """The keywords for the decorator of a route whose body has one of the forms."""
    extra: Json = {}
    if streams and issubclass(forms[0], Fields):
        extra["responses"] = {"200": {"content": {"text/event-stream": _EVENTS}}}
    return {"openapi_extra": extra | {_FORMS: ("application/json", *forms)}}


def takes_form(form: type[BaseModel]) -> dict[str, Any]:
    """As `takes`, for a multipart body whose reply may also be events or plain text."""
    replies = {"text/event-stream": _EVENTS, "text/plain": {"schema": {"type": "string"}}}
    return {"openapi_extra": {"responses": {"200": {"content": replies}}, _FORMS: ("multipart/form-data", form)}}


def describe(app: FastAPI) -> Json:
    """Only once. It takes about half a second, so it is no part of the start."""
    for route in app.routes:
        if isinstance(route, APIRoute) and (extra := route.openapi_extra):
            media_type, *forms = extra.pop(_FORMS)
            schemas = [inline_schema(form) for form in forms]
            schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
            extra["requestBody"] = {"required": True, "content": {media_type: {"schema": schema}}}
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
