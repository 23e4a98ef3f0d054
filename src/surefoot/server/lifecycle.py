"""The server's life: it answers while the model loads, and runs until a signal comes or no core can be started."""

import asyncio
import logging
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import cast

import uvicorn

from surefoot.errors import public_cause
from surefoot.frontend.async_client import AsyncEngineClient
from surefoot.frontend.replicas.pool import ReplicaPool
from surefoot.host.memory import tune_for_serving
from surefoot.host.threads import off_the_loop
from surefoot.server.app import create_app, create_starting_app
from surefoot.server.connections import (
    KEEP_ALIVE_SECONDS,
    MAX_HEAD_BYTES,
    Connection,
    ConnectionLimit,
    drop_stalled_clients,
)
from surefoot.server.listener import Listener
from surefoot.server.logs import AccessLog, log_status
from surefoot.server.lora import ServedModels
from surefoot.server.middleware import Outermost, UntilReady
from surefoot.server.options import ServerOptions
from surefoot.server.tls import TlsConnection, refresh_certificates

_log = logging.getLogger(__name__)

_SECONDS_TO_REPORT_DEATH = 2  # For `/health` to be asked before the process ends.
_SECONDS_TO_FLUSH = 1  # For clients to take their last bytes.
_SPARE_FILES = 256  # For the server's own, and for connections that are accepted and not yet counted.
_SPARE_CONNECTIONS = 16384  # Beside one for each request that may be queued.


def run_server(pool: ReplicaPool, options: ServerOptions, listener: Listener) -> None:
    """If the engine does not start, or is lost for good, this raises the cause."""
    asyncio.run(_serve(pool, options, listener))


class _Server(uvicorn.Server):
    def __init__(self, pool: ReplicaPool, options: ServerOptions, listener: Listener) -> None:
        files = _raise_file_limit()
        spare = min(_SPARE_FILES, files // 2)
        limit = ConnectionLimit(min(files - spare, options.max_num_queued_reqs + _SPARE_CONNECTIONS))
        asyncio.get_running_loop().set_exception_handler(limit.handle_loop_error)
        connection = partial(TlsConnection, listener.certificates) if listener.certificates else Connection
        self._access_log = AccessLog(options)
        self._failure: str | None = None  # Of the start.
        starting = create_starting_app(options, listener.on_loopback, lambda: self._failure)
        self._gate = UntilReady(Outermost(starting, options, self._access_log), options.root_path)
        config = uvicorn.Config(
            self._gate,
            http=cast(type[Connection], partial(connection, limit)),
            h11_max_incomplete_event_size=MAX_HEAD_BYTES - 1,
            backlog=spare // 4,  # A connection is counted three turns after it is accepted.
            ws="none",
            server_header=False,
            lifespan="off",
            log_config=None,
            access_log=False,  # It would give a URL's query. See AccessLog.
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        config.load()  # Its imports would otherwise come after the log has said that the server is ready.
        super().__init__(config)
        self._pool, self._options, self._on_loopback = pool, options, listener.on_loopback
        self._is_serving = False
        self._drain_until = 0.0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)  # asyncio has one number for this and for the accepts in a turn.

    async def load(self) -> AsyncEngineClient:
        def open_models() -> tuple[AsyncEngineClient, ServedModels]:
            return (engine := AsyncEngineClient(self._pool)), ServedModels(engine, self._options)

        try:
            engine, models = await off_the_loop(open_models)
            app = create_app(engine, models, self._options, self._on_loopback)
        except Exception as error:
            self._give_up(public_cause(error))
            raise
        self._gate.settle(Outermost(app, self._options, self._access_log))
        self._is_serving = True
        return engine

    def connections(self) -> list[asyncio.Transport]:
        return [connection.transport for connection in self.server_state.connections]

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Only a first SIGTERM waits for open requests."""
        drains = sig == signal.SIGTERM and self._is_serving and not self.should_exit
        self._drain_until = time.monotonic() + self._options.shutdown_timeout if drains else 0.0
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        left = max(0.0, self._drain_until - time.monotonic())
        if self._is_serving:
            _log.info("Shutting down. %d open request(s) have %.0f s to end.", len(self.server_state.tasks), left)
        else:
            self._give_up(self._failure or "The server was shut down while the model loaded.")
        emptied = asyncio.create_task(super().shutdown(sockets))  # Stops listening, and waits for the connections.
        while not emptied.done() and time.monotonic() < self._drain_until:
            await asyncio.wait([emptied], timeout=0.1)
        await asyncio.to_thread(self._pool.close)  # Gives every request that is left an error to end on.
        await asyncio.wait([emptied], timeout=_SECONDS_TO_FLUSH)
        for connection in self.connections():
            connection.abort()
        await asyncio.wait([emptied], timeout=_SECONDS_TO_FLUSH)
        self._access_log.flush()

    def _give_up(self, cause: str) -> None:
        self._failure = cause
        self._gate.settle(None)


async def _serve(pool: ReplicaPool, options: ServerOptions, listener: Listener) -> None:
    server = _Server(pool, options, listener)
    chores = [asyncio.create_task(drop_stalled_clients(server.connections))]
    if options.enable_ssl_refresh and listener.certificates:
        chores.append(asyncio.create_task(refresh_certificates(listener.certificates)))

    async def run_engine() -> None:
        """Ends only with an error."""
        try:
            engine = await server.load()
            _tune_process()
            _log.info("Clients need %s API key.", "an" if options.api_keys else "no")
            _log.info("Serving %s at %s", options.model_names[0], listener.url)
            if not options.disable_log_stats:
                chores.append(asyncio.create_task(log_status(engine)))
            while engine.error is None:
                await asyncio.sleep(0.25)
            await asyncio.sleep(_SECONDS_TO_REPORT_DEATH)
            raise engine.error
        finally:
            server.should_exit = True

    running = asyncio.create_task(run_engine())
    await server.serve([listener.socket])
    for chore in chores:
        chore.cancel()
    if not running.cancel():
        running.result()


def _tune_process() -> None:
    tune_for_serving()
    # Each request logs a line, and no line shows these.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None


def _raise_file_limit() -> int:
    """Each client is an open file. Returns the limit."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS states a limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if files == resource.RLIM_INFINITY else files
