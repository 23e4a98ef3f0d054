"""The client of a server: it takes its replicas' outputs in the pool's thread, and wakes the event loop for them."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Literal

from surefoot.engine.messages import EngineCoreOutput
from surefoot.errors import EngineError
from surefoot.frontend.client import Prepared
from surefoot.frontend.output_processor import RequestState, Update
from surefoot.frontend.replicas.client import ReplicaClient
from surefoot.frontend.replicas.failover import OpenRequest
from surefoot.frontend.replicas.pool import ReplicaPool
from surefoot.outputs import append_delta, logprobs_per_token

_log = logging.getLogger(__name__)

MAX_BYTES_OF_ALL_REPLIES = 1 << 30
TOKEN_BYTES = 56  # A Python integer, its place in two lists, and its text.
LOGPROB_BYTES = 8

# Each write gives up the GIL and must win it back from the pool's thread. A turn of the loop that wrote to hundreds
# of streams would keep `/health` and new requests waiting. A stream whose turn is late gets several steps in one write.
_QUEUES_PER_TURN = 8
_TOKENS_PER_TURN = 32  # Nor may streams that are behind hold the loop, or one request with many choices.
_LOGPROBS_PER_TOKEN = 4  # So many take as long to write as one token.
_MOST_STEPS_BEHIND = 32  # The further steps of a stream share their updates, which are large beside one token.


class EvictedError(Exception):
    """Ends the largest reply when the replies under way fill their room. Its message is the limit."""


class OutputQueue:
    """The updates of the requests that were added together, which the pool's thread puts and the loop takes."""

    def __init__(
        self,
        states: Sequence[RequestState],
        streamed: bool,
        ask_turn: Callable[["OutputQueue"], None],
        ids: Collection[str] = (),
    ) -> None:
        """`ask_turn` has `ready` set in a later turn of the loop."""
        self.states = states
        self.ids = ids  # By which its caller may abort it.
        self.held_bytes = 0
        self.ready = asyncio.Event()
        self.evicted = asyncio.Event()
        self._streamed = streamed
        self._ask_turn = ask_turn
        self._untaken_tokens = 0
        self._choices = self._unfinished = sum(len(state.request.choices) for state in states)
        self._error: Exception | None = None
        self._updates: deque[Update] = deque()
        self._latest: dict[tuple[RequestState, int], Update] = {}  # Of those that have not been taken.
        self._logprob_bytes = LOGPROB_BYTES * logprobs_per_token(states[0].request.params.logprobs)
        self.token_bytes = TOKEN_BYTES + self._logprob_bytes
        self._lock = threading.Lock()

    @property
    def next_work(self) -> int:
        """About what the loop will write, in tokens, if `ready` is set now."""
        if self.ready.is_set():  # Its reader is waiting for something else, such as its client.
            return 0
        logprobs = self._logprob_bytes // LOGPROB_BYTES
        return min(self._untaken_tokens, _TOKENS_PER_TURN) * (1 + logprobs // _LOGPROBS_PER_TOKEN)

    def put(self, update: Update) -> bool:
        """Returns whether there is something to take."""
        with self._lock:
            self._error = self._error or update.error
            if self._error:
                return True
            self._unfinished -= update.final
            self._untaken_tokens += len(update.delta.token_ids)
            self.held_bytes += len(update.delta.token_ids) * self.token_bytes
            choice = update.state, update.delta.index
            if (latest := self._latest.get(choice)) and self._may_grow(latest):
                append_delta(latest.delta, update.delta)
            else:
                self._updates.append(update)
                self._latest[choice] = update
            return self._streamed or not self._unfinished

    def fail(self, error: Exception) -> None:
        """Unless it is complete. Only the loop calls this, as it does the next."""
        with self._lock:
            if self._unfinished:
                self._error = self._error or error
        self.ready.set()

    def clear(self, error: Exception) -> None:
        with self._lock:
            self._error, self.held_bytes, self._untaken_tokens = error, 0, 0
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
                    self.ready.clear()
                    self._ask_turn(self)
                    await self.ready.wait()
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
        is_behind = len(self._updates) >= _MOST_STEPS_BEHIND * self._choices
        return is_behind and len(latest.delta.token_ids) < _TOKENS_PER_TURN

    def _take_some(self) -> list[Update]:
        batch, tokens = [], 0
        while self._updates and tokens < _TOKENS_PER_TURN:
            batch.append(update := self._updates.popleft())
            if self._latest[choice := (update.state, update.delta.index)] is update:
                del self._latest[choice]
            tokens += len(update.delta.token_ids) or 1
            self._untaken_tokens -= len(update.delta.token_ids)
            # The core and the pool keep the tokens.
            self.held_bytes -= len(update.delta.token_ids) * self._logprob_bytes
        return batch


@dataclass(slots=True)
class OpenChoice:
    state: RequestState
    queue: OutputQueue
    request: OpenRequest
    num_tokens: int = 0
    last_output_at: float | None = None


class OutputListener:
    """Every choice ends once: in an output, or in `count_end`. This one ignores all."""

    def record(self, choice: OpenChoice, output: EngineCoreOutput, now: float) -> None:
        """On the pool's thread. The choice's `last_output_at` is that of the output before."""

    def count_end(self, choice: OpenChoice, reason: Literal["abort", "error"]) -> None: ...

    def count_refusal(self) -> None: ...


class AsyncEngineClient(ReplicaClient):
    """Every choice that is not aborted gets a final update or an error, whatever happens to the cores."""

    def __init__(self, pool: ReplicaPool) -> None:
        super().__init__(pool)
        self._open: dict[tuple[int, int], OpenChoice] = {}  # Whichever thread removes a choice counts its end.
        # The loop's own: each one's tenant and last round.
        self._queues: dict[OutputQueue, tuple[int | None, int]] = {}
        self._backlog: dict[OutputQueue, None] = {}  # The loop's own, the longest waiting first.
        self._unchecked_bytes = 0  # The pool's thread's own.
        self._round = 0  # The latest in which a choice has begun.
        self._arrivals = count()

    @property
    def error(self) -> EngineError | None:
        """Why it has stopped, once it has."""
        return self.pool.error

    @property
    def has_requests(self) -> bool:
        return bool(self._open)

    def start(self, listener: OutputListener | None = None) -> None:
        """Call it on the event loop, which alone may then use `add`."""
        self._listener = OutputListener() if listener is None else listener
        self._backlog.clear()  # Of an earlier loop.
        self._loop = asyncio.get_running_loop()
        self.pool.on_outputs, self.pool.on_stop = self._deliver, partial(self._on_the_loop, self._fail_outstanding)

    @contextmanager
    def add(
        self, prepared: Prepared, streamed: bool, tenant: int | None = None, ids: Collection[str] = ()
    ) -> Iterator[OutputQueue]:
        """Leaving the block aborts what is left.

        Tenants, such as API keys, take turns: each of a tenant's choices joins the round after its last, and among
        those of one priority the earlier round goes first. So a tenant's backlog keeps only that tenant waiting.
        """
        if self.error:
            raise self.pool.stopped()
        queue, last_round = OutputQueue(prepared.states, streamed, self._ask_turn, ids), next(self._arrivals)
        if tenant is not None:
            last_round = max([self._round, *(last for owner, last in self._queues.values() if owner == tenant)])
        for state, request in zip(prepared.states, prepared.requests, strict=True):
            for choice in state.request.choices:
                request.rounds[choice.index] = last_round = last_round + (tenant is not None)
                self._open[state.request.id, choice.index] = OpenChoice(state, queue, request)
        self._queues[queue] = tenant, last_round
        try:
            self.pool.add(prepared.requests)
            yield queue
        finally:
            del self._queues[queue]
            self._abort(queue)
            queue.clear(ConnectionAbortedError())  # An error that it has raised would hold it in a cycle.

    def abort(self, ids: Set[str] | None) -> int:
        """Ends those that were added with one of the ids, or all, with what they have said. Gives their number."""
        named = [choice for choice in self._open.copy().values() if ids is None or not ids.isdisjoint(choice.queue.ids)]
        self.pool.finish(list(dict.fromkeys(choice.request for choice in named)))
        return len({choice.queue for choice in named})

    # On the pool's thread.

    def _on_the_loop(self, work: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            self._loop.call_soon_threadsafe(work, *arguments)

    def _deliver(self, outputs: list[EngineCoreOutput]) -> None:
        now = time.monotonic()
        due: dict[OutputQueue, None] = {}
        for output in outputs:
            key = output.id, output.index
            if (choice := self._open.pop(key, None) if output.finished else self._open.get(key)) is None:
                continue  # It was aborted during the step.
            choice.num_tokens += len(output.new_token_ids)
            self._listener.record(choice, output, now)
            choice.last_output_at, self._round = now, max(self._round, choice.request.rounds[output.index])
            self._unchecked_bytes += len(output.new_token_ids) * choice.queue.token_bytes
            if choice.queue.put(choice.state.receive(output, self.weights)):
                due[choice.queue] = None
        if self._unchecked_bytes > MAX_BYTES_OF_ALL_REPLIES // 1000:  # Adding them all up is too slow for each step.
            self._unchecked_bytes = 0
            self._on_the_loop(self._evict)
        if due:
            self._on_the_loop(self._take, due)

    # On the event loop.

    def _take(self, due: dict[OutputQueue, None]) -> None:
        is_waking = bool(self._backlog)
        self._backlog |= due
        if not is_waking:
            self._wake_some()

    def _ask_turn(self, queue: OutputQueue) -> None:
        if not self._backlog:
            self._loop.call_soon(self._wake_some)
        self._backlog[queue] = None

    def _wake_some(self) -> None:
        work = 0
        for queue in list(islice(self._backlog, _QUEUES_PER_TURN)):
            del self._backlog[queue]
            work += queue.next_work
            queue.ready.set()
            if work >= _TOKENS_PER_TURN:
                break
        if self._backlog:
            self._loop.call_soon(self._wake_some)

    def _end(self, queue: OutputQueue, reason: Literal["abort", "error"]) -> list[OpenRequest]:
        """Counts its choices that were unfinished, and gives their requests."""
        keys = ((state.request.id, choice.index) for state in queue.states for choice in state.request.choices)
        unfinished = [choice for key in keys if (choice := self._open.pop(key, None))]
        for choice in unfinished:
            self._listener.count_end(choice, reason)
        return list(dict.fromkeys(choice.request for choice in unfinished))

    def _abort(self, queue: OutputQueue) -> None:
        if requests := self._end(queue, "abort"):
            self.pool.abort(requests)

    def _evict(self) -> None:
        """Room cannot be set aside when a request arrives, as most replies end far short of `max_tokens`."""
        while sum(queue.held_bytes for queue in self._queues) > MAX_BYTES_OF_ALL_REPLIES:
            largest = max(self._queues, key=lambda queue: queue.held_bytes)
            _log.warning(
                "The replies under way fill their room. Ended the largest, of %d MiB.", largest.held_bytes >> 20
            )
            self._abort(largest)
            self._listener.count_refusal()
            largest.clear(
                EvictedError(f"{MAX_BYTES_OF_ALL_REPLIES:,} bytes of replies at once, and this one was the largest")
            )
            largest.ready.set()
            largest.evicted.set()

    def _fail_outstanding(self) -> None:
        for queue in self._queues:
            queue.fail(self.pool.stopped())
            self._end(queue, "error")
