"""Several ranks: their all-gather, the driver's messages to the workers, and a heartbeat that notices a lost rank."""

import json
import math
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore

from surefoot.distributed.rendezvous import JOIN_SECONDS, Links, Purpose, RankSetup, Rendezvous, socket_of
from surefoot.distributed.sharding import Ranks, Shard
from surefoot.distributed.shm import BUFFER_FLOATS, ShmAllGather
from surefoot.distributed.tcp import TcpAllGather
from surefoot.errors import EngineError
from surefoot.ops.needs import CaptureSupport, Support

# Ranks are never more than a matmul apart, so one that takes this long is gone.
_STEP_SECONDS = 20
_HEARTBEAT_SECONDS = 0.5
_HEARTBEAT_TIMEOUT_SECONDS = 15
_CAUSE_SECONDS = 2  # For the heartbeat to learn why a link has broken.


class RankGroup(Ranks):
    """Any wait on a link ends when the heartbeat does, as that cuts them all."""

    def __init__(
        self,
        setup: RankSetup,
        listener: socket.socket | None,
        device: torch.device,
        on_lost: Callable[[EngineError], None],
    ) -> None:
        """Rank 0 has the `listener`. `on_lost` is called from another thread."""
        self.tp_rank, self.size, self.local_size = setup.tp_rank, setup.size, setup.local_size
        self.report: Callable[[], Any] = dict  # A worker's, for each heartbeat. Its runner comes later.
        self.closed = False  # By rank 0, in good order.
        # NCCL's. Rank 0 puts in it the random id without which nobody can join, and the heartbeat copies that.
        self.store: Any = HashStore()
        self.store.set_timeout(timedelta(seconds=JOIN_SECONDS))
        self._reports: list[Any] = []
        self._collective_seconds = 0.0  # Measured only on a CPU. It includes the wait for the slowest rank.
        self._on_host = device.type == "cpu"
        self._device = device
        self._host_gather: ShmAllGather | TcpAllGather | None = None
        if setup.shm_descriptors:
            self._host_gather = ShmAllGather(setup.shm_descriptors, self.tp_rank)
        self._nccl: Any = None
        self.support = CaptureSupport(Support.NEVER if self._on_host else Support.ALWAYS, "the ranks' all-gather")
        self._cause: str | None = None
        self._ending, self._ended = threading.Event(), threading.Event()
        self._links: list[Connection] = []
        rendezvous = Rendezvous(setup, listener, self._check_rendezvous)
        try:
            heartbeat = self._keep(rendezvous.connect_to_driver(Purpose.HEARTBEAT))
        except OSError as error:
            raise self.abort(self._cause_of_loss()) from error
        threading.Thread(
            target=self._run_heartbeat, args=(heartbeat, on_lost), name="surefoot-heartbeat", daemon=True
        ).start()
        try:
            with self._noticing_loss():
                self._control = self._keep(rendezvous.connect_to_driver(Purpose.CONTROL))
                if not self._on_host:
                    self._nccl = vars(dist)["ProcessGroupNCCL"](self.store, self.tp_rank, self.size)  # RCCL's name too.
                elif not self._host_gather:
                    self._host_gather = TcpAllGather(
                        self._keep(rendezvous.connect_to_all(self._control, self.exchange)), self.tp_rank
                    )
        except BaseException as error:
            self.announce_failure(str(error))
            raise

    def all_gather(self, own: Tensor, whole: Tensor, shard: Shard, live: Tensor) -> None:
        began, ranges = time.perf_counter(), list(pairwise(shard.bounds))
        widest = max(end - begin for begin, end in ranges)
        # A GPU sends the padding too, as only the device knows how many rows are live.
        # numpy copies on one thread, where torch would wake its own to spin against the kernels'.
        arrays: list[Any] = [each.numpy()[: int(live)] if self._on_host else each for each in (own, whole)]
        source, target = arrays
        rows_at_once = BUFFER_FLOATS // (math.prod(source.shape[1:-1]) * widest) if self._on_host else len(whole)
        for first in range(0, len(source), rows_at_once):
            rows = slice(first, first + rows_at_once)
            for part, (begin, end) in zip(self._exchange_rows(source[rows], widest), ranges, strict=True):
                target[rows, ..., begin:end] = part[..., : end - begin]
        self._collective_seconds += (time.perf_counter() - began) * self._on_host

    def exchange(self, value: Any) -> list[Any]:
        with self._noticing_loss():
            if self.tp_rank:
                _send_json(self._control[0], value)
                return list(_receive_json(self._control[0]))
            values = [json.loads(json.dumps(value)), *map(_receive_json, self._control.values())]
        self.broadcast(json.dumps(values).encode())
        return values

    def broadcast(self, message: bytes) -> None:
        with self._noticing_loss():
            for link in self._control.values():
                link.send_bytes(message)

    def receive(self) -> bytes:
        with self._noticing_loss():
            return self._control[0].recv_bytes()

    def reports(self, own: dict[str, Any]) -> list[Any]:
        return [self._labelled(own), *self._reports]

    def abort(self, cause: str) -> EngineError:
        """The heartbeat tells the other ranks."""
        if not self.lost:
            self._cause = cause
            self.lost = EngineError(f"The engine has stopped: {cause} Start it again, on every node.")
        self._ending.set()
        return self.lost

    def announce_failure(self, message: str) -> None:
        """Returns once the others have been told."""
        self.abort(f"rank {self.tp_rank}: {message}")
        self._ended.wait(_CAUSE_SECONDS)

    def close(self) -> None:
        """On rank 0."""
        self.closed = True
        self._ending.set()
        self._ended.wait(_HEARTBEAT_TIMEOUT_SECONDS)

    def _exchange_rows(self, own: Any, widest: int) -> Any:
        with self._noticing_loss():
            if self._host_gather:
                return self._host_gather.exchange(own, widest, self._check_wait)
            parts = torch.empty(self.size + 1, *own.shape[:-1], widest, device=self._device)
            parts[-1][..., : own.shape[-1]] = own
            self._nccl._allgather_base(parts[:-1].view(-1), parts[-1].view(-1)).wait()
            return [parts[rank] for rank in range(self.size)]

    def _check_rendezvous(self) -> None:
        self._check_wait(0)

    def _check_wait(self, seconds: float) -> None:
        if seconds > _STEP_SECONDS or self._ended.is_set():
            raise self._note_loss()

    def _labelled(self, report: dict[str, Any]) -> dict[str, Any]:
        seconds = self._collective_seconds if self._on_host else None
        return {"rank": self.tp_rank, **report, "collective_seconds": seconds}

    def _keep(self, links: Links) -> Links:
        self._links += links.values()
        return links

    def _run_heartbeat(self, links: Links, on_lost: Callable[[EngineError], None]) -> None:
        for link in links.values():
            with socket_of(link) as own:
                own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HEARTBEAT_TIMEOUT_SECONDS, 0))
        try:
            self._answer_pings(links[0]) if self.tp_rank else self._ping_workers(links)
        except (OSError, EOFError):
            if not self.closed:
                self.abort(self._cause_of_loss())
        lost, cause = self.lost, self._cause
        for link in links.values():
            with suppress(OSError):
                _send_json(link, {"end": cause})
        for link in self._links:
            with suppress(OSError), socket_of(link) as own:
                own.shutdown(socket.SHUT_RDWR)
        self._ended.set()
        if lost:
            on_lost(lost)
            if self._nccl:
                self._nccl.abort()

    def _ping_workers(self, links: Links) -> None:
        while not self._ending.is_set():
            store = {key: self.store.get(key).hex() for key in self.store.list_keys()}
            for link in links.values():
                _send_json(link, {"store": store})
            answers = [_receive_json(link) for link in links.values()]
            if causes := [answer["end"] for answer in answers if "end" in answer]:
                self.abort(causes[0])
            else:
                self._reports = answers
            self._ending.wait(_HEARTBEAT_SECONDS)

    def _answer_pings(self, link: Connection) -> None:
        while "end" not in (message := _receive_json(link)):
            if self._ending.is_set():
                return
            for key, value in message["store"].items():
                self.store.set(key, bytes.fromhex(value))
            _send_json(link, self._labelled(self.report()))
        if message["end"]:
            self.abort(message["end"])
        else:
            self.closed = True

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        if self.lost:
            raise self.lost
        try:
            yield
        except EngineError:
            raise
        except (OSError, EOFError, RuntimeError) as error:
            raise self._note_loss() from error

    def _note_loss(self) -> EngineError:
        self._ended.wait(_CAUSE_SECONDS)
        return self.lost or self.abort("rank 0 has ended." if self.closed else self._cause_of_loss())

    def _cause_of_loss(self) -> str:
        return "a rank has died or cannot be reached."


def _send_json(link: Connection, value: Any) -> None:
    link.send_bytes(json.dumps(value).encode())


def _receive_json(link: Connection) -> Any:
    return json.loads(link.recv_bytes())
