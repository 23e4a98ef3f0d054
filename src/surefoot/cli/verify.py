"""`surefoot verify`: the promise, checked on the operator's own model, flags and machine."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from surefoot.cli.args import add_engine_arguments, engine_options, integer
from surefoot.cli.parser import UsageError
from surefoot.cli.serve import add_server_arguments
from surefoot.host.memory import importing_torch

if TYPE_CHECKING:
    from surefoot.verify.local import Difference, Verdict

_URL_SECONDS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (MODEL | --url URL [MODEL]) [options]"
    add = parser.add_argument
    add("--json", action="store_true", help="Print the result as JSON.")
    add("--url", metavar="URL", help="Check this OpenAI-compatible server, with --api-key. Without MODEL, its first.")
    add("--time-limit", type=integer(1, 86_400), metavar="SECONDS", help=f"For --url. Default: {_URL_SECONDS}.")
    add_engine_arguments(parser, optional_model=True)
    # A line that serves can be verified by changing one word.
    add_server_arguments(parser, "server options, which have no effect here")


def run(args: argparse.Namespace) -> int:
    """Check that these flags give the answers of the reference run, and show which fast paths ran.

    Takes the flags of serve. Exits with 1 if any token id or logprob differs, or if a model drafter is dead.

    With --url, check that a running server's replies do not change on a repeat, as a stream, under load, with a warm
    cache or in rescoring, and that its drafts are accepted. Exits with 1 for a fault, and 2 if there is no verdict.
    """
    if args.url is not None:
        from surefoot.cli import verify_url

        return verify_url.run(args, args.time_limit or _URL_SECONDS)
    if args.model is None:
        raise UsageError("Give a MODEL to load, or the --url of a server. See surefoot verify --help.")
    if args.time_limit is not None:
        raise UsageError("--time-limit is for a server. Give its --url, or leave the limit out.")
    options = engine_options(args)

    with importing_torch():
        from surefoot.verify.local import verify

    verdict = verify(options)
    if args.json:
        print(json.dumps(asdict(verdict), indent=2))
    else:
        _print_table(verdict)
    return 0 if verdict.passed else 1


def _print_table(verdict: "Verdict") -> None:
    table = Table("Fast path", "Ran", "Same answers", "First difference")
    for path in verdict.paths:
        table.add_row(
            path.name,
            f"yes, {path.count:,} {path.unit}" if path.ran else "no",
            {True: "[green]yes", False: "[red]NO", None: "-"}[path.same],
            _describe(path.first_difference) if path.first_difference else "",
        )
    Console().print(table)
    for name, runner in verdict.report["runners"].items():
        reasons = "".join(f"; {reason}" for reason in runner["reasons"])
        print(
            f"{name}: mode {runner['mode']}, {runner['checked_graphs']} of {runner['graphs']} graphs checked against "
            f"eager, {runner['steps']['eager']} eager steps{reasons}"
        )
    _print_drafters(verdict)
    if verdict.first_difference:
        print(f"The answers DIFFER from the reference run, first in {_describe(verdict.first_difference)}.")
    else:
        print(f"All {verdict.replies} replies equal the reference run in every token id and logprob.")


def _print_drafters(verdict: "Verdict") -> None:
    drafters = (verdict.report["drafting"] or {}).get("drafters", {})
    for kind, drafter in drafters.items():
        if drafts := drafter["drafts"]:
            print(f"{kind} drafts: mean acceptance length {1 + drafter['accepted_tokens'] / drafts:.2f}")
        else:
            print(f"{kind} drafts: none" + (f"; {drafter['explanation']}" if drafter["explanation"] else ""))
    if check := verdict.drafter_check:
        name = f"The drafter {drafters['model']['model']}"
        drafted = f"It drafted {check.accepted_tokens} of {check.new_tokens} tokens that were new to their context"
        if check.verdict == "sound":
            print(f"{name} works. {drafted}.")
        elif check.verdict == "dead":
            print(
                f"{name} is DEAD. {drafted}, which guessing could do. It changes no answer, and gains nothing. "
                "Likely causes: it was made for another target, or its weights are untrained or damaged."
            )
        else:
            print(
                f"{name} was not judged. That takes real weights, a tokenizer, room for drafts, and longer or more "
                "varied replies."
            )


def _describe(difference: "Difference") -> str:
    return (
        f'round "{difference.round}", reply {difference.reply}, token {difference.position}: '
        f"id {difference.token_id} (logprob {difference.logprob}), where the reference has "
        f"id {difference.reference_token_id} (logprob {difference.reference_logprob})"
    )
