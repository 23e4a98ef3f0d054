"""Runs any number of requests while holding only a few."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import islice

from surefoot.engine.core import Engine
from surefoot.engine.request import Request, Update
from surefoot.engine.streaming import stream_updates


def feed(
    engine: Engine, requests: Iterator[Request], width: int, has_room: Callable[[], bool] = lambda: True
) -> Generator[Update, None, None]:
    """Keeps `width` requests in the engine, taking the next from `requests` only when one has ended.

    While `has_room` says no, none is taken unless the engine would go idle.
    """
    first = list(islice(requests, width))
    unfinished = len(first)
    with closing(stream_updates(engine, first)) as updates:
        for update in updates:
            yield update
            if not update.final:
                continue
            unfinished -= 1
            if not unfinished or has_room():
                for request in islice(requests, width - unfinished):
                    engine.add(request)
                    unfinished += 1
