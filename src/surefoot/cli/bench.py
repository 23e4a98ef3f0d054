"""`surefoot bench`: throughput and latency, of a model or of a running server."""

import argparse
import json
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from rich import box
from rich.console import Console
from rich.table import Column, Table

from surefoot.bench.figures import DrafterUse, Drafts, Figures, Latency, Trace, summarize
from surefoot.bench.profile import Profile, check_profiled
from surefoot.bench.workloads import (
    RunOptions,
    Task,
    Workload,
    WorkloadName,
    built_in,
    from_file,
    run_length,
    salted,
)
from surefoot.bulk.prompt_file import Prompt
from surefoot.cli.args import add_engine_arguments, check_url_arguments, engine_options, integer, key_for_url
from surefoot.cli.printing import progress_bar
from surefoot.config.options import EngineOptions
from surefoot.errors import ConfigError
from surefoot.host.memory import importing_torch
from surefoot.sampling_params import SamplingParams

if TYPE_CHECKING:
    from surefoot.bench.local import LocalEngine

_WARM_UP = Prompt("Count to ten.", "The warm-up request")
_WARM_UP_TOKENS = 8
_MOST_FILLER_WORDS = 100_000_000


class _Subject(Protocol):
    """What is measured: a `LocalEngine` or a `RemoteServer`."""

    description: str

    def run(self, tasks: Sequence[Task], request: RunOptions, concurrency: int) -> Generator[Trace, None, None]:
        """Each of `concurrency` clients sends a prompt as soon as its last reply has ended. Yields them as they end."""

    def drafts(self) -> Drafts | None:
        """So far. None without a drafter."""

    def close(self) -> None: ...


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, [name.value for name in WorkloadName]
    add("--url", metavar="URL", help="Measure this server, which calls its model MODEL.")
    add("--api-key", metavar="KEY", help="The key of the server at --url. Default: $VLLM_API_KEY, or none.")
    add("--workload", action="append", choices=names, metavar="WORD ...", help="Any of %(choices)s. Default: chat.")
    add("--prompts", type=Path, metavar="FILE", help="Your own workload: a prompt on each line, as text or JSON.")
    add("--max-concurrency", action="append", type=integer(1, 1024), metavar="N ...", help="Clients. Default: 1.")
    add(
        "--num-prompts",
        type=integer(1, 100_000),
        help="Requests in a run. Default: 8 or the file's, and two for each client.",
    )
    add("--input-len", type=integer(0), help="Words of filler before each task, about a token each.")
    add("--output-len", type=integer(1), help="The longest reply. Default: the workload's.")
    add("--ignore-eos", action="store_true", help="Make every reply the longest.")
    add("--temperature", type=float, default=0, help="0 is greedy.")
    add("--raw", action="store_true", help="Send plain prompts, with no chat template.")
    add("--profile", action="store_true", help="Split a step into ops, waits and host time.")
    add("--json", action="store_true", help="Print the figures as JSON.")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Measure throughput and latency, of a model or of an OpenAI-compatible server.

    There is a run for each workload at each concurrency.
    """
    options = engine_options(args)
    check_url_arguments(args, options)
    SamplingParams(temperature=args.temperature, seed=options.seed)  # Refused before the wait for the model.
    levels, count = args.max_concurrency or [1], args.num_prompts
    if count and count < max(levels):
        raise ConfigError(f"{count} requests cannot be {max(levels)} at once. Raise --num-prompts.")
    if (args.input_len or 0) * run_length(count, max(levels)) > _MOST_FILLER_WORDS:
        raise ConfigError(f"A run's prompts may have {_MOST_FILLER_WORDS:,} words in all. Lower --input-len.")
    workloads = _workloads(args.workload, args.prompts, args.input_len, options.seed)
    warm_up = RunOptions(_WARM_UP_TOKENS, args.temperature, args.ignore_eos, args.raw, seed=0)
    runs = []
    with closing(_subject(options, args.url, args.api_key, args.profile)) as subject:
        list(subject.run(list(salted([_WARM_UP], 1)), warm_up, 1))
        for work in workloads:
            request = RunOptions(
                args.output_len or work.output_len, args.temperature, args.ignore_eos, args.raw, options.seed or 0
            )
            runs += [_measure(subject, work.name, work.take(count, n), request, n, args.profile) for n in levels]
    if args.json:
        report = {"model": options.model, "on": subject.description, "runs": [asdict(each) for each in runs]}
        print(json.dumps(report, indent=2))
    else:
        _print_tables(f"{options.model} on {subject.description}", runs)
    return 0


def _workloads(
    names: Sequence[str] | None, path: Path | None, input_len: int | None, seed: int | None
) -> list[Workload]:
    if path is None:
        return [built_in(WorkloadName(name), input_len, seed) for name in dict.fromkeys(names or ["chat"])]
    if names or input_len is not None:
        raise ConfigError("--workload and --input-len make built-in prompts, which --prompts replaces. Give one kind.")
    return [from_file(path)]


def _subject(options: EngineOptions, url: str | None, api_key: str | None, profile: bool) -> _Subject:
    if url is None:
        with importing_torch():
            if profile:
                check_profiled(options.device)
            from surefoot.bench.local import LocalEngine

        return LocalEngine(options)

    if profile:
        raise ConfigError("--profile cannot reach a running server. Leave out either it or --url.")
    from surefoot.bench.remote import RemoteServer

    return RemoteServer(url, options.model, key_for_url(api_key))


def _measure(
    subject: _Subject, name: str, tasks: Sequence[Task], request: RunOptions, concurrency: int, profile: bool
) -> Figures:
    traces: list[Trace] = []

    def send() -> None:
        traces.extend(progress_bar(subject.run(tasks, request, concurrency), f"{name}, {concurrency}", len(tasks)))

    before, split = subject.drafts(), None
    if profile:
        split = cast("LocalEngine", subject).profile(send)
    else:
        send()
    return summarize(name, concurrency, traces, before, subject.drafts(), split)


def _number(value: float | None, decimals: int = 0) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"


def _percentiles(latency: Latency | None) -> str:
    if latency is None:
        return "-"
    return " / ".join(_number(value, int(value < 100)) for value in (latency.p50, latency.p90, latency.p99))


def _use(drafter: DrafterUse | None) -> str:
    if drafter is None:
        return "-"
    speedup = "" if drafter.estimated_speedup is None else f", estimated {drafter.estimated_speedup:.2f}x"
    use = "in use" if drafter.in_use else f"not in use ({drafter.reason})"
    return f"{drafter.accepted_tokens:,} accepted, {use}{speedup}"


_ROWS: dict[str, Callable[[Figures], str]] = {
    "Requests": lambda run: _number(run.requests),
    "Seconds": lambda run: _number(run.seconds, 2),
    "Prompt tokens": lambda run: _number(run.prompt_tokens),
    "  found in the cache": lambda run: _number(run.cached_tokens),
    "Output tokens": lambda run: _number(run.output_tokens),
    "Requests/s": lambda run: _number(run.requests_per_second, 2),
    "Prompt tokens/s": lambda run: _number(run.prompt_tokens_per_second, 1),
    "Output tokens/s": lambda run: _number(run.output_tokens_per_second, 1),
    "Acceptance length": lambda run: _number(run.acceptance_length, 2),
    "Model drafter": lambda run: _use(run.drafters.get("model")),
    "Lookup": lambda run: _use(run.drafters.get("lookup")),
    "First token": lambda run: _percentiles(run.first_token_ms),
    "Between tokens": lambda run: _percentiles(run.between_tokens_ms),
    "Per token": lambda run: _percentiles(run.per_token_ms),
}


def _print_tables(title: str, runs: Sequence[Figures]) -> None:
    # Names are the user's text, and no markup. A pipe has no width at which figures would have to be folded.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000
    console.print(f"{title}\nLatencies are in ms: p50 / p90 / p99.")
    for workload, group in groupby(runs, lambda run: run.workload):
        columns = list(group)
        table = _table(workload, *(f"{run.concurrency} at once" for run in columns))
        for label, cell in _ROWS.items():
            if set(cells := [cell(run) for run in columns]) != {"-"}:
                table.add_row(label, *cells)
        console.print(table)
        for run in columns:
            if run.profile:
                console.print(_profile_table(f"{workload}, {run.concurrency} at once", run.profile))


def _table(first: str, *others: str) -> Table:
    figures = (Column(header, justify="right", overflow="fold") for header in others)
    return Table(Column(first, overflow="fold"), *figures, box=box.MARKDOWN)


def _profile_table(title: str, profile: Profile) -> Table:
    table = _table(title, "Calls", "Working, ms", "Waiting, ms", "Share")

    def add(name: str, calls: float | None, working: float, waiting: float | None = None) -> None:
        fraction = (working + (waiting or 0)) / profile.step_ms
        table.add_row(name, _number(calls, 1), _number(working, 3), _number(waiting, 3), f"{fraction:.1%}")

    for op in profile.ops:
        add(op.op, op.calls, op.working_ms, op.waiting_ms)
    if profile.python_ms:
        add("Python, in eager steps and breaks", None, profile.python_ms)
    add("Host, with the device idle", None, profile.host_ms)
    waiting = sum(op.waiting_ms for op in profile.ops)
    add(f"Mean of {profile.steps:,} steps", sum(op.calls for op in profile.ops), profile.step_ms - waiting, waiting)
    return table
