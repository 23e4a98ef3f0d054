"""`surefoot serve`: the HTTP server."""

import signal
from typing import Annotated

import typer

from surefoot.cli.signals import exit_terminated
from surefoot.engine.options import EngineOptions
from surefoot.server.port import claim_port


def serve(
    options: EngineOptions,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 is every IPv4 one.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one, which the log gives.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, typer.Option(metavar="NAME ...", help="The model's names in the API. Default: MODEL.")
    ] = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    signal.signal(signal.SIGTERM, exit_terminated)
    with claim_port(host, port) as listener:
        from surefoot.engine.core import Engine
        from surefoot.server.running import run_server

        run_server(Engine(options), served_model_name or [options.model], listener)
