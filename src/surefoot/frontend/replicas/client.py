"""The clients of a pool of replicas: what they share, and the one whose caller waits."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Self

from msgspec.structs import replace

from surefoot.config.checks import Checks
from surefoot.config.options import EngineOptions
from surefoot.engine import channel
from surefoot.engine.channel import Argument, Method, Result
from surefoot.engine.messages import CoreStatus, EngineCoreOutput, WeightFiles
from surefoot.errors import RequestError, SurefootError
from surefoot.frontend.client import BlockingClient, EngineClient, Prepared
from surefoot.frontend.output_processor import RequestState, WeightVersion
from surefoot.frontend.replicas.failover import OpenRequest
from surefoot.frontend.replicas.pool import ReplicaPool
from surefoot.frontend.replicas.routing import prefix_hashes

_PAUSE = "pause"
_SECONDS_BETWEEN_TRIES = 0.1  # While no core is ready.


class ReplicaClient(EngineClient):
    restarts_cores = True

    def __init__(self, pool: ReplicaPool) -> None:
        """Waits for the pool's start."""
        self.pool = pool
        self.is_paused = False
        super().__init__(pool.options, *pool.wait_until_started())

    @classmethod
    def open(cls, options: EngineOptions) -> Self:
        pool = ReplicaPool(options)
        try:
            return cls(pool)
        except BaseException:
            pool.close()
            raise

    def core_statuses(self) -> dict[int, CoreStatus]:
        return {each.engine: each.core for each in self.pool.statuses() if each.core}

    def pause(self, mode: str, clear_cache: bool) -> None:
        """New requests wait. Open ones end now (abort), run to their ends (wait), or wait too (keep)."""
        mode = Checks(RequestError).choice("mode", mode, ("abort", "wait", "keep"))
        self.is_paused = True
        if mode == "wait":
            self.pool.hold(_PAUSE, drains=True)
        else:
            # A core may still send outputs of what was taken from it. They must have come before that goes on.
            with self._holding(drains=False):
                self.pool.hold(_PAUSE, drains=False)
                if mode == "abort":
                    self.pool.finish(None)
                self.pool.call_each(channel.SYNCHRONIZE, None)
        if not self.is_paused:  # A resume has overtaken it.
            self.pool.release(_PAUSE)
        elif clear_cache and mode != "keep":
            self.reset_prefix_cache(preempt=False)

    def resume(self) -> None:
        self.is_paused = False
        self.pool.release(_PAUSE)

    def reset_prefix_cache(self, preempt: bool) -> bool:
        return False not in self.pool.call_each(channel.RESET_PREFIX_CACHE, preempt)

    def update_weights(self, files: WeightFiles, label: str) -> None:
        """Every core checks them while it serves, so that a refusal stops no request and changes no core.

        None takes them while any has a request. That wait may be long, so each then checks the files again.
        """
        for outcome in self._on_some_cores(channel.CHECK_WEIGHTS, files):
            if isinstance(outcome, RequestError):
                raise outcome
        with self._holding(drains=True):
            outcomes = self._on_some_cores(channel.UPDATE_WEIGHTS, files)
            # If none has taken them, each has the old ones or starts again with those.
            if not (taken := [each for each in outcomes if not isinstance(each, SurefootError)]):
                raise next(each for each in outcomes if isinstance(each, SurefootError))
            self.pool.adopt_weights(files, taken[0].fingerprint)
            self.weights = WeightVersion(label, taken[0].fingerprint)

    def close(self) -> None:
        self.pool.close()

    @contextmanager
    def _holding(self, drains: bool) -> Iterator[None]:
        try:
            self.pool.hold(holder := object(), drains)
            yield
        finally:
            self.pool.release(holder)

    def _on_some_cores(self, method: Method[Argument, Result], argument: Argument) -> list[Result | SurefootError]:
        while not (outcomes := self.pool.call_each(method, argument)):
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return outcomes

    def _prepare(self, states: Sequence[RequestState]) -> Prepared:
        """Only rules on tokens need a core's word, so no other request waits for one that hangs."""
        options, grammar_bytes = self.options, 0
        has_choice = options.data_parallel_size > 1 and options.enable_prefix_caching
        requests = [
            OpenRequest(state.request, prefix_hashes(state.request, options.block_size) if has_choice else ())
            for state in states
        ]
        for _, alike in itertools.groupby(requests, lambda each: each.request.rules):
            if (request := (first := next(alike)).request).has_rules:
                bare = replace(request, prompt_token_ids=[0], mm_features=(), choices=request.choices[:1], lora_id=None)
                try:
                    grammar_bytes = self.pool.call(channel.CHECK, bare, first.hashes)
                except UnicodeEncodeError:
                    raise RequestError("The request has half of a surrogate pair. Send valid Unicode.") from None
        return Prepared(states, requests, (request.grammar, request.cache_salt), grammar_bytes)

    def _load_lora(self, lora_id: int, path: str, param: str) -> str:
        self.pool.add_lora(lora_id, lora := self.pool.call(channel.READ_LORA, (os.fsencode(path), param)))
        return lora.digest

    def _unload_lora(self, lora_id: int) -> None:
        self.pool.remove_lora(lora_id)


class BlockingReplicaClient(ReplicaClient, BlockingClient):
    def __init__(self, pool: ReplicaPool) -> None:
        super().__init__(pool)
        self._outputs: SimpleQueue[list[EngineCoreOutput] | None] = SimpleQueue()
        self._open: dict[int, OpenRequest] = {}
        pool.on_outputs, pool.on_stop = self._outputs.put, lambda: self._outputs.put(None)

    def _submit(self, requests: Sequence[OpenRequest]) -> None:
        for request in requests:
            request.rounds = [request.request.id] * len(request.rounds)
            self._open[request.request.id] = request
        self.pool.add(requests)

    def _next_outputs(self) -> list[EngineCoreOutput]:
        if self.pool.error or (outputs := self._outputs.get()) is None:
            raise self.pool.stopped()
        for output in outputs:
            if output.finished and output.id in self._open and not self._open[output.id].replies:
                del self._open[output.id]
        return [output for output in outputs if output.id in self._states]

    def _drop_all(self) -> None:
        self.pool.abort(list(self._open.values()))
        self._open.clear()
