"""`surefoot serve`: the HTTP server."""

import argparse
import os
import signal

from surefoot.cli.args import add_engine_arguments, engine_options, integer
from surefoot.cli.signals import exit_terminated
from surefoot.errors import ConfigError
from surefoot.frontend.parsers import REASONING_PARSERS, TOOL_PARSERS
from surefoot.server.options import ServerOptions, claim_port, read_lora_module, read_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser, "server options")
    add_engine_arguments(parser)


def add_server_arguments(parser: argparse.ArgumentParser, title: str) -> None:
    add, switch = parser.add_argument_group(title).add_argument, argparse.BooleanOptionalAction
    add("--host", default="127.0.0.1", help="The address to listen on. 0.0.0.0 is every IPv4 one.")
    add("--port", type=integer(0, 65535), default=8000, help="0 picks a free one, which the log gives.")
    add("--served-model-name", action="append", metavar="NAME ...", help="Its names in the API. Default: MODEL.")
    add(
        "--api-key",
        action="append",
        metavar="KEY ...",
        help="Clients must send one of these. Default: $VLLM_API_KEY, or none.",
    )
    add("--public-metrics", action=switch, default=False, help="Serve /metrics without an API key.")
    add(
        "--allowed-origins",
        default="[]",
        metavar="LIST",
        help="In JSON: the origins of the web pages that may use the server.",
    )
    add(
        "--allowed-hosts",
        default="[]",
        metavar="LIST",
        help="In JSON: public names under which a server with no key is reached.",
    )
    add(
        "--max-num-queued-reqs",
        type=integer(1),
        default=4096,
        help="The most choices that wait or run at once. A request past it gets a 429.",
    )
    add("--shutdown-timeout", type=integer(0), default=25, help="The seconds that SIGTERM waits for open requests.")
    add(
        "--enable-auto-tool-choice",
        action=switch,
        default=False,
        help="Let the model decide whether to call a tool. Needs --tool-call-parser.",
    )
    add("--tool-call-parser", metavar="NAME", help=f"How the model writes a call: {', '.join(TOOL_PARSERS)}.")
    add("--reasoning-parser", metavar="NAME", help=f"Split reasoning from content: {', '.join(REASONING_PARSERS)}.")
    add("--lora-modules", action="append", metavar="NAME=PATH ...", help="Adapters to serve. Needs --enable-lora.")


def run(args: argparse.Namespace) -> int:
    """Serve a model over OpenAI's HTTP API."""
    options = engine_options(args)
    signal.signal(signal.SIGTERM, exit_terminated)
    if options.node_rank:
        from surefoot.engine.launcher import serve_node

        serve_node(options)
        return 0
    if args.lora_modules and not options.enable_lora:
        raise ConfigError("--lora-modules needs --enable-lora. Add it.")
    updates = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")
    inherited_key = os.environ.get("VLLM_API_KEY")
    server_options = ServerOptions(
        model_names=args.served_model_name or [options.model],
        api_keys=list(dict.fromkeys(args.api_key or ([inherited_key] if inherited_key else []))),
        public_metrics=args.public_metrics,
        allowed_hosts=[args.host, *read_names("--allowed-hosts", args.allowed_hosts)],
        allowed_origins=read_names("--allowed-origins", args.allowed_origins),
        max_num_queued_reqs=args.max_num_queued_reqs,
        shutdown_timeout=args.shutdown_timeout,
        enable_auto_tool_choice=args.enable_auto_tool_choice,
        tool_call_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
        lora_modules=[read_lora_module(text) for text in args.lora_modules or ()],
        allow_lora_updates=options.enable_lora and updates,
    )
    with claim_port(args.host, args.port) as listener:
        from surefoot.frontend.async_client import AsyncEngineClient
        from surefoot.server.lifecycle import run_server

        run_server(AsyncEngineClient.open(options), server_options, listener)
    return 0
