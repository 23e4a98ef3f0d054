"""The calls to cores that await their results. The pool's thread uses it, and any other may make a `PendingCall`."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from surefoot.engine import channel
from surefoot.engine.messages import Failure
from surefoot.errors import EngineError
from surefoot.frontend.replicas.failover import BROUGHT_DOWN
from surefoot.frontend.replicas.replica import Ending, Replica, State

_numbers = itertools.count()


class PendingCall:
    def __init__(self, method: str, argument: bytes, hashes: Sequence[int] = (), engine: int | None = None) -> None:
        """With an `engine`, it ends with that core. Otherwise it is routed by `hashes`, and outlives one crash."""
        self.message = channel.Call(next(_numbers), method, argument)
        self.hashes = hashes
        self.engine = engine
        self.is_pinned = engine is not None
        self.crashes = 0
        self.outcome: Future[bytes | None] = Future()  # None if it is pinned to a core that is not ready.


class PendingCalls:
    def __init__(self) -> None:
        self._calls: dict[int, PendingCall] = {}

    def add(self, call: PendingCall) -> None:
        self._calls[call.message.number] = call

    def send_to_each(self, replicas: Sequence[Replica], calls: Sequence[PendingCall]) -> None:
        for replica, call in zip(replicas, calls, strict=True):
            if replica.state is State.READY:
                self.add(call)
                replica.send(call.message)
            else:
                call.outcome.set_result(None)

    def dispatch(self, replicas: Sequence[Replica], engine_for: Callable[[Sequence[int]], int | None]) -> None:
        for call in self._calls.values():
            if call.engine is None and (engine := engine_for(call.hashes)) is not None:
                call.engine = engine
                replicas[engine].send(call.message)

    def method_of(self, number: int) -> str:
        return self._calls[number].message.method

    def settle(self, number: int, result: bytes | Failure) -> None:
        outcome = self._calls.pop(number).outcome
        if isinstance(result, Failure):
            outcome.set_exception(result.exception())
        else:
            outcome.set_result(result)

    def take_back(self, engine: int, ending: Ending) -> bool:
        """Those of a lost core. Returns whether any of them may have brought it down."""
        calls = [call for call in self._calls.values() if call.engine == engine]
        for call in calls:
            call.engine, call.crashes = None, call.crashes + ending.is_crash
            if call.is_pinned or call.crashes == 2:
                cause = f"Engine {engine} is lost. {ending.cause}" if call.is_pinned else BROUGHT_DOWN
                self._calls.pop(call.message.number).outcome.set_exception(EngineError(cause))
        return any(not call.is_pinned for call in calls)
