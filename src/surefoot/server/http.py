"""What all routes share: errors in each API's form, and bodies of JSON or multipart forms, read within limits."""

import asyncio
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from surefoot.config.checks import MAX_NESTING, json_levels
from surefoot.errors import EngineError, RequestError, UnavailableError, one_line

if TYPE_CHECKING:
    from python_multipart.multipart import Field, File

MAX_BODY_BYTES = 16 << 20
MAX_MEDIA_BODY_BYTES = 32 << 20  # For a conversation or a transcription, if the model takes images or audio.
MAX_BYTES_OF_ALL_BODIES = 512 << 20  # Of the open requests, and the replies of /tokenize and /detokenize.
MAX_VALUES = 1 << 21  # Bounds the memory of a parsed body, and how long the parser can hold the GIL.
MAX_PARTS = 64  # Of a form.
MAX_FIELD_BYTES = 64 << 10  # Of each part but the file.
PATIENCE_SECONDS = 60
CLIENT_LEFT = 499  # nginx's status for a request that got no reply.
# A body that is too large is still read this far, or a client that is busy sending sees a broken pipe and no 413.
_MOST_BYTES_READ = 8 * MAX_BODY_BYTES

_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep. Flatten it."
_FILE = "file"
_ERROR_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_ANTHROPIC_PATH = "/v1/messages"
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class NotFoundError(RequestError):
    """The request names a model that is not served, or a response that is not stored."""


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "BadRequestError")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def anthropic_error_body(status: int, message: str) -> dict[str, Any]:
    kind = _ANTHROPIC_ERROR_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def is_anthropic(path: str) -> bool:
    return f"{path}/".startswith(f"{_ANTHROPIC_PATH}/")


class _ErrorResponse(Response):
    """It has the form of the API that was asked, which is known once it is sent."""

    def __init__(self, status: int, message: str, param: str | None, headers: Mapping[str, str] | None) -> None:
        # Escaped to ASCII, as a message may quote text that UTF-8 cannot encode.
        super().__init__(json.dumps(error_body(status, message, param)), status, headers, "application/json")
        self._message = message

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_anthropic(scope["path"]):
            self.body = json.dumps(anthropic_error_body(self.status_code, self._message)).encode()
            self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


def error_response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    return _ErrorResponse(status, message, param, headers)


def early_error_response(status: int, message: str, path: str | None) -> Response:
    """For a connection that ends before a route has its request. `path` may still begin with the root path."""
    if path is None:  # It has the keys of both forms.
        body = {"type": "error", **error_body(status, message)}
    else:
        body = (anthropic_error_body if f"{_ANTHROPIC_PATH}/" in f"{path}/" else error_body)(status, message)
    return Response(json.dumps(body), status, {"Connection": "close"}, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    for kind in (RequestError, EngineError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> Response:
    status, message, param = explain(error)
    if not isinstance(error, HTTPException):
        return error_response(status, message, param)
    if status in (404, 405):
        message = f"There is no route {request.method} {request.scope['path'][:200]}."
    return error_response(status, message, headers=error.headers)


def explain(error: Exception) -> tuple[int, str, str | None]:
    """The status, the message and the field at fault."""
    match error:
        case NotFoundError():
            return 404, str(error), error.param
        case RequestError():
            return 400, str(error), error.param
        case HTTPException():
            return error.status_code, error.detail, None
        case ClientDisconnect():
            return 400, "The connection closed before the body was complete.", None
        case UnavailableError():
            return 503, str(error), None
        case EngineError():
            return 500, str(error), None
        case _:
            return 500, "The server failed on this request. Its log has the cause.", None


async def read_body(request: Request, reserve: Callable[[int], None], limit: int = MAX_BODY_BYTES) -> bytearray:
    body, size = bytearray(), 0
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for chunk in request.stream():
                size += len(chunk)
                if size <= limit:
                    reserve(len(chunk))
                    body += chunk
                elif size > _MOST_BYTES_READ:
                    break
    except TimeoutError:
        message = f"The body did not arrive within {PATIENCE_SECONDS} s. Check Content-Length, and send it again."
        raise HTTPException(408, message, {"Connection": "close"}) from None
    if size > limit:
        raise HTTPException(413, f"The body is larger than the limit of {limit >> 20} MiB. Send less at once.")
    return body


def parse_object(body: bytearray) -> dict[str, Any]:
    # A list or an object costs the parser about as much as eight numbers.
    if body.count(b",") + 8 * (body.count(b"[") + body.count(b"{")) > MAX_VALUES:
        raise HTTPException(413, f"The body has more than the limit of {MAX_VALUES:,} values. Send less at once.")
    try:
        # The parser can give up the GIL only in a hook that is written in Python.
        fields = json.loads(body, parse_int=lambda text: int(text), parse_float=lambda text: float(text))
    except RecursionError:
        raise RequestError(f"The body {_TOO_DEEP}") from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    for name, value in fields.items():
        field = name[:100]
        try:
            for level in ([name], *json_levels(value)):
                _check_scalars(field, level)
        except RecursionError:
            raise RequestError(f"{field} {_TOO_DEEP}", field) from None
    return fields


def _check_scalars(field: str, values: Iterable[object]) -> None:
    """Refuses what Python's parser lets through and later stages would trip over."""
    for value in values:
        if isinstance(value, float) and not math.isfinite(value):
            raise RequestError(f"{field} holds {json.dumps(value)}. Send a finite number.", field)
        if isinstance(value, str) and not value.isascii() and (found := _SURROGATE.search(value)):
            raise RequestError(f"{field} holds the lone surrogate U+{ord(found[0]):04X}. Send valid Unicode.", field)


def parse_form(content_type: str, body: bytearray) -> dict[str, Any]:
    """The part called `file` as bytes, and the others as text. An empty one counts as absent.

    Starlette's reader, over the same parser, would drop a last part that is cut off and read bad UTF-8 as Latin-1.
    """
    from python_multipart.multipart import File, parse_options_header

    kind, parameters = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
        raise RequestError("The body must be multipart/form-data, with the audio in the part `file`, as curl -F sends.")
    fields: dict[str, Any] = {}
    for part in _parts(parameters[b"boundary"], body):
        name = (part.field_name or b"").decode(errors="replace")[:100]
        if isinstance(part, File):
            part.file_object.seek(0)
        value = part.file_object.read() if isinstance(part, File) else part.value or b""
        if name in fields and not name.endswith("[]"):
            raise RequestError(f"The form has {name} twice. Send it once.", name)
        fields[name] = value if name == _FILE else _text(name, value)
    return fields


def _parts(boundary: bytes, body: bytearray) -> "list[Field | File]":
    from python_multipart import FormParser

    parts: list[Field | File] = []
    ended: list[bool] = []

    def take(part: "Field | File") -> None:
        parts.append(part)
        if len(parts) > MAX_PARTS:
            raise RequestError(f"The form has more than the limit of {MAX_PARTS} parts. Send fewer.")

    try:
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
        parser = FormParser("multipart/form-data", take, take, lambda: ended.append(True), boundary, config=in_memory)
        try:
            parser.write(bytes(body))
        finally:
            parser.parser = None  # The two hold each other, and so the file, until cycles are collected.
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"The body is not a valid form: {one_line(error)}.") from None
    if not ended:
        raise RequestError("The form is cut off before its last boundary. Send it again.")
    return parts


def _text(name: str, value: bytes) -> str | None:
    if len(value) > MAX_FIELD_BYTES:
        raise RequestError(
            f"{name} is longer than the limit of {MAX_FIELD_BYTES >> 10} KiB. Audio goes in `file`.", name
        )
    try:
        return value.decode() or None
    except UnicodeDecodeError:
        raise RequestError(f"{name} is not UTF-8 text. Audio goes in `file`.", name) from None
