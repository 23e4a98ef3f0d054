"""Carries updates from the engine's thread to the event loop, which it wakes at most once a step."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from surefoot.engine.background import BackgroundEngine
from surefoot.engine.request import Request, Update
from surefoot.server.request_metrics import RequestMetrics

# Each write gives up the GIL and must win it back from the engine's thread. A turn of the loop that wrote to hundreds
# of streams would keep `/health` and new requests waiting. A stream whose turn is late gets several steps in one write.
_INBOXES_PER_TURN = 8
# If steps come faster than the loop writes them out, the engine's thread stands aside for at most this long. While the
# two compete for the GIL, each of the loop's system calls costs it a whole switch interval.
_MOST_SECONDS_ASIDE = 0.05


@dataclass(eq=False)
class _Inbox:
    """Of one HTTP request. The loop touches only `posted`."""

    streamed: bool
    unfinished: int
    held: list[Update] = field(default_factory=list)
    posted: asyncio.Queue[list[Update]] = field(default_factory=asyncio.Queue)


@dataclass
class _Open:
    inbox: _Inbox
    last_update_at: float | None = None


class Dispatcher:
    """Make it on the event loop."""

    def __init__(self, background: BackgroundEngine, metrics: RequestMetrics) -> None:
        self._background = background
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._open: dict[Request, _Open] = {}  # Whichever thread removes a request counts its end.
        self._backlog: dict[_Inbox, list[Update]] = {}  # The loop's own, the longest waiting first.
        self._caught_up = threading.Event()
        self._caught_up.set()

    @contextmanager
    def running(self, requests: Sequence[Request], streamed: bool) -> Iterator[AsyncIterator[list[Update]]]:
        """Gives the updates in batches; unless `streamed`, one, at the end or an error. Leaving aborts what is left."""
        inbox = _Inbox(streamed, len(requests))
        self._open |= {request: _Open(inbox) for request in requests}
        try:
            self._background.submit(requests, self._deliver)
            yield _batches(inbox, len(requests))
        finally:
            if unfinished := [request for request in requests if self._open.pop(request, None)]:
                self._background.abort(unfinished)
                self._metrics.count_aborts(len(unfinished))

    def _deliver(self, updates: list[Update]) -> None:
        now = time.monotonic()
        due = set()
        for update in updates:
            entry = self._open.pop(update.request, None) if update.final else self._open.get(update.request)
            if entry is None:
                continue
            self._metrics.record(update, entry.last_update_at, now)
            entry.last_update_at = now
            inbox = entry.inbox
            inbox.held.append(update)
            inbox.unfinished -= update.final
            if inbox.streamed or update.error or inbox.unfinished == 0:
                due.add(inbox)
        if due:
            batches = {inbox: inbox.held for inbox in due}
            for inbox in due:
                inbox.held = []
            self._caught_up.wait(_MOST_SECONDS_ASIDE)
            self._caught_up.clear()
            self._loop.call_soon_threadsafe(self._take, batches)

    def _take(self, batches: dict[_Inbox, list[Update]]) -> None:
        is_posting = bool(self._backlog)
        for inbox, batch in batches.items():
            self._backlog.setdefault(inbox, []).extend(batch)
        if not is_posting:
            self._post_some()

    def _post_some(self) -> None:
        for inbox in list(islice(self._backlog, _INBOXES_PER_TURN)):
            inbox.posted.put_nowait(self._backlog.pop(inbox))
        if self._backlog:
            self._loop.call_soon(self._post_some)
        else:
            self._caught_up.set()


async def _batches(inbox: _Inbox, unfinished: int) -> AsyncIterator[list[Update]]:
    while unfinished:
        batch = await inbox.posted.get()
        while not inbox.posted.empty():
            batch += inbox.posted.get_nowait()
        unfinished -= sum(update.final for update in batch)
        yield batch
