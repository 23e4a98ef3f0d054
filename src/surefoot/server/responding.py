"""Sends an answer, whole or as server-sent events, for as long as its client stays."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from surefoot.engine.request import Update
from surefoot.errors import EngineError, RequestError
from surefoot.server.answer import Answer
from surefoot.server.dispatch import Dispatcher
from surefoot.server.errors import error_body
from surefoot.server.places import Places
from surefoot.server.presence import watching
from surefoot.server.wire import Json

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_DONE = b"data: [DONE]\n\n"
_UPDATES_PER_TURN = 32  # A request with many choices must not hold the loop.


class AnswerResponse(Response):
    """The requests run only inside `__call__`, so none outlives its connection. Each holds a place until then."""

    def __init__(self, dispatcher: Dispatcher, places: Places, audio_bytes: Places, answer: Answer) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._places = places
        self._audio_bytes = audio_bytes
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        requests, streamed = self._answer.requests, self._answer.fields.stream
        if len(requests) > self._places.limit:  # A 429 would have the client retry what can never be taken.
            message = f"The request has {len(requests):,} choices, and the server takes {self._places.description}."
            raise RequestError(f"{message} Split the request.", "n")
        with (
            self._places.holding(len(requests)),
            self._audio_bytes.holding(requests[0].audio_bytes),
            self._dispatcher.running(requests, streamed) as batches,
            watching(receive) as gone,
        ):
            sender = self._stream(batches, send) if streamed else self._send_whole(batches, scope, receive, send)
            sending = asyncio.create_task(sender)
            try:
                done, _ = await asyncio.wait((sending, gone), return_when=asyncio.FIRST_COMPLETED)
            finally:
                sending.cancel()
            for task in done:
                task.result()

    async def _send_whole(
        self, batches: AsyncIterator[list[Update]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        updates = await anext(batches)
        for update in updates:
            if update.error:
                raise EngineError(str(update.error))
        body = await asyncio.to_thread(self._answer.body, updates)
        await Response(body, media_type=self._answer.media_type)(scope, receive, send)

    async def _stream(self, batches: AsyncIterator[list[Update]], send: Send) -> None:
        """What a slow client has yet to read waits as bytes. As objects it would burden memory and the collector."""
        unsent: asyncio.Queue[bytes] = asyncio.Queue()
        # Not a TaskGroup: one that is cancelled leaves a cycle, which would keep the prompt's audio in memory.
        writing = asyncio.create_task(_send_events(unsent, send))
        try:
            async for events in self._encode(batches):
                unsent.put_nowait(events)
            unsent.put_nowait(_DONE)
            await writing
        finally:
            writing.cancel()

    async def _encode(self, batches: AsyncIterator[list[Update]]) -> AsyncIterator[bytes]:
        # Held until the first token, as clients time that by the first chunk.
        chunks = self._answer.opening_chunks()
        async for batch in batches:
            for count, update in enumerate(batch, 1):
                if update.error:
                    yield _events([*chunks, error_body(500, str(update.error))])
                    return
                if self._answer.is_long_to_write(update.request):
                    chunks += await asyncio.to_thread(self._answer.chunks, update)
                else:
                    chunks += self._answer.chunks(update)
                if chunks and (count == len(batch) or count % _UPDATES_PER_TURN == 0):
                    yield _events(chunks)
                    chunks = []
                    if count < len(batch):
                        await asyncio.sleep(0)
        yield _events(self._answer.closing_chunks())


async def _send_events(unsent: asyncio.Queue[bytes], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    more = True
    while more:
        pieces = [await unsent.get()]
        pieces += [unsent.get_nowait() for _ in range(unsent.qsize())]
        more = pieces[-1] is not _DONE
        await send({"type": "http.response.body", "body": b"".join(pieces), "more_body": more})


def _events(chunks: Iterable[Json]) -> bytes:
    # In ASCII, as some clients also split lines at U+0085 and U+2028.
    return b"".join(b"data: %b\n\n" % to_json(chunk, ensure_ascii=True) for chunk in chunks)
