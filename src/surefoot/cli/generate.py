"""`surefoot generate`: one prompt, one reply."""

import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from surefoot.cli.printing import print_reply
from surefoot.engine.options import EngineOptions
from surefoot.engine.outputs import CompletionOutput
from surefoot.engine.sampling_params import SamplingParams
from surefoot.errors import ConfigError

if TYPE_CHECKING:
    from surefoot.engine.core import Engine

DEFAULT_MAX_TOKENS = 1024


def generate(
    options: EngineOptions,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The user's message, or with --raw the whole text.")],
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    max_tokens: Annotated[
        int | None, typer.Option(help=f"The longest reply. Default: the checkpoint's, or {DEFAULT_MAX_TOKENS}.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the checkpoint's, or 1.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Keep the likeliest tokens that add up to this share.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Keep this many of the likeliest tokens.")] = None,
    min_p: Annotated[float | None, typer.Option(help="Drop tokens below this share of the likeliest one.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the reply before this text. May be repeated.")] = None,
) -> None:
    """Print the reply to one prompt.

    Standard output gets only the reply. Here --seed is the seed of the request itself.
    """
    flags = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p}
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    given |= {"seed": options.seed, "stop": stop}
    SamplingParams(**given)  # A bad value is refused before the wait for the model.

    from surefoot.engine.core import Engine

    with closing(Engine(options)) as engine:
        params = SamplingParams(**{"max_tokens": DEFAULT_MAX_TOKENS, **engine.sampling_defaults, **given})
        (request,) = engine.intake.requests(_encode(engine, prompt, raw), params)
        reply = CompletionOutput(0)
        began = time.perf_counter()
        print_reply(engine, request, reply)
        print(_summary(engine, reply, time.perf_counter() - began), file=sys.stderr)


def _encode(engine: "Engine", prompt: str, raw: bool) -> list[int]:
    if raw:
        return engine.intake.encode(prompt)
    if not engine.tokenizer.has_chat_template:
        raise ConfigError(f"{engine.options.model} has no chat template. Add --raw, or give one with --chat-template.")
    return engine.tokenizer.encode_chat([{"role": "user", "content": prompt}])


def _summary(engine: "Engine", reply: CompletionOutput, seconds: float) -> str:
    stats, tokens = engine.stats(), len(reply.token_ids)
    cut_off = " (the limit)" if reply.finish_reason == "length" else ""
    parts = [
        f"{stats.counters.prompt_tokens} prompt tokens, {tokens} generated{cut_off} in {seconds:.2f} s, "
        f"{tokens / seconds:.1f} tokens/s"
    ]
    for name, runner in engine.graph_report()["runners"].items():
        parts.append(f"{name} steps: " + ", ".join(f"{count} {path}" for path, count in runner["steps"].items()))
    if stats.acceptance:
        length = stats.acceptance.mean_acceptance_length
        parts.append("nothing was drafted" if length is None else f"mean acceptance length {length:.2f}")
    return "; ".join(parts)
