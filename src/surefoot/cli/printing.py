"""Shows work as it goes: a reply, or a count."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar

from tqdm import tqdm

from surefoot.outputs import CompletionOutput, append_delta

if TYPE_CHECKING:
    from surefoot.frontend.client import InprocClient, Prepared

_Item = TypeVar("_Item")
_LOG_SECONDS = 30


def print_reply(engine: "InprocClient", prepared: "Prepared", reply: CompletionOutput) -> None:
    """Fills `reply` on the way, so that the caller has what was printed even after an interruption."""
    try:
        with closing(engine.run([prepared])) as updates:
            for update in updates:
                append_delta(reply, update.delta)
                print(update.delta.text, end="", flush=True)
    finally:
        print(flush=True)


def progress_bar(items: Iterable[_Item], title: str, total: int, done: int = 0) -> Iterator[_Item]:
    """On standard error. If that is a log and not a terminal, it is drawn only now and then."""
    pause = 0.1 if sys.stderr.isatty() else _LOG_SECONDS
    yield from tqdm(
        items, title, total, leave=False, initial=done, unit="prompt", mininterval=pause, maxinterval=pause, delay=pause
    )
