"""Notices that a client has left."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Receive


@contextmanager
def watching(receive: Receive) -> Iterator[asyncio.Task[None]]:
    """For once the body has been read. The task ends when the connection does."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    gone = asyncio.create_task(disconnect())
    try:
        yield gone
    finally:
        gone.cancel()
