"""Errors on the wire."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from surefoot.errors import EngineError, RequestError

_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class UnknownModelError(RequestError):
    """The request names a model that is not served."""


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "BadRequestError")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    # Escaped to ASCII, as a message may quote text that UTF-8 cannot encode.
    return Response(json.dumps(error_body(status, message, param)), status, headers, "application/json")


def body_for(error: Exception) -> dict[str, Any]:
    return error_body(*_explain(error))


def add_error_handlers(app: FastAPI) -> None:
    for kind in (RequestError, EngineError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> Response:
    status, message, param = _explain(error)
    if not isinstance(error, HTTPException):
        return error_response(status, message, param)
    if status in (404, 405):
        message = f"There is no route {request.method} {request.scope['path'][:200]}."
    return error_response(status, message, headers=error.headers)


def _explain(error: Exception) -> tuple[int, str, str | None]:
    match error:
        case UnknownModelError():
            return 404, str(error), error.param
        case RequestError():
            return 400, str(error), error.param
        case HTTPException():
            return error.status_code, error.detail, None
        case ClientDisconnect():
            return 400, "The connection closed before the body was complete.", None
        case EngineError():
            return 500, str(error), None
        case _:
            return 500, "The server failed on this request. Its log has the cause.", None
