"""Reads a request's body as JSON, within limits."""

import asyncio
import json
import math
import re
from collections.abc import Callable
from typing import Any

from fastapi import Request
from starlette.exceptions import HTTPException

from surefoot.errors import RequestError

MAX_BODY_BYTES = 16 << 20
MAX_AUDIO_BODY_BYTES = 32 << 20  # For a conversation or a transcription, if the model takes audio.
MAX_BYTES_OF_ALL_BODIES = 512 << 20  # Of the open requests, and the replies of /tokenize and /detokenize.
MAX_NESTING = 64
MAX_VALUES = 1 << 21  # Bounds the memory of a parsed body, and how long the parser can hold the GIL.
PATIENCE_SECONDS = 60

# A body that is too large is still read this far, or a client that is busy sending sees a broken pipe and no 413.
_MOST_BYTES_READ = 8 * MAX_BODY_BYTES
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep. Flatten it."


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
        _check_value(name[:100], [name, value], 0)
    return fields


def _check_value(field: str, value: object, depth: int) -> None:
    """Refuses what Python's parser lets through and later stages would trip over."""
    if isinstance(value, list | dict):
        if depth > MAX_NESTING:
            raise RequestError(f"{field} {_TOO_DEEP}", field)
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            if type(item) is not int:  # Long lists are token ids.
                _check_value(field, item, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise RequestError(f"{field} holds {json.dumps(value)}. Send a finite number.", field)
    elif isinstance(value, str) and not value.isascii() and (found := _SURROGATE.search(value)):
        raise RequestError(f"{field} holds the lone surrogate U+{ord(found[0]):04X}. Send valid Unicode.", field)
