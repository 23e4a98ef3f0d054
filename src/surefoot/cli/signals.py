"""What Ctrl-C and SIGTERM do."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn


def exit_interrupted(*_: object) -> NoReturn:
    """Raises nothing: an import or a download can swallow a KeyboardInterrupt, or turn it into another error."""
    os._exit(130)


def exit_terminated(*_: object) -> NoReturn:
    os._exit(0)


@contextmanager
def interruptible() -> Iterator[None]:
    """In this block the first Ctrl-C raises KeyboardInterrupt. A second one exits, so no clean-up is left half done."""

    def interrupt(*_: object) -> NoReturn:
        signal.signal(signal.SIGINT, exit_interrupted)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def on_first_signal(action: Callable[[], None]) -> Iterator[list[int]]:
    """Gives the signals caught. A second one ends the process at once, which loses only the work not yet saved."""
    caught: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def catch(number: int, _frame: object) -> None:
        caught.append(number)
        action()
        restore()

    before = {number: signal.signal(number, catch) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        restore()
