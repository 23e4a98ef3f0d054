"""Rank 0 of several: it starts the workers, agrees with them at start-up, and sends them each step."""

import json
import logging
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from multiprocessing.connection import Connection, Pipe
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from surefoot.backends.devices import environment_of_rank
from surefoot.backends.interface import Backend
from surefoot.checkpoint.checksums import tensor_name, whole_checksums
from surefoot.codec import Codec
from surefoot.config.options import EngineOptions
from surefoot.distributed.group import RankGroup
from surefoot.distributed.rendezvous import SECRET_VARIABLE, Place, listen
from surefoot.distributed.sharding import Ranks
from surefoot.distributed.shm import make_descriptors
from surefoot.engine.fingerprint import fingerprint
from surefoot.errors import ConfigError, EngineError
from surefoot.graphs.limits import Capacity
from surefoot.models.loader import ModelSource, WeightSource
from surefoot.runner.io import PendingStep, SchedulerOutput
from surefoot.runner.model_runner import ModelRunner
from surefoot.spec_decode.drafter import DrafterSpec
from surefoot.version import __version__

_EXIT_SECONDS = 5
_POLL_SECONDS = 0.05
_SHORTEST_SECRET = 16
_DYING_SECONDS = 0.5
_log = logging.getLogger(__name__)
# Files may lie elsewhere on each node, so what they hold is compared. Only rank 0 reads or writes text.
_OWN_OPTIONS = ("node_rank", "master_addr", "master_port", "revision", "tokenizer", "chat_template")


def secret_for(options: EngineOptions) -> str:
    if options.nnodes == 1:
        return secrets.token_hex()
    if len(secret := os.environ.get(SECRET_VARIABLE, "")) < _SHORTEST_SECRET:
        raise ConfigError(
            f"Nodes prove to each other that they share a secret, but {SECRET_VARIABLE} "
            f"{f'has fewer than {_SHORTEST_SECRET} characters' if secret else 'is not set'}. "
            "Set it to the same value on every node. `openssl rand -hex 32` makes one."
        )
    return secret


class Workers:
    """A rank's standard input is a link to this process. It brings the secret, and takes back the rank's last words."""

    def __init__(self, options: EngineOptions, first: Place) -> None:
        """From the rank of `first` to this machine's last."""
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._links: dict[int, Connection] = {}
        self._lock = threading.Lock()  # The pulse's thread ends them too.
        try:
            for rank in range(first.rank, (options.node_rank + 1) * first.local_size):
                self._start(options, replace(first, rank=rank))
        except BaseException:
            self.end()
            raise

    def killed(self, seconds: float = 0) -> str | None:
        """In words, which rank a signal has ended. Its links break a moment before that can be seen."""
        deadline = time.monotonic() + seconds
        while True:
            for rank, process in self._processes.items():
                if (status := process.poll() or 0) < 0:
                    hint = ", perhaps for want of memory" * (-status == signal.SIGKILL)
                    return f"rank {rank} was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
            if not self._processes or time.monotonic() >= deadline:
                return None
            time.sleep(_POLL_SECONDS)

    def check(self) -> None:
        for rank, process in self._processes.items():
            if process.poll():
                if killed := self.killed():
                    raise EngineError(f"The engine has stopped: {killed}. Start it again, on every node.")
                raise EngineError(self._last_words(rank) or f"Rank {rank} has ended with status {process.returncode}.")

    def wait(self) -> None:
        while any(process.poll() is None for process in self._processes.values()):
            self.check()
            time.sleep(_POLL_SECONDS)
        self.check()

    def end(self) -> None:
        """A rank exits when its link closes, which also happens if this process is killed."""
        with self._lock:
            for link in self._links.values():
                link.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in self._processes.values():
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _start(self, options: EngineOptions, place: Place) -> None:
        environment = environment_of_rank(options.device, place.rank % place.local_size, place.local_size)
        self._links[place.rank], theirs = Pipe()
        # The rank inherits this, and lifts it once Ctrl-C would no longer print a traceback.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._processes[place.rank] = subprocess.Popen(
                # Isolated from the working folder, and from the terminal's signals: rank 0 says when to stop.
                [sys.executable, "-P", "-m", "surefoot.engine.worker"],
                stdin=theirs.fileno(),
                pass_fds=place.mailboxes,
                env=os.environ | environment,
                start_new_session=True,
            )
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        brief = {"place": asdict(place), "model": options.model, "options": options.as_keywords()}
        with suppress(ConnectionError):  # `check` will say what became of it.
            self._links[place.rank].send_bytes(json.dumps(brief).encode())

    def _last_words(self, rank: int) -> str | None:
        with self._lock, suppress(OSError, EOFError):
            return str(json.loads(self._links[rank].recv_bytes()))
        return None


def serve_node(options: EngineOptions) -> None:
    """On a node other than 0: runs its ranks until rank 0 stops them."""
    size, local_size, secret = options.tensor_parallel_size, options.local_ranks, secret_for(options)
    place = Place(options.master_addr, options.master_port, options.node_rank * local_size, size, local_size, secret)
    workers = Workers(options, place)
    try:
        workers.wait()
    finally:
        workers.end()


class Driver(RankGroup):
    def __init__(self, options: EngineOptions, device: torch.device) -> None:
        if options.node_rank:
            raise ConfigError(
                "Only node 0 takes requests. On the other nodes, run `surefoot serve` with their node_rank."
            )
        size, alone, secret = options.tensor_parallel_size, options.nnodes == 1, secret_for(options)
        address, port = ("127.0.0.1", 0) if alone else (options.master_addr, options.master_port)
        with listen(address, port) as listener:
            mailboxes = make_descriptors(size) if alone and device.type == "cpu" else ()
            place = Place(address, listener.getsockname()[1], 0, size, options.local_ranks, secret, mailboxes)
            self._workers = Workers(options, replace(place, rank=1))
            if not alone:
                _log.info("waiting at %s:%d for the other nodes", address, port)
            try:
                super().__init__(place, listener, device, lambda _: self._workers.end())
            except BaseException:
                self._workers.end()
                raise

    def close(self) -> None:
        super().close()
        self._workers.end()

    def _check_meeting(self) -> None:
        super()._check_meeting()
        self._workers.check()

    def _cause_of_loss(self) -> str:
        killed = self._workers.killed(_DYING_SECONDS)
        return f"a rank has died: {killed}." if killed else super()._cause_of_loss()


def require_same_settings(
    ranks: Ranks, options: EngineOptions, backend: Backend, target: ModelSource, drafter: DrafterSpec | None
) -> None:
    facts: dict[str, Any] = {"Surefoot's version": __version__, "the kind of processor": backend.kernel_set}
    facts |= {name: value for name, value in options.as_keywords().items() if name not in _OWN_OPTIONS}
    speculation = asdict(options.speculation) if options.speculation else {}
    facts["speculative_config"] = {name: speculation[name] for name in speculation.keys() - {"model", "revision"}}
    facts |= _model_facts("the model's", target, target.config)
    if drafter and drafter.weights:
        facts |= _model_facts("the drafter's", drafter.weights, drafter.model_config)
    _require_same(ranks, facts | {"the fingerprint without the weights": fingerprint(options, target, backend, [])})


def _model_facts(whose: str, source: WeightSource, config: object) -> dict[str, str]:
    facts = {"architectures": source.checkpoint.config.raw("architectures"), **vars(config)}
    facts |= {"dtype": source.dtype, "quantization_config": source.checkpoint.scaling}
    return {f"{whose} {name}": str(value) for name, value in facts.items()}


def _require_same(ranks: Ranks, facts: Mapping[str, Any]) -> None:
    drivers, *others = ranks.exchange(facts)
    for rank, theirs in enumerate(others, 1):
        for name in drivers | theirs:
            if drivers.get(name) != theirs.get(name):
                raise ConfigError(
                    f"Ranks 0 and {rank} differ in {name}: {drivers.get(name)!r:.200} and {theirs.get(name)!r:.200}. "
                    "Give every node the same flags, files and kind of machine."
                )


def smallest_capacity(ranks: Ranks, own: Capacity) -> Capacity:
    """Ranks may have different shares of the heads, and different amounts of free memory."""
    capacities = ranks.exchange(asdict(own))
    return Capacity(**{name: min(each[name] for each in capacities) for name in capacities[0]})


def require_same_weights(ranks: Ranks, target: ModelSource, drafter: DrafterSpec | None) -> None:
    """Once they have been read."""
    for source in (target, drafter and drafter.weights):
        if source and ranks.size > 1 and (name := _first_differing(ranks, source)):
            raise ConfigError(
                f"The ranks have read different weights for {source.name}, at {name}. Give every node the same files."
            )


def _first_differing(ranks: Ranks, source: WeightSource) -> str | None:
    """Node 0's ranks share out the bytes that only other nodes have read, and read them from their own files."""
    pieces = [set(map(tuple, each)) for each in ranks.exchange(source.pieces_read())]
    names = [set(map(tensor_name, each)) for each in pieces]
    if not_everywhere := set.union(*names) - set.intersection(*names):
        return min(not_everywhere)
    elsewhere = sorted(set.union(*pieces).difference(*pieces[: ranks.local_size]))
    own = elsewhere[ranks.rank :: ranks.local_size] if ranks.rank < ranks.local_size else []
    return next(filter(None, ranks.exchange(source.first_differing(own))), None)


def every_checksum(ranks: Ranks, target: ModelSource) -> list[tuple[str, int]]:
    pieces = {tuple(piece) for own in ranks.exchange(list(target.checkpoint.tensor_checksums)) for piece in own}
    if len({piece[:-1] for piece in pieces}) < len(pieces):
        raise ConfigError(f"The ranks have read different weights for {target.name}. Give every node the same files.")
    return whole_checksums(pieces)


class ExecuteModel(msgspec.Struct, tag=True):
    scheduler_output: SchedulerOutput
    masked: bool  # Whether `WriteMasks` follows, once the forward pass is queued.


class WriteMasks(msgspec.Struct, tag=True):
    rows: list[tuple[int, Sequence[NDArray[np.int32]]]]


class CheckAll(msgspec.Struct, tag=True):
    pass


Call = ExecuteModel | WriteMasks | CheckAll
CALLS = Codec[Call](Call)


class DriverRunner(ModelRunner):
    """Rank 0's."""

    def lead(self, group: RankGroup) -> None:
        self._group = group
        self._masks: list[tuple[int, Sequence[NDArray[np.int32]]]] = []
        self._in_step = True

    def execute_model(self, plan: SchedulerOutput, before_sampling: Callable[[], None] | None = None) -> PendingStep:
        def pass_masks_on() -> None:
            assert before_sampling is not None
            before_sampling()
            masks, self._masks = self._masks, []
            self._group.send(CALLS.encode(WriteMasks(masks)))

        self._in_step = False
        self._group.send(CALLS.encode(ExecuteModel(plan, before_sampling is not None)))
        pending = super().execute_model(plan, before_sampling and pass_masks_on)
        self._in_step = True
        return pending

    def write_masks(self, row: int, masks: Sequence[NDArray[np.int32]]) -> None:
        self._masks.append((row, masks))
        super().write_masks(row, masks)

    def check_all(self) -> None:
        self._group.send(CALLS.encode(CheckAll()))
        super().check_all()

    def drain(self) -> None:
        """The other ranks would wait for ever in a step that was cut short, so what is queued must run."""
        if not self._in_step:
            self._group.give_up("a step was interrupted while it was being sent to the ranks.")
        try:
            self.backend.synchronize()
        except Exception as error:
            if not self._group.lost:
                _log.exception("a step failed")
            # Every client is told the cause, and the error's text may quote a request.
            self._group.give_up(f"a step failed on rank 0 with a {type(error).__name__}.")
