"""Sends an answer, whole or as server-sent events, for as long as its client stays."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from surefoot.engine.request import Update
from surefoot.errors import EngineError
from surefoot.server.answer import Answer
from surefoot.server.dispatch import Dispatcher
from surefoot.server.errors import error_body
from surefoot.server.places import Places
from surefoot.server.wire import Json

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_DONE = b"data: [DONE]\n\n"
_UPDATES_PER_TURN = 64  # A client that has fallen far behind must not hold the loop while it catches up.


class AnswerResponse(Response):
    """The requests run only inside `__call__`, so none outlives its connection."""

    def __init__(self, dispatcher: Dispatcher, places: Places, answer: Answer) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._places = places
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        requests, streamed = self._answer.requests, self._answer.fields.stream
        self._places.check_fits(len(requests))
        with self._places.holding(len(requests)), self._dispatcher.running(requests, streamed) as batches:
            sender = self._stream(batches, send) if streamed else self._send_whole(batches, scope, receive, send)
            sending, watching = asyncio.create_task(sender), asyncio.create_task(_disconnect(receive))
            try:
                done, _ = await asyncio.wait((sending, watching), return_when=asyncio.FIRST_COMPLETED)
            finally:
                sending.cancel()
                watching.cancel()
            for task in done:
                task.result()

    async def _send_whole(
        self, batches: AsyncIterator[list[Update]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        updates = await anext(batches)
        for update in updates:
            if update.error:
                raise EngineError(str(update.error))
        body = await asyncio.to_thread(lambda: to_json(self._answer.whole(updates)))
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, batches: AsyncIterator[list[Update]], send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        # Held until the first token, as clients time that by the first chunk.
        chunks = self._answer.opening_chunks()
        async for batch in batches:
            for count, update in enumerate(batch, 1):
                if update.error:
                    await write(_events([*chunks, error_body(500, str(update.error))]) + _DONE, more=False)
                    return
                chunks += self._answer.chunks(update)
                if count % _UPDATES_PER_TURN == 0:
                    await write(_events(chunks))
                    chunks = []
                    await asyncio.sleep(0)
            if chunks:
                await write(_events(chunks))
                chunks = []
        await write(_events(self._answer.closing_chunks()) + _DONE, more=False)


def _events(chunks: Iterable[Json]) -> bytes:
    # In ASCII, as some clients also split lines at U+0085 and U+2028.
    return b"".join(b"data: %b\n\n" % to_json(chunk, ensure_ascii=True) for chunk in chunks)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
