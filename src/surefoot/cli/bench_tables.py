"""The figures of `surefoot bench`, as tables."""

from collections.abc import Callable, Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Column, Table

from surefoot.bench.figures import Figures, Latency
from surefoot.bench.profile import Profile


def _number(value: float | None, decimals: int = 0) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"


def _percentiles(latency: Latency | None) -> str:
    if latency is None:
        return "-"
    return " / ".join(_number(value, int(value < 100)) for value in (latency.p50, latency.p90, latency.p99))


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
    "First token": lambda run: _percentiles(run.first_token_ms),
    "Between tokens": lambda run: _percentiles(run.between_tokens_ms),
    "Per token": lambda run: _percentiles(run.per_token_ms),
}


def print_tables(title: str, runs: Sequence[Figures]) -> None:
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
        share = (working + (waiting or 0)) / profile.step_ms
        table.add_row(name, _number(calls, 1), _number(working, 3), _number(waiting, 3), f"{share:.1%}")

    for op in profile.ops:
        add(op.op, op.calls, op.working_ms, op.waiting_ms)
    if profile.python_ms:
        add("Python, in eager steps and breaks", None, profile.python_ms)
    add("Host, with the device idle", None, profile.host_ms)
    waiting = sum(op.waiting_ms for op in profile.ops)
    add(f"Mean of {profile.steps:,} steps", sum(op.calls for op in profile.ops), profile.step_ms - waiting, waiting)
    return table
