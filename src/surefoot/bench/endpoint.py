"""Requests to the server at --url. The client is `http.client`, which takes little from cores that it may share."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import urlsplit

from surefoot.errors import ConfigError

MOST_BYTES = 16 << 20  # Of an event, an error or the metrics.
_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 600


class Endpoint:
    """Talks only to the host that it is given: it uses no proxy and follows no redirect."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._secure, self._host, self._port, self._root = _split(url)
        self._headers = {"Content-Type": "application/json"}
        if api_key is not None:
            if not (api_key.isascii() and api_key.isprintable()):
                raise ConfigError("--api-key must be printable ASCII. Check it for a stray line end.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._url = url

    @contextmanager
    def response(self, method: str, route: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        """Whatever the block cannot make sense of is blamed on the server."""
        kind = HTTPSConnection if self._secure else HTTPConnection
        try:
            with closing(kind(self._host, self._port, timeout=_CONNECT_SECONDS)) as connection:
                connection.request(method, self._root + route, body, self._headers)
                connection.sock.settimeout(_SILENCE_SECONDS)
                with connection.getresponse() as response:
                    yield response
        except ConfigError:
            raise
        except (OSError, HTTPException) as error:
            raise ConfigError(
                f"The request to {self._url} failed: {_printable(str(error))}. Check --url and the server."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ConfigError(f"{self._url} answered {route} in an unknown form. Check --url.") from None

    def failure(self, what: str, body: bytes) -> ConfigError:
        try:
            message = str(json.loads(body)["error"]["message"])
        except (ValueError, LookupError, TypeError, RecursionError):
            message = body.decode(errors="replace") or "it gave no reason"
        return ConfigError(f"{self._url} {what}: {_printable(message)}")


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


def _printable(text: str) -> str:
    """Another machine's words may not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:400])
