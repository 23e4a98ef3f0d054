"""`surefoot serve`: the HTTP server."""

import os
import signal
from typing import Annotated

import typer

from surefoot.cli.signals import exit_terminated
from surefoot.config.options import EngineOptions
from surefoot.errors import ConfigError
from surefoot.frontend.parsers import REASONING_FORMATS, TOOL_FORMATS
from surefoot.server.options import ServerOptions, claim_port, read_lora_module, read_names


def serve(
    options: EngineOptions,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 is every IPv4 one.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one, which the log gives.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, typer.Option(metavar="NAME ...", help="The model's names in the API. Default: MODEL.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY ...", help="Clients must send one of these. Default: $VLLM_API_KEY, or none."),
    ] = None,
    public_metrics: Annotated[bool, typer.Option(help="Serve /metrics without an API key.")] = False,
    allowed_origins: Annotated[
        str, typer.Option(metavar="LIST", help="In JSON: the origins of the web pages that may use the server.")
    ] = "[]",
    allowed_hosts: Annotated[
        str, typer.Option(metavar="LIST", help="In JSON: public names under which a server with no key is reached.")
    ] = "[]",
    max_num_queued_reqs: Annotated[
        int, typer.Option(min=1, help="The most choices that wait or run at once. A request past it gets a 429.")
    ] = 4096,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="How long SIGTERM waits for open requests.")
    ] = 25,
    enable_auto_tool_choice: Annotated[
        bool, typer.Option(help="Let the model decide whether to call a tool. Needs --tool-call-parser.")
    ] = False,
    tool_call_parser: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"How the model writes a call: {', '.join(TOOL_FORMATS)}.")
    ] = None,
    reasoning_parser: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Split reasoning from content: {', '.join(REASONING_FORMATS)}.")
    ] = None,
    lora_modules: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PATH ...", help="Adapters to serve. Needs --enable-lora.")
    ] = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    signal.signal(signal.SIGTERM, exit_terminated)
    if options.node_rank:
        from surefoot.engine.driver import serve_node

        return serve_node(options)
    if lora_modules and not options.enable_lora:
        raise ConfigError("--lora-modules needs --enable-lora. Add it.")
    updates = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")
    inherited_key = os.environ.get("VLLM_API_KEY")
    server_options = ServerOptions(
        model_names=served_model_name or [options.model],
        api_keys=list(dict.fromkeys(api_key or ([inherited_key] if inherited_key else []))),
        public_metrics=public_metrics,
        allowed_hosts=[host, *read_names("--allowed-hosts", allowed_hosts)],
        allowed_origins=read_names("--allowed-origins", allowed_origins),
        max_num_queued_reqs=max_num_queued_reqs,
        shutdown_timeout=shutdown_timeout,
        enable_auto_tool_choice=enable_auto_tool_choice,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        lora_modules=[read_lora_module(text) for text in lora_modules or ()],
        allow_lora_updates=options.enable_lora and updates,
    )
    with claim_port(host, port) as listener:
        from surefoot.engine.core import EngineCore
        from surefoot.server.lifecycle import run_server

        run_server(EngineCore(options), server_options, listener)
    return None
