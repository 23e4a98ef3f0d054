"""A client of OpenAI-compatible servers, for the commands that take `--url`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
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


class APIClient:
    """Talks only to the host that it is given: it uses no proxy and follows no redirect. Any thread may use it.

    Each call gives its answer to a `with` block. Whatever the block cannot make sense of is blamed on the server, and
    leaving the block closes the connection. `http.client` takes little from cores that the server may need.
    """

    def __init__(self, url: str, api_key: str | None) -> None:
        self._secure, self._host, self._port, self._root = _split(url)
        self._headers = {"Content-Type": "application/json"}
        if api_key is not None:
            if not (api_key.isascii() and api_key.isprintable()):
                raise ConfigError("The API key must be printable ASCII. Check it for a stray line end.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self.url = url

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
                    raise ServerError(f"{self.url} ended a reply with an error: {_reason(data)}")
                yield event

    @contextmanager
    def _response(self, route: str, fields: Mapping[str, Any] | None) -> Iterator[HTTPResponse]:
        kind = HTTPSConnection if self._secure else HTTPConnection
        method, body = ("GET", None) if fields is None else ("POST", json.dumps(fields).encode())
        with closing(kind(self._host, self._port, timeout=_CONNECT_SECONDS)) as connection:
            try:
                connection.request(method, self._root + route, body, self._headers)
                connection.sock.settimeout(_SILENCE_SECONDS)
                with connection.getresponse() as response:
                    if (status := response.status) != 200:
                        reason = _reason(response.read(_MOST_BYTES))
                        raise ServerError(f"{self.url} answered {route} with status {status}: {reason}", status)
                    yield response
            except ConfigError:
                raise
            except (OSError, HTTPException) as error:
                raise ServerError(
                    f"The request to {self.url} failed: {printable(str(error))}. Check --url and the server."
                ) from None
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise ServerError(f"{self.url} answered {route} in an unknown form. Check --url.") from None


def printable(text: str) -> str:
    """Another machine's words may not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:400])


def _reason(body: bytes) -> str:
    try:
        return printable(str(json.loads(body)["error"]["message"]))
    except (ValueError, LookupError, TypeError, RecursionError):
        return printable(body.decode(errors="replace")) or "it gave no reason"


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
