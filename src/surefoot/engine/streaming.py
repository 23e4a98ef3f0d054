"""Drives the engine from the calling thread."""

from collections.abc import Generator, Sequence

from surefoot.engine.core import EngineCore
from surefoot.scheduler.request import Request, Update


def stream_updates(engine: EngineCore, requests: Sequence[Request]) -> Generator[Update, None, None]:
    """Runs the requests to their ends. An error, Ctrl-C or closing the iterator leaves the engine idle and usable."""
    try:
        for request in requests:
            engine.add(request)
        while engine.has_work:
            for update in engine.step():
                if update.error:
                    raise update.error
                yield update
    except BaseException:
        if not engine.fatal_error:
            engine.reset()
        raise
