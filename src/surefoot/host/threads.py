"""Work that may never return, such as a read of a network's files. A process would wait for a pool's thread at exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_daemon_thread(work: Callable[[], Result]) -> Future[Result]:
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # A panic in a Rust library is no Exception, and the caller would wait for ever.
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


async def off_the_loop(work: Callable[..., Result], *arguments: object) -> Result:
    """For work that may wait for long, and would fill the event loop's own threads."""
    return await asyncio.wrap_future(in_daemon_thread(lambda: work(*arguments)))
