"""Notices that a client has left."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Receive


@contextmanager
def watching(receive: Receive, left: threading.Event) -> Iterator[asyncio.Task[None]]:
    """For once the body has been read. When the connection ends, so does the task, and `left` is set."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        left.set()

    gone = asyncio.create_task(disconnect())
    try:
        yield gone
    finally:
        gone.cancel()
