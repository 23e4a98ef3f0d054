"""The server's life: it runs until a signal comes or the engine dies."""

import asyncio
import gc
import logging
import socket
from collections.abc import Sequence
from contextlib import closing

import uvicorn

from surefoot.engine.background import BackgroundEngine
from surefoot.engine.core import Engine
from surefoot.server.app import create_app
from surefoot.server.port import url_of
from surefoot.server.status import log_status

_log = logging.getLogger(__name__)

_SECONDS_TO_REPORT_DEATH = 2  # For `/health` to be asked before the process ends.
_SECONDS_TO_FLUSH = 1  # For clients to take their last bytes.


def run_server(engine: Engine, model_names: Sequence[str], listener: socket.socket) -> None:
    """Closes the engine at the end. If the engine has died, this raises its error."""
    with closing(BackgroundEngine(engine)) as background:
        asyncio.run(_serve(background, model_names, listener))


class _Server(uvicorn.Server):
    def __init__(self, background: BackgroundEngine, model_names: Sequence[str]) -> None:
        app = create_app(background, model_names)
        # No access log: a URL may hold a user's text.
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_SECONDS_TO_FLUSH,
        )
        super().__init__(config)
        self._background = background

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Shutting down.")
        await asyncio.to_thread(self._background.close)  # Gives every open request an error to end on.
        await super().shutdown(sockets)


async def _serve(background: BackgroundEngine, model_names: Sequence[str], listener: socket.socket) -> None:
    server = _Server(background, model_names)
    gc.freeze()  # A full collection would otherwise walk all of torch's objects, with every stream waiting.
    _log.info("Serving %s at %s", model_names[0], url_of(listener))
    status = asyncio.create_task(log_status(background.engine))
    watch = asyncio.create_task(_exit_on_death(server, background))
    await server.serve([listener])
    status.cancel()
    if not watch.cancel() and background.error:
        raise background.error


async def _exit_on_death(server: uvicorn.Server, background: BackgroundEngine) -> None:
    while background.error is None:
        await asyncio.sleep(0.25)
    await asyncio.sleep(_SECONDS_TO_REPORT_DEATH)
    server.should_exit = True
