"""`surefoot serve`: the HTTP server."""

import argparse
import json
import signal
from typing import Any

from surefoot.cli.args import add_engine_arguments, engine_options, integer
from surefoot.cli.signals import exit_terminated
from surefoot.errors import ConfigError
from surefoot.server.options import SERVER_FLAGS, Flag, ServerOptions, claim_port


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser, "server options")
    add_engine_arguments(parser)


def add_server_arguments(parser: argparse.ArgumentParser, title: str) -> None:
    add = parser.add_argument_group(title).add_argument
    for _, default, flag in SERVER_FLAGS:
        add(f"--{flag.name.replace('_', '-')}", help=flag.help, **_parsing(flag, default))


def _parsing(flag: Flag, default: Any) -> dict[str, Any]:
    if isinstance(default, bool):
        return {"action": argparse.BooleanOptionalAction, "default": default}
    if flag.bounds:
        return {"type": integer(*flag.bounds), "default": default}
    if flag.metavar and flag.metavar.endswith("..."):
        return {"action": "append", "metavar": flag.metavar}
    return {"metavar": flag.metavar, "default": json.dumps(default) if flag.metavar == "LIST" else default}


def run(args: argparse.Namespace) -> int:
    """Serve a model over OpenAI's HTTP API."""
    options = engine_options(args)
    signal.signal(signal.SIGTERM, exit_terminated)
    if options.node_rank:
        from surefoot.engine.launcher import serve_node

        serve_node(options)
        return 0
    problems: list[str] = []
    server_options = ServerOptions.from_flags(vars(args), problems.append)
    if problems:
        raise ConfigError(" ".join(problems))
    with claim_port(server_options.host, server_options.port) as listener:
        from surefoot.frontend.async_client import AsyncEngineClient
        from surefoot.server.lifecycle import run_server

        run_server(AsyncEngineClient.open(options), server_options, listener)
    return 0
