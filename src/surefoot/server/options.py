"""The server's own flags, and its port. No web package is imported, so they are checked before anything loads."""

import errno
import json
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from surefoot.errors import ConfigError
from surefoot.frontend.parsers import REASONING_PARSERS, TOOL_PARSERS


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_names: Sequence[str]  # A request may use any; replies and metrics give the first.
    api_keys: Sequence[str] = field(repr=False)  # No two alike.
    public_metrics: bool
    allowed_hosts: Sequence[str]
    allowed_origins: Sequence[str]
    max_num_queued_reqs: int
    shutdown_timeout: int
    enable_auto_tool_choice: bool
    tool_call_parser: str | None
    reasoning_parser: str | None
    lora_modules: Sequence[tuple[str, str]]  # Names and paths.
    allow_lora_updates: bool

    def __post_init__(self) -> None:
        if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in self.api_keys):
            raise ConfigError(
                "An API key is empty, or cannot be sent in a header. Use visible ASCII, with no space at either end."
            )
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\sA-Z]+", origin):
                raise ConfigError(
                    f"--allowed-origins has {origin[:200]!r}, which no browser sends. "
                    'Write it as "https://chat.example:8443", in lower case and with no path, or give "*" for all.'
                )
        for flag, name, known in (
            ("--tool-call-parser", self.tool_call_parser, TOOL_PARSERS),
            ("--reasoning-parser", self.reasoning_parser, REASONING_PARSERS),
        ):
            if name is not None and name not in known:
                raise ConfigError(f"{flag} {name!r} is not supported. Choose one of {', '.join(known)}.")
        if self.enable_auto_tool_choice and self.tool_call_parser is None:
            raise ConfigError(f"--enable-auto-tool-choice needs --tool-call-parser, one of {', '.join(TOOL_PARSERS)}.")


def read_names(flag: str, text: str) -> list[str]:
    """A list in JSON, as vLLM's --allowed-origins is."""
    try:
        names = json.loads(text)
    except (ValueError, RecursionError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise ConfigError(f"""{flag} takes a JSON list of strings, such as '["a", "b"]', not {text[:200]!r}.""")
    return names


def read_lora_module(text: str) -> tuple[str, str]:
    """Either of vLLM's spellings."""
    try:
        fields = (
            json.loads(text) if text.startswith("{") else dict(zip(("name", "path"), text.split("=", 1), strict=True))
        )
    except (ValueError, RecursionError):
        fields = {}
    match fields:
        case {"name": str(name), "path": str(path)} if name and path:
            return name, path
    raise ConfigError(f"--lora-modules takes NAME=PATH, or JSON with a name and a path, not {text[:200]!r}.")


def claim_port(host: str, port: int) -> socket.socket:
    """It listens at once, as a port that is only bound can still be taken. Early clients wait in the backlog."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(f"Port {port} of {host} is in use. Stop what holds it, or give another --port.") from None
        raise ConfigError(f"Cannot listen on port {port} of {host!r}: {error}. Check --host and --port.") from None
    # Connections inherit this. Without it, a small write waits up to 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
