"""Carries updates from the engine's thread to the event loop, which it wakes at most once a step."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from surefoot.engine.background import BackgroundEngine
from surefoot.outputs import append_delta
from surefoot.scheduler.request import Request, Update
from surefoot.server.limits import server_full
from surefoot.server.metrics import RequestMetrics
from surefoot.server.openai.responses import logprobs_per_token

_log = logging.getLogger(__name__)

MAX_BYTES_OF_ALL_REPLIES = 1 << 30
TOKEN_BYTES = 56  # A Python integer, its place in two lists, and its text.
LOGPROB_BYTES = 8

# Each write gives up the GIL and must win it back from the engine's thread. A turn of the loop that wrote to hundreds
# of streams would keep `/health` and new requests waiting. A stream whose turn is late gets several steps in one write.
_INBOXES_PER_TURN = 8
_TOKENS_PER_TURN = 32  # Nor may one request with many choices hold the loop.
_MOST_STEPS_BEHIND = 32  # The further steps of a stream share their updates, which are large beside one token.
# If steps come faster than the loop writes them out, the engine's thread stands aside for at most this long. While the
# two compete for the GIL, each of the loop's system calls costs it a whole switch interval.
_MOST_SECONDS_ASIDE = 0.05
_MOST_ROUNDS = 1 << 64


class Inbox:
    """The updates of one HTTP request, which the engine's thread puts and the loop takes."""

    def __init__(self, requests: Sequence[Request], streamed: bool) -> None:
        self.requests = requests
        self.held_bytes = 0
        self.ready = asyncio.Event()
        self.evicted = asyncio.Event()
        self._streamed = streamed
        self._unfinished = len(requests)
        self._error: Exception | None = None
        self._updates: deque[Update] = deque()
        self._latest: dict[Request, Update] = {}  # Of those that have not been taken.
        self._logprob_bytes = LOGPROB_BYTES * logprobs_per_token(requests[0].params.logprobs)
        self.token_bytes = TOKEN_BYTES + self._logprob_bytes
        self._lock = threading.Lock()

    def put(self, update: Update) -> bool:
        """Returns whether there is something to take."""
        with self._lock:
            self._error = self._error or update.error
            if self._error:
                return True
            self._unfinished -= update.final
            self.held_bytes += len(update.delta.token_ids) * self.token_bytes
            if (latest := self._latest.get(update.request)) and self._may_grow(latest):
                append_delta(latest.delta, update.delta)
            else:
                self._updates.append(update)
                self._latest[update.request] = update
            return self._streamed or not self._unfinished

    def clear(self, error: Exception) -> None:
        with self._lock:
            self._error, self.held_bytes = error, 0
            self._updates.clear()
            self._latest.clear()

    async def whole(self) -> list[Update]:
        """One for each choice. Raises the error that ended any of them."""
        await self.ready.wait()
        with self._lock:
            if self._error:
                raise self._error
            return list(self._updates)

    async def batches(self) -> AsyncIterator[list[Update]]:
        """An error is raised after the updates that came before it."""
        while True:
            with self._lock:
                batch, error, unfinished = self._take_some(), self._error, self._unfinished
            if batch:
                yield batch
                if self._updates:
                    await asyncio.sleep(0)
            elif error:
                raise error
            elif not unfinished:
                return
            else:
                self.ready.clear()
                await self.ready.wait()

    def _may_grow(self, latest: Update) -> bool:
        if not self._streamed:
            return True
        is_behind = len(self._updates) >= _MOST_STEPS_BEHIND * len(self.requests)
        return is_behind and len(latest.delta.token_ids) < _TOKENS_PER_TURN

    def _take_some(self) -> list[Update]:
        batch, tokens = [], 0
        while self._updates and tokens < _TOKENS_PER_TURN:
            batch.append(update := self._updates.popleft())
            if self._latest[update.request] is update:
                del self._latest[update.request]
            tokens += len(update.delta.token_ids) or 1
            self.held_bytes -= len(update.delta.token_ids) * self._logprob_bytes  # The request keeps the tokens.
        return batch


@dataclass
class _Open:
    inbox: Inbox
    round: int
    last_update_at: float | None = None


class Dispatcher:
    """Make it on the event loop."""

    def __init__(self, background: BackgroundEngine, metrics: RequestMetrics) -> None:
        self._background = background
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._open: dict[Request, _Open] = {}  # Whichever thread removes a request counts its end.
        self._inboxes: dict[Inbox, tuple[int | None, int]] = {}  # The loop's own: the key and the last round of each.
        self._backlog: dict[Inbox, None] = {}  # The loop's own, the longest waiting first.
        self._unchecked_bytes = 0  # The engine's thread's own.
        self._round = 0  # The latest in which a choice has begun.
        self._caught_up = threading.Event()
        self._caught_up.set()

    @contextmanager
    def running(self, requests: Sequence[Request], streamed: bool, key: int | None) -> Iterator[Inbox]:
        """Leaving aborts what is left.

        API keys take turns: each of a key's choices joins the round after the key's last, and among those of one
        priority the earlier round goes first. So a key's backlog keeps only that key waiting.
        """
        inbox, last_round = Inbox(requests, streamed), 0
        if key is not None:
            last_round = max([self._round, *(last for owner, last in self._inboxes.values() if owner == key)])
        for request in requests:
            if key is not None:
                last_round += 1
                request.priority = request.priority * _MOST_ROUNDS + last_round
            self._open[request] = _Open(inbox, last_round)
        self._inboxes[inbox] = key, last_round
        try:
            self._background.submit(requests, self._deliver)
            yield inbox
        finally:
            del self._inboxes[inbox]
            self._abort(requests)
            inbox.clear(ConnectionAbortedError())  # An error that it has raised would hold it in a cycle.

    def _abort(self, requests: Sequence[Request]) -> None:
        if unfinished := [request for request in requests if self._open.pop(request, None)]:
            self._background.abort(unfinished)
            self._metrics.count_aborts(len(unfinished))

    def _deliver(self, updates: list[Update]) -> None:
        now = time.monotonic()
        due: dict[Inbox, None] = {}
        for update in updates:
            entry = self._open.pop(update.request, None) if update.final else self._open.get(update.request)
            if entry is None:
                continue
            self._metrics.record(update, entry.last_update_at, now)
            entry.last_update_at, self._round = now, max(self._round, entry.round)
            self._unchecked_bytes += len(update.delta.token_ids) * entry.inbox.token_bytes
            if entry.inbox.put(update):
                due[entry.inbox] = None
        if self._unchecked_bytes > MAX_BYTES_OF_ALL_REPLIES // 1000:  # Adding them all up is too slow for each step.
            self._unchecked_bytes = 0
            self._loop.call_soon_threadsafe(self._evict)
        if due:
            self._caught_up.wait(_MOST_SECONDS_ASIDE)
            self._caught_up.clear()
            self._loop.call_soon_threadsafe(self._take, due)

    def _evict(self) -> None:
        """Room cannot be set aside when a request arrives, as most replies end far short of `max_tokens`."""
        while sum(inbox.held_bytes for inbox in self._inboxes) > MAX_BYTES_OF_ALL_REPLIES:
            largest = max(self._inboxes, key=lambda inbox: inbox.held_bytes)
            _log.warning(
                "The replies under way fill their room. Ended the largest, of %d MiB.", largest.held_bytes >> 20
            )
            self._abort(largest.requests)
            self._metrics.count_refusal()
            largest.clear(
                server_full(f"{MAX_BYTES_OF_ALL_REPLIES:,} bytes of replies at once, and this one was the largest")
            )
            largest.ready.set()
            largest.evicted.set()

    def _take(self, due: dict[Inbox, None]) -> None:
        is_posting = bool(self._backlog)
        self._backlog |= due
        if not is_posting:
            self._post_some()

    def _post_some(self) -> None:
        for inbox in list(islice(self._backlog, _INBOXES_PER_TURN)):
            del self._backlog[inbox]
            inbox.ready.set()
        if self._backlog:
            self._loop.call_soon(self._post_some)
        else:
            self._caught_up.set()
