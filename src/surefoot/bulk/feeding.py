"""Runs any number of requests while holding only a few."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from surefoot.engine.core import EngineCore
from surefoot.engine.streaming import stream_updates
from surefoot.scheduler.request import Request, Update


def feed(
    engine: EngineCore, requests: Iterator[Request], width: int, has_room: Callable[[], bool] = lambda: True
) -> Generator[Update, None, None]:
    """Keeps `width` requests in the engine, taking the next from `requests` only when one has ended.

    While `has_room` says no, none is taken unless the engine would go idle.
    """
    unfinished = 0

    def newcomers() -> Iterator[Request]:
        nonlocal unfinished
        while unfinished < width and (not unfinished or has_room()) and (request := next(requests, None)):
            unfinished += 1
            yield request

    with closing(stream_updates(engine, list(newcomers()))) as updates:
        for update in updates:
            yield update
            if update.final:
                unfinished -= 1
                for request in newcomers():
                    engine.add(request)
