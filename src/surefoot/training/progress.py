"""Shows how far a phase has come: a bar on a terminal, and otherwise a line now and then."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_PER_LINE = 30

Show = Callable[[float, str], None]


@contextmanager
def progress(phase: str, total_seconds: float) -> Iterator[Show]:
    """Gives a function to call with the seconds spent and the latest figures."""
    console = Console(stderr=True)
    columns = TextColumn(phase), BarColumn(20), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal)
    task = bar.add_task("", total=total_seconds)
    unprinted, printed_at = "", -math.inf

    def show(seconds: float, figures: str) -> None:
        nonlocal unprinted
        unprinted = f"{_clock(seconds)} of {_clock(total_seconds)}, {figures}"
        bar.update(task, completed=seconds, description=unprinted)
        if time.monotonic() - printed_at >= _SECONDS_PER_LINE:
            print_line()

    def print_line() -> None:
        nonlocal unprinted, printed_at
        if unprinted and not console.is_terminal:
            console.out(f"{phase}: {unprinted}", highlight=False)
        unprinted, printed_at = "", time.monotonic()

    with bar:
        yield show
    print_line()


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"
