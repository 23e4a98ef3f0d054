"""`surefoot verify`: the promise, checked on the operator's own model, flags and machine."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from surefoot.cli.args import add_engine_arguments, engine_options
from surefoot.cli.serve import add_server_arguments

if TYPE_CHECKING:
    from surefoot.verify import Difference, Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_engine_arguments(parser)
    # A line that serves can be verified by changing one word.
    add_server_arguments(parser, "server options, which have no effect here")


def run(args: argparse.Namespace) -> int:
    """Check that these flags give the answers of the reference run, and show which fast paths ran.

    Takes the flags of serve. Exits with 1 if any token id or logprob differs.
    """
    options = engine_options(args)

    from surefoot.verify import verify

    verdict = verify(options)
    if args.json:
        print(json.dumps(asdict(verdict), indent=2))
    else:
        _print_table(verdict)
    return 0 if verdict.same else 1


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
    if verdict.mean_acceptance_length is not None:
        print(f"Mean acceptance length: {verdict.mean_acceptance_length:.2f}")
    if verdict.first_difference:
        print(f"The answers DIFFER from the reference run, first in {_describe(verdict.first_difference)}.")
    else:
        print(f"All {verdict.replies} replies equal the reference run in every token id and logprob.")


def _describe(difference: "Difference") -> str:
    return (
        f'round "{difference.round}", reply {difference.reply}, token {difference.position}: '
        f"id {difference.token_id} (logprob {difference.logprob}), where the reference has "
        f"id {difference.reference_token_id} (logprob {difference.reference_logprob})"
    )
