"""`surefoot verify --url`: the same question, asked of a running server."""

import argparse
import json
import sys
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Column, Table

from surefoot.cli.args import check_url_arguments, engine_options, key_for_url
from surefoot.errors import ConfigError
from surefoot.frontend.api_client import OutOfTimeError, printable
from surefoot.verify.url.battery import Check, Verdict, verify_url
from surefoot.verify.url.comparison import Difference

_NO_VERDICT = 2


def run(args: argparse.Namespace, seconds: int) -> int:
    key = key_for_url(args.api_key[0] if args.api_key else None)
    try:
        check_url_arguments(args, engine_options(args))
        verdict = verify_url(args.url, key, args.model, seconds, args.seed or 0)
    except ConfigError as error:
        remedy = [f"The limit was {seconds} s. Raise --time-limit."] * isinstance(error, OutOfTimeError)
        print("error:", *str(error).splitlines(), *remedy, file=sys.stderr)
        return _NO_VERDICT
    if args.json:
        print(json.dumps(asdict(verdict), indent=2))
    else:
        _print_table(verdict)
        _print_conclusion(verdict)
    return 0 if verdict.passed else 1


def _print_table(verdict: Verdict) -> None:
    report = verdict.report
    print(f"{printable(report['model'])} at {report['url']}, by {report['route']}, in {report['seconds']:.0f} s")
    table = Table(*(Column(name, overflow="fold") for name in ("Check", "Result", "Details")), box=box.MARKDOWN)
    for check in verdict.paths:
        table.add_row(check.name, _result(check), " ".join(filter(None, [_counts(check), check.seen, *check.limits])))
    # A reason may quote the server, which is no markup.
    Console(markup=False, emoji=False, highlight=False).print(table)
    if verdict.mean_acceptance_length is not None:
        print(f"Mean acceptance length: {verdict.mean_acceptance_length:.2f}")


def _result(check: Check) -> str:
    if check.failed:
        return "NOT ACCEPTED" if check.same is None else "TEXT DIFFERS" if check.text_differs else "LOGPROBS DIFFER"
    if not check.ran:
        return "not run"
    return ("accepted" if check.same is None else "same") + ", limited" * bool(check.limits)


def _counts(check: Check) -> str | None:
    if check.same is None:
        return None
    if check.same:
        return f"{check.count} replies."
    gap = f" Logprobs differ by up to {check.largest_logprob_difference:.2g}." * bool(check.largest_logprob_difference)
    return (
        f"Of {check.count} replies, {check.text_differs} differ in text or tokens, "
        f"and {check.only_logprobs_differ} only in logprobs.{gap}"
    )


def _print_conclusion(verdict: Verdict) -> None:
    failed = [check for check in verdict.paths if check.failed]
    for check in failed:
        print(_describe(check.first_difference) if check.first_difference else f"{check.name}: {check.seen}")
    if failed:
        others = " --json has the requests for the others." * (len(failed) > 1)
        print(f'\nTo see the fault of "{failed[0].name}", run this.{others}\n', *failed[0].commands, "", sep="\n")
        print("The drafts are NOT ACCEPTED." if verdict.same else "The answers DIFFER.")
        return
    partial = [check.name for check in verdict.paths if check.limits]
    rest = f" Not run, or not in full: {', '.join(partial)}." * bool(partial)
    print(f"No difference in {verdict.replies} replies.{rest}")


def _describe(found: Difference) -> str:
    parts = []
    if found.position is not None:
        token = _token(found.token_id, found.token, found.logprob)
        reference = _token(found.reference_token_id, found.reference_token, found.reference_logprob)
        parts.append(f"token {found.position} is {token}, where the reference has {reference}")
    if found.other_token_at not in (None, found.position):
        parts.append(f"token {found.other_token_at} is another token")
    if found.character is not None:
        parts.append(f"from character {found.character} the text is {found.text!r}, not {found.reference_text!r}")
    return f"{found.round}, reply {found.reply}: {'; '.join(parts)}."


def _token(token_id: int | None, text: str | None, logprob: float | None) -> str:
    """`repr` spells out what could steer a terminal."""
    facts = ", ".join(
        f"{name} {value}" for name, value in (("id", token_id), ("logprob", logprob)) if value is not None
    )
    return " ".join(filter(None, [None if text is None else repr(text[:40]), facts and f"({facts})"])) or "missing"
