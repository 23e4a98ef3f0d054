"""Drives the engine from a thread of its own, for many clients."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable

from surefoot.engine.core import EngineCore, public_cause
from surefoot.errors import EngineError
from surefoot.outputs import CompletionOutput
from surefoot.scheduler.request import Request, Update

_log = logging.getLogger(__name__)

# Called on the engine's thread, once a step, with the updates of all the requests that were submitted with it.
Listener = Callable[[list[Update]], None]


class BackgroundEngine:
    """Any thread may use it. Every request that is not aborted gets a final update, whatever happens to the engine."""

    def __init__(self, engine: EngineCore) -> None:
        self.engine = engine
        self.error: EngineError | None = None  # Why it has stopped, once it has.
        self._changed = threading.Condition()
        self._arrivals: dict[Request, Listener] = {}
        self._aborts: list[Request] = []
        self._listeners: dict[Request, Listener] = {}  # Only the engine's thread touches this.
        self._thread = threading.Thread(target=self._run, name="surefoot-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Iterable[Request], listener: Listener) -> None:
        with self._changed:
            if self.error:
                raise EngineError(str(self.error))
            self._arrivals |= dict.fromkeys(requests, listener)
            self._changed.notify()

    def abort(self, requests: Iterable[Request]) -> None:
        """The updates of the step that is running may still arrive."""
        with self._changed:
            self._aborts += requests
            self._changed.notify()

    def close(self) -> None:
        """Fails the outstanding requests and closes the engine."""
        self._stop(EngineError("The engine was shut down."))
        self.engine.close()
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._wait_for_work():
                updates = self.engine.step()
                if self.engine.fatal_error:  # Set first, so that a client who gets an error finds the engine dead.
                    self._stop(self.engine.fatal_error)
                self._hand_over(updates)
        except BaseException as error:
            if error is self.engine.fatal_error:
                self._stop(self.engine.fatal_error)
            elif self.error is None:
                _log.exception("The engine's thread failed.")
                self._stop(EngineError(f"The engine has stopped on an internal error: {public_cause(error)}"))
        self._fail_outstanding()

    def _wait_for_work(self) -> bool:
        """False once it has stopped."""
        with self._changed:
            # A rank may be lost while the engine is idle. The next step then raises that.
            self._changed.wait_for(lambda: self.error or self._arrivals or self._aborts or self.engine.has_work, 1)
            if self.error:
                return False
            arrivals, self._arrivals = self._arrivals, {}
            aborts, self._aborts = self._aborts, []
        self._listeners |= arrivals
        for request in arrivals:
            self.engine.add(request)
        for request in aborts:
            self._listeners.pop(request, None)
            self.engine.abort(request)
        return True

    def _hand_over(self, updates: list[Update]) -> None:
        shares: defaultdict[Listener, list[Update]] = defaultdict(list)
        for update in updates:
            shares[self._listeners[update.request]].append(update)
        for listener, share in shares.items():
            try:
                listener(share)
            except Exception as error:
                _log.exception("A listener failed.")
                self._stop(
                    EngineError(f"The engine has stopped, as its updates cannot be delivered: {public_cause(error)}")
                )
            else:
                for update in share:
                    if update.final:
                        del self._listeners[update.request]

    def _stop(self, error: EngineError) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify()

    def _fail_outstanding(self) -> None:
        self._listeners |= self._arrivals  # No more can arrive, as `error` is set.
        self._hand_over(
            [Update(request, CompletionOutput(request.reply.index), self.error) for request in self._listeners]
        )
