"""Drops clients that have stopped reading."""

import asyncio
import logging
from collections.abc import Callable, Iterable

_log = logging.getLogger(__name__)

PATIENCE_SECONDS = 30


async def drop_stalled_clients(connections: Callable[[], Iterable[asyncio.WriteTransport]]) -> None:
    """Runs until it is cancelled. A dropped connection ends its request as a disconnect does."""
    before: dict[asyncio.WriteTransport, int] = {}
    while True:
        await asyncio.sleep(PATIENCE_SECONDS)
        # Writers wait once a buffer is full, so that of a stalled client stops changing.
        unsent = {connection: size for connection in connections() if (size := connection.get_write_buffer_size())}
        if stalled := [connection for connection, size in unsent.items() if before.get(connection) == size]:
            _log.warning("Dropped %d connection(s) that read nothing for %g s.", len(stalled), PATIENCE_SECONDS)
        for connection in stalled:
            connection.abort()
        before = unsent
