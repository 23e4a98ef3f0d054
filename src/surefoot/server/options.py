"""The server's own flags, and its port. No web package is imported, so they are checked before anything loads."""

import errno
import json
import os
import re
import socket
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from surefoot.errors import ConfigError
from surefoot.frontend.parsers import REASONING_PARSERS, TOOL_PARSERS


class Flag(NamedTuple):
    help: str
    metavar: str | None = None  # One that ends in "..." takes several values, and LIST is a list in JSON.
    read: Callable[[Any], object] = lambda given: given  # Its ValueError continues a sentence that the flag begins.
    bounds: tuple[int, int | None] | None = None  # Of an integer.
    name: str = ""  # If it is not the field's.


def _flag(default: Any, *about: Any, shown: bool = True, **more: Any) -> Any:
    return field(default=default, repr=shown, metadata={"flag": Flag(*about, **more)})


def _names(text: str) -> tuple[str, ...]:
    try:
        names = json.loads(text)
    except (ValueError, RecursionError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"""takes a JSON list of strings, such as '["a", "b"]', not {text[:200]!r}.""")
    return tuple(names)


def _origins(text: str) -> tuple[str, ...]:
    for origin in (origins := _names(text)):
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\sA-Z]+", origin):
            raise ValueError(
                f"has {origin[:200]!r}, which no browser sends. "
                'Write it as "https://chat.example:8443", in lower case and with no path, or give "*" for all.'
            )
    return origins


def _keys(keys: Sequence[str]) -> tuple[str, ...]:
    if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in keys):
        raise ValueError(
            "or $VLLM_API_KEY has an API key that is empty, or cannot be sent in a header. "
            "Use visible ASCII, with no space at either end."
        )
    return tuple(dict.fromkeys(keys))


def _one_of(known: Collection[str], name: str) -> str:
    if name not in known:
        raise ValueError(f"{name[:200]!r} is not supported. Choose one of {', '.join(known)}.")
    return name


def _lora_module(text: str) -> tuple[str, str]:
    """Either of vLLM's spellings."""
    try:
        given = (
            json.loads(text) if text.startswith("{") else dict(zip(("name", "path"), text.split("=", 1), strict=True))
        )
    except (ValueError, RecursionError):
        given = {}
    match given:
        case {"name": str(name), "path": str(path)} if name and path:
            return name, path
    raise ValueError(f"takes NAME=PATH, or JSON with a name and a path, not {text[:200]!r}.")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = _flag("127.0.0.1", "The address to listen on. 0.0.0.0 is every IPv4 one.")
    port: int = _flag(8000, "0 picks a free one, which the log gives.", bounds=(0, 65535))
    # A request may use any; replies and metrics give the first.
    model_names: Sequence[str] = _flag(
        (), "Its names in the API. Default: MODEL.", "NAME ...", name="served_model_name"
    )

    api_keys: Sequence[str] = _flag(
        (),
        "Clients must send one of these. Default: $VLLM_API_KEY, or none.",
        "KEY ...",
        _keys,
        name="api_key",
        shown=False,
    )
    public_metrics: bool = _flag(False, "Serve /metrics without an API key.")
    allowed_hosts: Sequence[str] = _flag(
        (), "In JSON: public names under which a server with no key is reached.", "LIST", _names
    )
    allowed_origins: Sequence[str] = _flag(
        (), "In JSON: the origins of the web pages that may use the server.", "LIST", _origins
    )

    max_num_queued_reqs: int = _flag(
        4096, "The most choices that wait or run at once. A request past it gets a 429.", bounds=(1, None)
    )
    shutdown_timeout: int = _flag(25, "The seconds that SIGTERM waits for open requests.", bounds=(0, None))

    enable_auto_tool_choice: bool = _flag(
        False, "Let the model decide whether to call a tool. Needs --tool-call-parser."
    )
    tool_call_parser: str | None = _flag(
        None, f"How the model writes a call: {', '.join(TOOL_PARSERS)}.", "NAME", partial(_one_of, TOOL_PARSERS)
    )
    reasoning_parser: str | None = _flag(
        None,
        f"Split reasoning from content: {', '.join(REASONING_PARSERS)}.",
        "NAME",
        partial(_one_of, REASONING_PARSERS),
    )
    lora_modules: Sequence[tuple[str, str]] = _flag(
        (), "Adapters to serve. Needs --enable-lora.", "NAME=PATH ...", lambda texts: tuple(map(_lora_module, texts))
    )
    allow_lora_updates: bool = False

    @classmethod
    def from_flags(cls, parsed: Mapping[str, Any], refuse: Callable[[str], object]) -> "ServerOptions":
        """Opens no file and no port. A bad flag is passed to `refuse`, and keeps its default so that all are seen."""
        given = dict(parsed)
        given["served_model_name"] = given["served_model_name"] or [given["model"]]
        given["api_key"] = given["api_key"] or list(filter(None, [os.environ.get("VLLM_API_KEY")]))
        values: dict[str, Any] = {}
        for name, _, flag in SERVER_FLAGS:
            try:
                if given[flag.name] is not None:
                    values[name] = flag.read(given[flag.name])
            except ValueError as error:
                refuse(f"--{flag.name.replace('_', '-')} {error}")
        for problem in _unmet_needs(given):
            refuse(problem)
        updates = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")
        return cls(**values, allow_lora_updates=updates and given["enable_lora"])


# The name of each field that has a flag, its default, and the flag.
SERVER_FLAGS: list[tuple[str, Any, Flag]] = [
    (option.name, option.default, flag._replace(name=flag.name or option.name))
    for option in fields(ServerOptions)
    if (flag := option.metadata.get("flag"))
]


def _unmet_needs(given: Mapping[str, Any]) -> Iterator[str]:
    if given["enable_auto_tool_choice"] and given["tool_call_parser"] is None:
        yield f"--enable-auto-tool-choice needs --tool-call-parser, one of {', '.join(TOOL_PARSERS)}."
    if given["lora_modules"] and not given["enable_lora"]:
        yield "--lora-modules needs --enable-lora. Add it."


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
