"""What Ctrl-C and SIGTERM do."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn


def exit_interrupted(number: int, _frame: object) -> NoReturn:
    _exit(number, 128 + number)


def exit_terminated(number: int, _frame: object) -> NoReturn:
    """For a server, which is meant to end so."""
    _exit(number, 0)


def _exit(number: int, status: int) -> NoReturn:
    """Raises nothing: an import or a download can swallow a KeyboardInterrupt, or turn it into another error."""
    with suppress(OSError):
        os.write(2, f"Stopped by {signal.Signals(number).name}.\n".encode())
    os._exit(status)


def before_exit(clean_up: Callable[[], None]) -> None:
    """For a server: the handlers above leave no block, so nothing else cleans up."""

    def stop(number: int, frame: object) -> NoReturn:
        clean_up()
        (exit_terminated if number == signal.SIGTERM else exit_interrupted)(number, frame)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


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
