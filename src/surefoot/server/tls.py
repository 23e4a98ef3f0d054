"""TLS between a connection and its socket.

asyncio's own layer would take the connection out of our limits: it shows none before the handshake has ended, gives
each 256 KiB from its first moment, and does not count the socket's buffer among the bytes that a client has not read.
"""

import asyncio
import logging
import ssl
from contextlib import suppress
from typing import Any, cast

from surefoot.server.connections import Connection, ConnectionLimit
from surefoot.server.listener import Certificates

_log = logging.getLogger(__name__)

REFRESH_SECONDS = 5


class _EncryptingTransport:
    """What it does not define is the socket's transport's, which therefore holds every unsent byte."""

    def __init__(self, plain: asyncio.Transport, context: ssl.SSLContext) -> None:
        self.plain = plain
        self.incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self._outgoing, server_side=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with suppress(ssl.SSLError):  # The handshake has not ended, or the session has.
            while rest:
                rest = rest[self.tls.write(rest) :]
        self.flush()

    def close(self) -> None:
        with suppress(ssl.SSLError):  # It has sent close_notify, and need not wait for the client's.
            self.tls.unwrap()
        self.flush()
        self.plain.close()

    def flush(self) -> None:
        if (records := self._outgoing.read()) and not self.plain.is_closing():
            self.plain.write(records)


class TlsConnection(Connection):
    """To the limits, a connection in its handshake is one that has sent no request yet."""

    def __init__(self, certificates: Certificates, limit: ConnectionLimit, **arguments: Any) -> None:
        super().__init__(limit, **arguments)
        self._context = certificates.context

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._secure = _EncryptingTransport(transport, self._context)
        super().connection_made(cast(asyncio.Transport, self._secure))
        self.scheme = "https"

    def buffer_updated(self, nbytes: int) -> None:
        if self._discards_input:
            return
        self._secure.incoming.write(self.get_buffer(nbytes)[:nbytes])
        while not self._discards_input and not self.transport.is_closing() and (count := self._decrypt()):
            super().buffer_updated(count)
        self._secure.flush()

    def _decrypt(self) -> int:
        """Into the connection's buffer. The first reads carry out the handshake."""
        room = self.get_buffer(-1)
        try:
            if count := cast(int, self._secure.tls.read(len(room), room)):
                return count
        except ssl.SSLWantReadError:
            return 0
        except ssl.SSLError as error:
            _log.debug("TLS with %s failed: %s", self.client, error.reason)
            if error.reason == "HTTP_REQUEST":
                self.transport = self._secure.plain
                self._refuse(400, "This server speaks TLS. Start the URL with https, not http.")
                return 0
        self.transport.close()
        return 0


async def refresh_certificates(certificates: Certificates) -> None:
    """Runs until it is cancelled."""
    while True:
        await asyncio.sleep(REFRESH_SECONDS)
        await asyncio.to_thread(certificates.refresh)
