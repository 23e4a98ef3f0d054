"""Bounds what a connection may cost before it has a request, and drops clients that have stopped reading."""

import asyncio
import logging
import math
import re
import sys
import time
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from surefoot.server.http import early_error_response

_log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 64 << 10  # A request's line and headers together. Also the trailers of a chunked body.
HEAD_SECONDS = 20  # For a connection's first request.
KEEP_ALIVE_SECONDS = 75  # Longer than clients and proxies keep an idle connection, so none reuses one that is closing.
STALL_SECONDS = 30

_LINGER_SECONDS = 2  # Closed at once, a client that is busy sending would see a broken pipe and not the error.
_SECONDS_BETWEEN_WARNINGS = 600
_PARSED_BYTES_PER_TURN = 4 << 10  # Of the loop. h11 is slow on tiny chunks.
_REQUEST_LINE = re.compile(rb"[A-Z]+ (/[^?\s]*)")
_INPUT = memoryview(bytearray(MAX_HEAD_BYTES))  # All connections share it, as each read is taken out at once.


class ConnectionLimit:
    def __init__(self, most: int) -> None:
        self.most = most
        self.idle: dict[Connection, asyncio.TimerHandle] = {}  # With their deadlines, the longest idle first.
        self._warned_at = -math.inf

    def warn(self, cause: str) -> None:
        if (now := time.monotonic()) - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            _log.warning("Too many connections: %s.", cause)

    def handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """If something else has used up the files, asyncio would log a traceback for every try to accept."""
        if "socket" in context and isinstance(error := context.get("exception"), OSError):
            self.warn(f"{error.strerror}. New ones wait")
        else:
            loop.default_exception_handler(context)


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """uvicorn's other protocol, httptools, buffers headers, trailers and pipelined requests without a limit."""

    def __init__(self, limit: ConnectionLimit, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limit = limit
        self._discards_input = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_if_idle_in(HEAD_SECONDS)
        if len(self.connections) > self._limit.most:
            self._limit.warn(f"the limit is {self._limit.most:,} (see ulimit -n). The longest idle ones are closed")
            longest_idle = next(iter(self._limit.idle))
            if longest_idle is self:
                self._refuse(503, f"The server is full: it takes {self._limit.most:,} connections. Retry later.")
            longest_idle._cancel_deadline()
            longest_idle.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        """No more than fits the limit, as h11 applies that only to what is left after it has parsed all it can."""
        if self._discards_input:
            return _INPUT
        room = MAX_HEAD_BYTES - len(self.conn.trailing_data[0])
        in_plain_body = self.conn.their_state is h11.SEND_BODY and not self._is_chunked()
        return _INPUT[: room if in_plain_body else min(room, _PARSED_BYTES_PER_TURN)]

    def buffer_updated(self, nbytes: int) -> None:
        if self._discards_input:
            return
        self.data_received(bytes(_INPUT[:nbytes]))
        if not self._discards_input and len(self.conn.trailing_data[0]) == MAX_HEAD_BYTES:
            self._discards_input = True  # Pipelined requests. The client sends them again once the connection closes.
            self.shutdown()

    def handle_events(self) -> None:
        super().handle_events()
        if self.conn.our_state is h11.SEND_RESPONSE and not self._discards_input:
            self._cancel_deadline()

    def on_response_complete(self) -> None:
        self._close_if_idle_in(KEEP_ALIVE_SECONDS)  # uvicorn's own timer ends with the first byte that arrives.
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this while it handles h11's error."""
        if getattr(sys.exception(), "error_status_hint", None) != 431:
            self._refuse(400, "The request is not valid HTTP/1.1. Check that the URL starts with http, not https.")
        else:
            in_url = self.conn.our_state is h11.IDLE and b"\n" not in self.conn.trailing_data[0]
            status, what = (414, "The URL is") if in_url else (431, "The headers are")
            self._refuse(status, f"{what} longer than the limit of {MAX_HEAD_BYTES >> 10} KiB. Send less.")

    def _should_upgrade(self) -> bool:
        """Java's client offers HTTP/2 with every request, and uvicorn would log advice on WebSockets each time."""
        return False

    def _is_chunked(self) -> bool:
        return any(name == b"transfer-encoding" for name, _ in self.headers)

    def _path(self) -> str | None:
        """Of the request that is being read, if that much of it is there."""
        if self.conn.our_state is h11.SEND_RESPONSE:
            return str(self.scope["path"])
        line = _REQUEST_LINE.match(self.conn.trailing_data[0])
        return line[1].decode("latin-1") if line else None

    def _refuse(self, status: int, message: str) -> None:
        self._discards_input = True
        if self.cycle:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            error = early_error_response(status, message, self._path())
            head = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=error.raw_headers)
            self.transport.write(self.conn.send(head) + error.body)
        self.flow.resume_reading()
        self._close_if_idle_in(_LINGER_SECONDS)

    def shutdown(self) -> None:
        if self.conn.their_state is h11.ERROR:
            self.transport.close()
        else:
            super().shutdown()

    def _close_if_idle_in(self, seconds: float) -> None:
        self._cancel_deadline()
        self._limit.idle[self] = self.loop.call_later(seconds, self.transport.close)

    def _cancel_deadline(self) -> None:
        if deadline := self._limit.idle.pop(self, None):
            deadline.cancel()


async def drop_stalled_clients(connections: Callable[[], Iterable[asyncio.WriteTransport]]) -> None:
    """Runs until it is cancelled. A dropped connection ends its request as a disconnect does."""
    before: dict[asyncio.WriteTransport, int] = {}
    while True:
        await asyncio.sleep(STALL_SECONDS)
        # Writers wait once a buffer is full, so that of a stalled client stops changing.
        unsent = {connection: size for connection in connections() if (size := connection.get_write_buffer_size())}
        if stalled := [connection for connection, size in unsent.items() if before.get(connection) == size]:
            _log.warning("Dropped %d connection(s) that read nothing for %g s.", len(stalled), STALL_SECONDS)
        for connection in stalled:
            connection.abort()
        before = unsent
