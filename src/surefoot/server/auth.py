"""Asks for an API key."""

import hashlib
from collections.abc import Iterable

from starlette.types import ASGIApp, Receive, Scope, Send

from surefoot.server.errors import error_response

OPEN_PATHS = ("/", "/health", "/metrics")


class RequireKey:
    """Guards every other path, so a new route is closed until it is listed."""

    def __init__(self, app: ASGIApp, keys: Iterable[str]) -> None:
        self._app = app
        # The time that it takes to compare digests tells nothing about a key.
        self._digests = {hashlib.sha256(key.encode()).digest() for key in keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        known = scheme.lower() == b"bearer" and hashlib.sha256(key.strip()).digest() in self._digests
        if known or scope["path"] in OPEN_PATHS:
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            await error_response(401, message, headers={"WWW-Authenticate": "Bearer"})(scope, receive, send)
