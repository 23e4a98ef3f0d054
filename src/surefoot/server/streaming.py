"""Sends an answer, whole or as server-sent events, for as long as its client stays.

Nothing is encoded before the client has taken what came earlier, so what it has yet to read stays compact.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import chain

from fastapi import HTTPException, Response
from pydantic_core import to_json
from starlette.types import Message, Receive, Scope, Send

from surefoot.errors import EngineError, RequestError
from surefoot.frontend.async_client import AsyncEngineClient, EvictedError, OutputQueue
from surefoot.frontend.output_processor import Update
from surefoot.server.answer import Answer
from surefoot.server.limits import ConcurrencyLimit, Limits, server_full
from surefoot.server.logs import RequestLog
from surefoot.server.wire import Json, json_pieces

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_KEEP_ALIVE = b": keep-alive\n\n"
_WRITE_BYTES = 64 << 10
_FEW_TOKENS = 256  # Written in less time than a change of threads takes.
_SECONDS_TO_TAKE_AN_ERROR = 1
_encoders = ThreadPoolExecutor(2, "surefoot-reply")  # More would only take the GIL from the pool's thread.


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


class AnswerResponse(Response):
    """The requests run only inside `__call__`, so none outlives its connection. The limits count them until then."""

    def __init__(
        self, engine: AsyncEngineClient, limits: Limits, log: RequestLog, answer: Answer, body_bytes: int
    ) -> None:
        super().__init__()
        self._engine = engine
        self._limits = limits
        self._log = log
        self._answer = answer
        self._body_bytes = body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer, limits, key = self._answer, self._limits, self._answer.caller.key
        prepared, streamed, interval = answer.prepared, answer.streamed, answer.caller.server.sse_keep_alive_interval
        if answer.num_choices > limits.choices.limit:  # A 429 would have the client retry what can never be taken.
            raise RequestError(
                f"The request has {answer.num_choices:,} choices, and the server takes {limits.choices.description}. "
                "Split the request.",
                "n",
            )
        with (
            limits.choices.holding(key, answer.num_choices),
            limits.body_bytes.holding(key, self._body_bytes),
            limits.prompt_tokens.holding(key, answer.prompt_tokens),
            limits.feature_bytes.holding(key, prepared.states[0].feature_bytes),
            limits.grammar_bytes.sharing(key, prepared.grammar, prepared.grammar_bytes),
            self._engine.add(prepared, streamed, key, (answer.id, answer.caller.request_id)) as queue,
            watching(receive, answer.caller.left) as gone,
            self._log.replies(answer) as note,
            _keeping_alive(send, interval) if streamed and interval else nullcontext(send) as send,
        ):
            sending = asyncio.create_task((self._stream if streamed else self._send_whole)(queue, send, note))
            overdue = asyncio.create_task(_overdue(queue))
            try:
                done, _ = await asyncio.wait((sending, gone, overdue), return_when=asyncio.FIRST_COMPLETED)
            finally:
                sending.cancel()
                overdue.cancel()
            for task in done:
                task.result()

    async def _send_whole(self, queue: OutputQueue, send: Send, note: Callable[[list[Update]], None]) -> None:
        with _refusing_if_evicted():
            updates = await queue.whole()
        note(updates)
        writes = _joined(self._answer.body(updates))
        first = next(writes) if self._is_short(updates) else await _next(writes)
        headers = Response(first, media_type=self._answer.media_type).raw_headers
        if is_long := len(first) >= _WRITE_BYTES:
            headers = [(name, value) for name, value in headers if name != b"content-length"]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if is_long:
            await send(_part(first))
            await _send_each(writes, send)
        await send(_part(b"" if is_long else first, more=False))

    def _is_short(self, updates: list[Update]) -> bool:
        return (
            len(updates) == 1
            and len((update := updates[0]).delta.token_ids) <= _FEW_TOKENS
            and not (update.delta.logprobs or update.state.prompt_logprobs or self._answer.is_long_to_write(update))
        )

    async def _stream(self, queue: OutputQueue, send: Send, note: Callable[[list[Update]], None]) -> None:
        answer = self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        opening = iter(answer.opening_chunks())  # Held until the first token, as clients time that by the first chunk.
        unfinished, last = answer.num_choices, b""  # The last events share a write with the closing ones.
        try:
            with _refusing_if_evicted():
                async for batch in queue.batches():
                    note(batch)
                    unfinished -= sum(update.final for update in batch)
                    chunks = chain(opening, chain.from_iterable(map(answer.chunks, batch)))
                    if any(answer.is_long_to_write(update) for update in batch):
                        await _send_each(_joined(_event_pieces(answer, chunks)), send)
                    elif not unfinished:
                        last = _events(answer, chunks)
                    elif events := _events(answer, chunks):
                        await send(_part(events))
            closing = answer.closing_chunks()
        except (RequestError, EngineError, HTTPException) as error:
            closing = answer.error_chunks(error)
        await send(_part(last + _events(answer, closing) + answer.end_of_stream, more=False))


class HeldResponse(Response):
    """JSON that is already encoded. It counts among the bodies until its client has taken it."""

    def __init__(self, body_bytes: ConcurrencyLimit, key: int | None, content: bytes) -> None:
        super().__init__(content, media_type="application/json")
        self._holding = body_bytes.holding(key, len(content))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._holding:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for start in range(0, len(self.body), _WRITE_BYTES):
                await send(_part(self.body[start : start + _WRITE_BYTES], more=start + _WRITE_BYTES < len(self.body)))
                await asyncio.sleep(0)


@contextmanager
def _refusing_if_evicted() -> Iterator[None]:
    try:
        yield
    except EvictedError as error:
        raise server_full(str(error)) from None


@contextmanager
def _keeping_alive(send: Send, seconds: float) -> Iterator[Send]:
    """Adds a comment to a silent stream, so that a proxy does not give it up. A long event takes several writes."""
    turn, last_write, between_events = asyncio.Lock(), time.monotonic(), False

    async def write(message: Message) -> None:
        nonlocal last_write, between_events
        async with turn:
            await send(message)
            last_write = time.monotonic()
            between_events = "body" not in message or (message["more_body"] and message["body"].endswith(b"\n\n"))

    async def comment() -> None:
        nonlocal last_write
        while True:
            await asyncio.sleep(last_write + seconds - time.monotonic())
            async with turn:
                if time.monotonic() >= last_write + seconds:
                    if between_events:
                        await send(_part(_KEEP_ALIVE))
                    last_write = time.monotonic()

    commenting = asyncio.create_task(comment())
    try:
        yield write
    finally:
        commenting.cancel()


async def _overdue(queue: OutputQueue) -> None:
    """An evicted reply keeps its memory for as long as it is being sent."""
    await queue.evicted.wait()
    await asyncio.sleep(_SECONDS_TO_TAKE_AN_ERROR)


def _part(body: bytes | memoryview, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": more}


async def _send_each(writes: Iterator[bytes], send: Send) -> None:
    while write := await _next(writes):
        await send(_part(write))


async def _next(writes: Iterator[bytes]) -> bytes:
    """Empty at the end."""
    return await asyncio.get_running_loop().run_in_executor(_encoders, next, writes, b"")


def _joined(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Only the last is shorter than _WRITE_BYTES."""
    write = bytearray()
    for piece in pieces:
        write += piece
        if len(write) >= _WRITE_BYTES:
            yield bytes(write)
            write.clear()
    yield bytes(write)


def _event_head(answer: Answer, chunk: Json) -> bytes:
    return b"event: %b\ndata: " % chunk["type"].encode() if answer.names_events else b"data: "


def _events(answer: Answer, chunks: Iterable[Json]) -> bytes:
    # In ASCII, as some clients also split lines at U+0085 and U+2028.
    return b"".join(b"%b%b\n\n" % (_event_head(answer, chunk), to_json(chunk, ensure_ascii=True)) for chunk in chunks)


def _event_pieces(answer: Answer, chunks: Iterable[Json]) -> Iterator[bytes]:
    for chunk in chunks:
        yield from chain([_event_head(answer, chunk)], json_pieces(chunk, ensure_ascii=True), [b"\n\n"])
