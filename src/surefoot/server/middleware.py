"""What surrounds the application, and so applies to every reply: CORS, the root path, request ids, the access log."""

import asyncio
import string
import time
import uuid
from urllib.parse import quote

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surefoot.server.answer import MAX_REQUEST_ID_LENGTH
from surefoot.server.auth import OPEN_PATHS
from surefoot.server.http import CLIENT_LEFT
from surefoot.server.logs import AccessLog
from surefoot.server.options import ServerOptions


class UntilReady:
    """While the model loads, the probes and the status page are answered, and other requests wait."""

    def __init__(self, starting: ASGIApp, root_path: str) -> None:
        self._app = starting
        self._root = root_path
        self._settled = asyncio.Event()

    def settle(self, app: ASGIApp | None) -> None:
        """With None, the start has failed."""
        self._app = app or self._app
        self._settled.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._settled.is_set() and (scope["path"].removeprefix(self._root) or "/") not in OPEN_PATHS:
            await self._settled.wait()
        await self._app(scope, receive, send)


class Outermost:
    def __init__(self, app: FastAPI, options: ServerOptions, log: AccessLog) -> None:
        self._app: ASGIApp = app
        if options.allowed_origins:  # Outside the check of the key, as a browser's preflight request has none.
            self._app = CORSMiddleware(
                app,
                options.allowed_origins,
                options.allowed_methods,
                options.allowed_headers,
                options.allow_credentials,
                expose_headers=["Retry-After", "X-Request-Id"],
            )
        self._root = options.root_path
        self._routes = [
            route.path_regex for route in app.routes if isinstance(route, Route) and route.path != "/{path:path}"
        ]
        self._sends_ids = options.enable_request_id_headers
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._root:
            scope["path"] = self._without_root(scope["path"])
        if given := dict(scope["headers"]).get(b"x-request-id"):
            scope["request_id"] = given.decode(errors="replace")
        began, status = time.monotonic(), CLIENT_LEFT

        async def send_and_note(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if self._sends_ids:
                    message["headers"] = [*message["headers"], (b"x-request-id", _id_as_header(scope))]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            self._log.add(scope, status, time.monotonic() - began)

    def _without_root(self, path: str) -> str:
        """A proxy may have removed it already. What is left may begin alike, as /v1/models does under /v1."""
        if not f"{path}/".startswith(f"{self._root}/") or any(route.match(path) for route in self._routes):
            return path
        return path.removeprefix(self._root) or "/"


def _id_as_header(scope: Scope) -> bytes:
    """One that a body gave may be any text."""
    request_id = scope.setdefault("request_id", uuid.uuid4().hex)[:MAX_REQUEST_ID_LENGTH]
    return quote(request_id, f"{string.punctuation} ").strip().encode()
