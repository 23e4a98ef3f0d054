"""All the replicas of a front end, and the thread that talks to their cores. The other threads post work to it."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import zmq

from surefoot.config.options import EngineOptions
from surefoot.engine import channel
from surefoot.engine.channel import Argument, LoRAFactors, Method, Ready, Result
from surefoot.engine.messages import EngineCoreOutput, EngineInfo, Failure, WeightFiles
from surefoot.errors import ConfigError, EngineError, SurefootError, UnavailableError, public_cause
from surefoot.frontend.replicas.calls import PendingCall, PendingCalls
from surefoot.frontend.replicas.failover import BROUGHT_DOWN, Dispatcher, OpenRequest
from surefoot.frontend.replicas.local import LocalPlacement
from surefoot.frontend.replicas.replica import Ending, Placement, Replica, ReplicaStatus, State
from surefoot.frontend.replicas.routing import Load
from surefoot.frontend.replicas.served_model import ServedModel, WeightUpdate
from surefoot.tokenizer.opening import open_tokenizer
from surefoot.tokenizer.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

MOST_FAILED_STARTS = 3  # In a row, of every replica, before the pool gives up.
STATUS_SECONDS = 1  # A core that takes longer to answer is described by its last answer.
_TICK_MILLISECONDS = 20  # While some replica has no connection.
_SECONDS_TO_END = 5
_Outcome = TypeVar("_Outcome")


class ReplicaPool:
    """Any thread may use it. Every choice gets its last output, unless it is aborted or `error` is set."""

    def __init__(self, options: EngineOptions) -> None:
        """Begins the start, and returns."""
        self.options = options
        self.error: EngineError | None = None  # Why it has stopped, once it has.
        # Its own thread calls these.
        self.on_outputs: Callable[[list[EngineCoreOutput]], None] = lambda _: None
        self.on_stop: Callable[[], None] = lambda: None
        self.on_close: Callable[[], None] = lambda: None  # But the caller of `close` calls this.
        self._model = ServedModel(options)
        self._replicas: list[Replica] = []
        self._first_readies: dict[int, Ready] = {}
        self._started: Future[None] = Future()
        self._dispatcher = Dispatcher()
        self._draining: dict[Future[None], object] = {}  # With the holder that waits for each.
        self._calls = PendingCalls()
        self._warnings: set[str] = set()  # Of cores that were starting.
        self._posted: SimpleQueue[Callable[[], object]] = SimpleQueue()  # A finalizer may post, so no lock will do.
        self._woken, self._waking = socket.socketpair()
        self._waking.setblocking(False)
        self._ended: Future[None] = Future()
        place: Callable[[EngineOptions], Placement] = LocalPlacement
        if options.data_parallel_backend == "ray":
            from surefoot.frontend.replicas.on_ray import RayPlacement

            place = RayPlacement
        threading.Thread(target=self._run, args=(place,), name="surefoot-replicas", daemon=True).start()

    @property
    def is_ready(self) -> bool:
        return self.error is None and any(replica.state is State.READY for replica in self._replicas)

    def wait_until_started(self) -> tuple[EngineInfo, Tokenizer]:
        """Opens the tokenizer meanwhile."""
        try:
            tokenizer = open_tokenizer(self.options)
            self._model.tokenizer_digest = tokenizer.digests["tokenizer"]
        except SurefootError:
            self._started.result()  # A core says first what is wrong with the model itself.
            raise
        self._started.result()
        readies = sorted(self._first_readies.items())
        context = min(ready.info().max_model_len for _, ready in readies)
        info = replace(readies[0][1].info(), max_model_len=context)
        for index, ready in readies:
            if difference := self._model.difference(info, ready):
                raise ConfigError(self._named(index, difference))
        self._model.info = info
        return info, tokenizer

    def add(self, requests: Sequence[OpenRequest]) -> None:
        for request in requests:
            self._posted.put(partial(self._dispatcher.add, request))
        self._wake()

    def abort(self, requests: Sequence[OpenRequest]) -> None:
        self._post(partial(self._abort, requests))

    def finish(self, requests: Sequence[OpenRequest] | None) -> None:
        """Aborts them, or all, and gives each choice a last output that says so."""
        self._post(partial(self._finish, requests))

    def hold(self, holder: object, drains: bool) -> None:
        """Until `release`, requests wait. Those that have begun first run to their ends, or wait from their last token.

        This returns once no core has any, or on a release.
        """
        self._post(partial(self._hold, holder, drains, held := Future[None]()))
        self._outcome_of(held)

    def release(self, holder: object) -> None:
        self._post(lambda: self._dispatcher.holds.pop(holder, None))

    def adopt_weights(self, files: WeightFiles, fingerprint: str) -> None:
        """A core that has others starts again, and one that starts is given these."""
        self._post(partial(self._adopt_weights, WeightUpdate(files, fingerprint)))

    def add_lora(self, lora_id: int, lora: LoRAFactors) -> None:
        """Every core has it before any request that is added after this."""
        self._post(partial(self._model.change_lora, self._replicas, lora_id, lora))

    def remove_lora(self, lora_id: int) -> None:
        self._post(partial(self._model.change_lora, self._replicas, lora_id, None))

    def call(self, method: Method[Argument, Result], argument: Argument, hashes: Sequence[int] = ()) -> Result:
        """On the core that a request with these `hashes` would get. It waits for one to be ready."""
        self._post(partial(self._calls.add, call := PendingCall(method.name, method.argument.encode(argument), hashes)))
        result = self._outcome_of(call.outcome)
        assert result is not None
        return method.result.decode(result)

    def call_each(self, method: Method[Argument, Result], argument: Argument) -> list[Result | SurefootError]:
        """On every core that is ready, which may be none."""
        outcomes: list[Result | SurefootError] = []
        for call in self._send_to_each(method, argument):
            try:
                if (result := self._outcome_of(call.outcome)) is not None:
                    outcomes.append(method.result.decode(result))
            except SurefootError as error:
                outcomes.append(error)
        if self.error:
            raise self.stopped()
        return outcomes

    def statuses(self) -> list[ReplicaStatus]:
        if self.error is None:
            wait([call.outcome for call in self._send_to_each(channel.STATUS, None)], STATUS_SECONDS)
        return [replica.status() for replica in self._replicas]

    def stopped(self) -> EngineError:
        """A copy of `error`, for one request to raise."""
        assert self.error
        return type(self.error)(str(self.error))

    def close(self) -> None:
        self.error = self.error or EngineError("The engine was shut down.")
        self._wake()
        if self._replicas:  # Until then it may be waiting for a cluster.
            wait([self._ended], 3 * _SECONDS_TO_END)
        self.on_close()

    def _outcome_of(self, outcome: Future[_Outcome]) -> _Outcome:
        either: list[Future[Any]] = [outcome, self._ended]
        wait(either, return_when="FIRST_COMPLETED")
        if not outcome.done():
            raise self.stopped()
        return outcome.result()

    def _send_to_each(self, method: Method[Argument, Result], argument: Argument) -> list[PendingCall]:
        encoded = method.argument.encode(argument)
        calls = [PendingCall(method.name, encoded, engine=each.index) for each in self._replicas]
        self._post(partial(self._calls.send_to_each, self._replicas, calls))
        return calls

    def _post(self, work: Callable[[], object]) -> None:
        self._posted.put(work)
        self._wake()

    def _wake(self) -> None:
        with suppress(OSError):  # It has been woken, or has ended.
            self._waking.send(b".")

    def _named(self, index: int, text: str) -> str:
        return f"engine {index}: {text}" if self.options.data_parallel_size > 1 else text

    # On its own thread.

    def _run(self, place: Callable[[EngineOptions], Placement]) -> None:
        placement = None
        try:
            placement = place(self.options)
            self._serve(placement)
            if self.options.nnodes > 1:  # The other nodes would take a core that is killed for a failure.
                self._shut_down(*self._replicas)
        except SurefootError as error:
            self.error = self.error or UnavailableError(str(error))
        except BaseException as error:
            _log.exception("The thread that talks to the engine's cores has failed.")
            self.error = self.error or EngineError(
                f"The engine has stopped on an internal error: {public_cause(error)}"
            )
        try:
            if not self._started.done():
                self._started.set_exception(self.stopped())
            self.on_stop()
            self._end_cores(placement)
        finally:
            self._woken.close()
            self._waking.close()
            self._ended.set_result(None)

    def _serve(self, placement: Placement) -> None:
        poller, options, woken = zmq.Poller(), self.options, self._woken.fileno()
        poller.register(woken, zmq.POLLIN)
        self._replicas = [
            Replica(index, placement, self._model.setup, poller, options.engine_heartbeat_timeout)
            for index in range(options.data_parallel_size)
        ]
        readable: dict[object, int] = {}
        while self.error is None:
            if woken in readable:
                self._woken.recv(4096)
            while not self._posted.empty():
                self._posted.get()()
            for replica in self._replicas:
                for event in replica.advance(readable):
                    if ending := self._handle(replica, event):
                        self._lose(replica, ending)
                        break
            self._dispatch()
            if self._draining:
                self._end_drains()
            readable = dict(
                poller.poll(None if all(each.is_connected for each in self._replicas) else _TICK_MILLISECONDS)
            )

    def _shut_down(self, replica: Replica) -> None:
        if replica.state is State.READY:
            replica.send(channel.Shutdown())
            self._wait_for_ends()

    def _end_cores(self, placement: Placement | None) -> None:
        for replica in self._replicas:
            replica.end(str(self.error))
        self._wait_for_ends()
        if placement:
            placement.close()

    def _wait_for_ends(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_END
        while not all(replica.has_ended for replica in self._replicas) and time.monotonic() < deadline:
            time.sleep(0.005)

    def _handle(self, replica: Replica, event: channel.Event | Ending) -> Ending | None:
        match event:
            case channel.Outputs(outputs):
                self.on_outputs(self._dispatcher.receive(replica.index, outputs))
            case channel.Reply(_, result) if replica.state is State.STARTING:
                return self._admit(replica, self._model.on_updated(replica, result))
            case channel.Reply(number, result):
                if not isinstance(result, Failure):
                    self._note_result(replica, self._calls.method_of(number), result)
                self._calls.settle(number, result)
            case channel.Log(level, text) if level == logging.WARNING and replica.state is State.STARTING:
                if text not in self._warnings:  # Each core would give them again.
                    self._warnings.add(text)
                    _log.warning("%s", text)
            case channel.Log(level, text):
                _log.log(level, "%s", self._named(replica.index, text))
            case Ready():
                return self._admit(replica, self._model.on_loaded(replica, event))
            case Ending():
                return event
        return None

    def _note_result(self, replica: Replica, method: str, result: bytes) -> None:
        if method == channel.STATUS.name:
            replica.core_status = channel.STATUS.result.decode(result)
        elif method == channel.UPDATE_WEIGHTS.name:
            replica.fingerprint = channel.UPDATE_WEIGHTS.result.decode(result).fingerprint
            self._dispatcher.forget_prefixes(replica.index)
        elif method == channel.RESET_PREFIX_CACHE.name and channel.RESET_PREFIX_CACHE.result.decode(result):
            self._dispatcher.forget_prefixes(replica.index)

    def _admit(self, replica: Replica, ready: Ready | Ending | None) -> Ending | None:
        if not isinstance(ready, Ready):
            return ready
        replica.note_ready()
        self._dispatcher.add_core(Load(replica.index, self.options.block_size, ready.idle_blocks))
        status = replica.status()
        _log.info("Engine %d is ready, as process %s on %s.", replica.index, status.pid, status.host)
        if not self._started.done():
            self._first_readies[replica.index] = ready
            if len(self._first_readies) == len(self._replicas):
                self._started.set_result(None)
        return None

    def _lose(self, replica: Replica, ending: Ending) -> None:
        if self._model.info is None:
            raise EngineError(f"Engine {replica.index} did not start. " * (not ending.is_reported) + ending.cause)
        if self.options.nnodes > 1:  # The ranks of the other nodes have ended with it.
            raise EngineError(f"Engine {replica.index} is lost. {ending.cause}")
        was_ready = replica.state is State.READY
        replica.end(ending.cause)
        again = f"It starts again {f'in {replica.delay:g} s' if replica.delay else 'now'}."
        if not was_ready:
            if all(each.failed_starts >= MOST_FAILED_STARTS for each in self._replicas):
                raise EngineError(f"No engine core could be started in {MOST_FAILED_STARTS} tries. {ending.cause}")
            _log.error("Engine %d did not start. %s %s", replica.index, ending.cause, again)
            return
        had_calls = self._calls.take_back(replica.index, ending)
        moved, culprit = self._dispatcher.lose_core(replica.index, ending.is_crash, had_calls)
        replica.moved_requests += moved
        _log.error("Engine %d is lost. %s %s Its %d request(s) go on.", replica.index, ending.cause, again, moved)
        if culprit:
            _log.error("A request has brought down two cores, and gets an error.")
            self.on_outputs(culprit.failure(BROUGHT_DOWN))

    def _dispatch(self) -> None:
        self._calls.dispatch(self._replicas, self._dispatcher.engine_for)
        for request in self._dispatcher.dispatch():
            try:
                self._replicas[request.engine].send(request.message())
            except (TypeError, ValueError, OverflowError) as error:
                _log.exception("A request cannot be encoded.")
                self._dispatcher.abort(request)
                self.on_outputs(request.failure(f"The engine failed on this request: {public_cause(error)}"))

    def _abort(self, requests: Sequence[OpenRequest]) -> None:
        ids: dict[int, list[int]] = {}
        for request in filter(self._dispatcher.abort, requests):
            ids.setdefault(request.engine, []).append(request.request.id)
        for engine, own in ids.items():
            self._replicas[engine].send(channel.Abort(own))

    def _finish(self, requests: Sequence[OpenRequest] | None) -> None:
        unended = dict.fromkeys([*self._dispatcher.placed(), *self._dispatcher.unplaced()])
        ending = list(unended) if requests is None else [request for request in requests if request in unended]
        self._abort(ending)
        self.on_outputs([output for request in ending for output in request.aborted()])

    def _hold(self, holder: object, drains: bool, held: Future[None]) -> None:
        self._dispatcher.holds[holder] = not drains or self._dispatcher.holds.get(holder, False)
        self._draining[held] = holder
        if not drains:
            self._abort(withdrawn := self._dispatcher.placed())
            for request in withdrawn:
                self._dispatcher.add(request)

    def _end_drains(self) -> None:
        holds, is_busy = self._dispatcher.holds, self._dispatcher.is_busy
        for held, holder in list(self._draining.items()):
            if holder in holds:
                if is_busy:
                    continue
                holds[holder] = True
            del self._draining[held]
            held.set_result(None)

    def _adopt_weights(self, update: WeightUpdate) -> None:
        self._model.update = update
        for replica in self._replicas:
            if replica.state is State.READY and replica.fingerprint != update.fingerprint:
                self._lose(replica, Ending("It has not taken the new weights.", is_crash=False))
