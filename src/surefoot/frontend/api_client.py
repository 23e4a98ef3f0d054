"""A client of OpenAI-compatible servers, for the commands that take `--url`."""

import json
import math
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from threading import Timer
from typing import Any
from urllib.parse import urlsplit

from surefoot.errors import ConfigError

_MOST_BYTES = 16 << 20  # Of an event, or of a whole answer.
_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 600


class ServerError(ConfigError):
    """The server could not be reached or understood, or it refused."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # Of a refusal.


class OutOfTimeError(ServerError):
    """The client's deadline has passed."""


class APIClient:
    """Talks only to the host that it is given: it uses no proxy and follows no redirect. Any thread may use it.

    Each call gives its answer to a `with` block. Whatever the block cannot make sense of is blamed on the server, and
    leaving the block closes the connection. `http.client` takes little from cores that the server may need.
    """

    def __init__(self, url: str, api_key: str | None, deadline: float = math.inf) -> None:
        """No call outlasts `deadline`, a time of `time.monotonic`."""
        self._secure, self._host, self._port, self._root = _split(url)
        self._headers = {"Content-Type": "application/json"}
        if api_key is not None:
            if not (api_key.isascii() and api_key.isprintable()):
                raise ConfigError("The API key must be printable ASCII. Check it for a stray line end.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self.url = url
        self.has_key = api_key is not None
        self._api_key = api_key or ""
        self._deadline = deadline

    def address(self, route: str) -> str:
        return urlsplit(self.url)._replace(path=self._root + route, fragment="").geturl()

    def model(self, name: str | None) -> tuple[str, int]:
        """That name, or else the first that the server lists, and the model's context, which is 0 if unknown."""
        try:
            with self.json("/v1/models") as listing:
                contexts = {str(each["id"]): int(each.get("max_model_len") or 0) for each in listing["data"]}
        except ServerError as error:
            if error.status == 401:
                raise ConfigError(f"{self.url} needs a valid key. Give it with --api-key or $VLLM_API_KEY.") from None
            if error.status is None or name is None:
                raise
            contexts = {}  # Some gateways list nothing.
        if name is None and not contexts:
            raise ConfigError(f"{self.url} lists no model. Give its name as MODEL.")
        name = next(iter(contexts)) if name is None else name
        return name, contexts.get(name, 0)

    @contextmanager
    def text(self, route: str, fields: Mapping[str, Any] | None = None) -> Iterator[str]:
        """A POST if there are `fields`, and else a GET."""
        with self._response(route, fields) as response:
            yield response.read(_MOST_BYTES).decode(errors="replace")

    @contextmanager
    def json(self, route: str, fields: Mapping[str, Any] | None = None) -> Iterator[Any]:
        with self.text(route, fields) as text:
            yield json.loads(text)

    @contextmanager
    def events(self, route: str, fields: Mapping[str, Any]) -> Iterator[Iterator[Any]]:
        """The chunks of a streamed reply."""
        with self._response(route, {**fields, "stream": True}) as response:
            yield self._events(response)

    def _events(self, response: HTTPResponse) -> Iterator[Any]:
        while line := response.readline(_MOST_BYTES):
            name, _, data = line.partition(b":")
            if name == b"data" and data.strip() != b"[DONE]":
                if (event := json.loads(data)).get("error"):
                    raise ServerError(f"{self.url} ended a reply with an error: {self._reason(data)}")
                yield event

    @contextmanager
    def _response(self, route: str, fields: Mapping[str, Any] | None) -> Iterator[HTTPResponse]:
        kind = HTTPSConnection if self._secure else HTTPConnection
        method, body = ("GET", None) if fields is None else ("POST", json.dumps(fields).encode())
        try:
            with closing(kind(self._host, self._port, timeout=self._time_left(_CONNECT_SECONDS))) as connection:
                connection.request(method, self._root + route, body, self._headers)
                connection.sock.settimeout(_SILENCE_SECONDS)
                with self._cut_at_deadline(connection.sock), connection.getresponse() as response:
                    if (status := response.status) != 200:
                        reason = self._reason(response.read(_MOST_BYTES))
                        raise ServerError(f"{self.url} answered {route} with status {status}: {reason}", status)
                    yield response
        except ConfigError:
            raise
        except (OSError, HTTPException) as error:
            raise ServerError(
                f"The request to {self.url} failed: {printable(str(error))}. Check --url and the server."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            raise ServerError(f"{self.url} answered {route} in an unknown form. Check --url.") from None

    def _time_left(self, most: float = math.inf) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTimeError(f"{self.url} did not finish in time.") from None
        return min(left, most)

    @contextmanager
    def _cut_at_deadline(self, connected: socket.socket) -> Iterator[None]:
        """A socket's timeout would not stop a server that sends a byte now and then."""
        if self._deadline == math.inf:
            yield
            return

        def cut() -> None:
            with suppress(OSError):
                socket.socket.shutdown(connected, socket.SHUT_RDWR)  # Beneath TLS, which another thread is reading.

        timer = Timer(self._time_left(), cut)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self._time_left()  # What was cut short is no answer, and no fault of its form.

    def _reason(self, body: bytes) -> str:
        try:
            reason = str(json.loads(body)["error"]["message"])
        except (ValueError, LookupError, TypeError, RecursionError):
            reason = body.decode(errors="replace") or "it gave no reason"
        # Some servers quote the key that they refuse. A short one would match plain words.
        return printable(reason.replace(self._api_key, "***") if len(self._api_key) >= 8 else reason)


def printable(text: str) -> str:
    """Another machine's words may not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:400])


def _split(url: str) -> tuple[bool, str, int, str]:
    """Whether it is HTTPS, the host, the port, and the path that comes before /v1."""
    refusal = ConfigError("--url must have the form http://HOST:PORT or https://HOST/PATH/v1, with no login or query.")
    try:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        port = parts.port or (443 if secure else 80)
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        raise refusal from None
    if parts.scheme not in ("http", "https") or not host or "@" in parts.netloc or parts.query:
        raise refusal
    return secure, host, port, parts.path.rstrip("/").removesuffix("/v1")
