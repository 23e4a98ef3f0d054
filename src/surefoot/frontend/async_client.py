"""The client of a server: it steps the core in a thread of its own, and wakes the event loop at most once a step."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal, Protocol

from surefoot.engine.core import EngineCore, public_cause
from surefoot.engine.messages import EngineCoreOutput
from surefoot.errors import EngineError
from surefoot.frontend.client import EngineClient, Prepared
from surefoot.frontend.output_processor import RequestState, Update
from surefoot.outputs import append_delta, logprobs_per_token

_log = logging.getLogger(__name__)

MAX_BYTES_OF_ALL_REPLIES = 1 << 30
TOKEN_BYTES = 56  # A Python integer, its place in two lists, and its text.
LOGPROB_BYTES = 8

# Each write gives up the GIL and must win it back from the core's thread. A turn of the loop that wrote to hundreds
# of streams would keep `/health` and new requests waiting. A stream whose turn is late gets several steps in one write.
_QUEUES_PER_TURN = 8
_TOKENS_PER_TURN = 32  # Nor may one request with many choices hold the loop.
_MOST_STEPS_BEHIND = 32  # The further steps of a stream share their updates, which are large beside one token.
# If steps come faster than the loop writes them out, the core's thread stands aside for at most this long. While the
# two compete for the GIL, each of the loop's system calls costs it a whole switch interval.
_MOST_SECONDS_ASIDE = 0.05


class EvictedError(Exception):
    """Ends the largest reply when the replies under way fill their room. Its message is the limit."""


class OutputQueue:
    """The updates of the requests that were added together, which the core's thread puts and the loop takes."""

    def __init__(self, states: Sequence[RequestState], streamed: bool) -> None:
        self.states = states
        self.held_bytes = 0
        self.ready = asyncio.Event()
        self.evicted = asyncio.Event()
        self._streamed = streamed
        self._choices = self._unfinished = sum(len(state.request.choices) for state in states)
        self._error: Exception | None = None
        self._updates: deque[Update] = deque()
        self._latest: dict[tuple[RequestState, int], Update] = {}  # Of those that have not been taken.
        self._logprob_bytes = LOGPROB_BYTES * logprobs_per_token(states[0].request.params.logprobs)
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
        is_behind = len(self._updates) >= _MOST_STEPS_BEHIND * self._choices
        return is_behind and len(latest.delta.token_ids) < _TOKENS_PER_TURN

    def _take_some(self) -> list[Update]:
        batch, tokens = [], 0
        while self._updates and tokens < _TOKENS_PER_TURN:
            batch.append(update := self._updates.popleft())
            if self._latest[choice := (update.state, update.delta.index)] is update:
                del self._latest[choice]
            tokens += len(update.delta.token_ids) or 1
            self.held_bytes -= len(update.delta.token_ids) * self._logprob_bytes  # The core keeps the tokens.
        return batch


@dataclass(slots=True)
class OpenChoice:
    state: RequestState
    queue: OutputQueue
    round: int
    num_tokens: int = 0
    last_output_at: float | None = None


class OutputListener(Protocol):
    """Every choice ends once: in an output, or in `count_ends`."""

    def record(self, choice: OpenChoice, output: EngineCoreOutput, now: float) -> None:
        """On the core's thread. The choice's `last_output_at` is that of the output before."""

    def count_ends(self, reason: Literal["abort", "error"], count: int) -> None: ...

    def count_refusal(self) -> None: ...


class AsyncEngineClient(EngineClient):
    """Every choice that is not aborted gets a final update or an error, whatever happens to the core."""

    def __init__(self, core: EngineCore) -> None:
        super().__init__(core)
        self.error: EngineError | None = None  # Why it has stopped, once it has.
        self._thread = threading.Thread(target=self._run, name="surefoot-engine", daemon=True)
        self._changed = threading.Condition()
        self._arrivals: list[tuple[Prepared, int | None]] = []
        self._aborts: list[int] = []
        self._open: dict[tuple[int, int], OpenChoice] = {}  # Whichever thread removes a choice counts its end.
        self._queues: dict[
            OutputQueue, tuple[int | None, int]
        ] = {}  # The loop's own: each one's tenant and last round.
        self._backlog: dict[OutputQueue, None] = {}  # The loop's own, the longest waiting first.
        self._unchecked_bytes = 0  # The core's thread's own.
        self._round = 0  # The latest in which a choice has begun.
        self._caught_up = threading.Event()
        self._caught_up.set()

    def start(self, listener: OutputListener) -> None:
        """Call it on the event loop, which alone may then use `add`."""
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    @contextmanager
    def add(self, prepared: Prepared, streamed: bool, tenant: int | None = None) -> Iterator[OutputQueue]:
        """Leaving the block aborts what is left.

        Tenants, such as API keys, take turns: each of a tenant's choices joins the round after its last, and among
        those of one priority the earlier round goes first. So a tenant's backlog keeps only that tenant waiting.
        """
        queue, last_round = OutputQueue(prepared.states, streamed), 0
        if tenant is not None:
            last_round = max([self._round, *(last for owner, last in self._queues.values() if owner == tenant)])
        first_round = None if tenant is None else last_round + 1
        for state in prepared.states:
            for choice in state.request.choices:
                last_round += tenant is not None
                self._open[state.request.id, choice.index] = OpenChoice(state, queue, last_round)
        self._queues[queue] = tenant, last_round
        try:
            with self._changed:
                if self.error:
                    raise EngineError(str(self.error))
                self._arrivals.append((prepared, first_round))
                self._changed.notify()
            yield queue
        finally:
            del self._queues[queue]
            self._abort(queue)
            queue.clear(ConnectionAbortedError())  # An error that it has raised would hold it in a cycle.

    def close(self) -> None:
        """Fails the outstanding requests and closes the core."""
        self._stop(EngineError("The engine was shut down."))
        super().close()
        if self._thread.is_alive():
            self._thread.join()

    def _stop(self, error: EngineError) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify()

    # On the core's thread.

    def _run(self) -> None:
        try:
            self.core.runner.backend.adopt_host_thread()
            while self._wait_for_work():
                outputs = self.core.step()
                if self.core.fatal_error:  # Set first, so that a client who gets an error finds the engine dead.
                    self._stop(self.core.fatal_error)
                self._deliver(outputs)
        except BaseException as error:
            if error is self.core.fatal_error:
                self._stop(self.core.fatal_error)
            elif self.error is None:
                _log.exception("The engine's thread failed.")
                self._stop(EngineError(f"The engine has stopped on an internal error: {public_cause(error)}"))
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            self._loop.call_soon_threadsafe(self._fail_outstanding)

    def _wait_for_work(self) -> bool:
        """False once it has stopped."""
        with self._changed:
            # A worker may be lost while the core is idle. The next step then raises that.
            self._changed.wait_for(lambda: self.error or self._arrivals or self._aborts or self.core.has_work, 1)
            if self.error:
                return False
            arrivals, self._arrivals = self._arrivals, []
            aborts, self._aborts = self._aborts, []
        for prepared, first_round in arrivals:
            for place, choice in enumerate(prepared.choices):
                self.core.add(choice, None if first_round is None else first_round + place)
        self.core.abort(aborts)
        return True

    def _deliver(self, outputs: list[EngineCoreOutput]) -> None:
        now = time.monotonic()
        due: dict[OutputQueue, None] = {}
        for output in outputs:
            key = output.id, output.index
            if (choice := self._open.pop(key, None) if output.finished else self._open.get(key)) is None:
                continue  # It was aborted during the step.
            choice.num_tokens += len(output.new_token_ids)
            self._listener.record(choice, output, now)
            choice.last_output_at, self._round = now, max(self._round, choice.round)
            self._unchecked_bytes += len(output.new_token_ids) * choice.queue.token_bytes
            if choice.queue.put(choice.state.receive(output)):
                due[choice.queue] = None
        if self._unchecked_bytes > MAX_BYTES_OF_ALL_REPLIES // 1000:  # Adding them all up is too slow for each step.
            self._unchecked_bytes = 0
            self._loop.call_soon_threadsafe(self._evict)
        if due:
            self._caught_up.wait(_MOST_SECONDS_ASIDE)
            self._caught_up.clear()
            self._loop.call_soon_threadsafe(self._take, due)

    # On the event loop.

    def _take(self, due: dict[OutputQueue, None]) -> None:
        is_waking = bool(self._backlog)
        self._backlog |= due
        if not is_waking:
            self._wake_some()

    def _wake_some(self) -> None:
        for queue in list(islice(self._backlog, _QUEUES_PER_TURN)):
            del self._backlog[queue]
            queue.ready.set()
        if self._backlog:
            self._loop.call_soon(self._wake_some)
        else:
            self._caught_up.set()

    def _forget(self, queue: OutputQueue) -> int:
        """Returns the number of its choices that were unfinished."""
        keys = ((state.request.id, choice.index) for state in queue.states for choice in state.request.choices)
        return sum(self._open.pop(key, None) is not None for key in keys)

    def _abort(self, queue: OutputQueue) -> None:
        if unfinished := self._forget(queue):
            with self._changed:
                self._aborts += (state.request.id for state in queue.states)
                self._changed.notify()
            self._listener.count_ends("abort", unfinished)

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
            queue.fail(EngineError(str(self.error)))
            self._listener.count_ends("error", self._forget(queue))
