"""Receives tensors that a trainer broadcasts with torch.distributed, and writes them to their staged places.

It is a process of its own, as gloo and NCCL end or hang a process whose peer misbehaves.
"""

import json
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn, Self

from surefoot.config.checks import Checks
from surefoot.errors import RequestError, one_line
from surefoot.frontend.weights.staging import Place
from surefoot.host.children import spawn

if TYPE_CHECKING:
    from torch import Tensor

PATIENCE_SECONDS = 300  # For the trainer to join, and for each broadcast.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_MARK_BYTES = 16
_check = Checks(RequestError)


@dataclass(frozen=True)
class TransferGroup:
    """The trainer is its rank 0."""

    backend: str
    master_address: str
    master_port: int
    rank: int
    world_size: int
    store_prefix: str | None
    packed_bytes: int  # Tensors share a broadcast until they are more than this.

    @classmethod
    def of(cls, init_info: object, backend: str) -> Self:
        keys = ("master_address", "master_port", "rank_offset", "world_size", "store_prefix")
        packing = ("packed", "packed_buffer_size_bytes", "packed_num_buffers")
        given = _check.json_object("init_info", init_info, (*keys, *packing))
        world_size = _check.integer("world_size", given.get("world_size"), 2, 1 << 16)
        packed_bytes = _check.integer(packing[1], given.get(packing[1], 1 << 30), 1, 1 << 36)
        return cls(
            backend,
            _check.name("master_address", given.get("master_address")),
            _check.integer("master_port", given.get("master_port"), 1, 65535),
            _check.integer("rank_offset", given.get("rank_offset"), 1, world_size - 1),
            world_size,
            None if (prefix := given.get("store_prefix")) is None else _check.text("store_prefix", prefix),
            packed_bytes * _check.flag("packed", given.get("packed", False)),
        )


class Receiver:
    """One thread at a time may wait in it, and any may close it. After an error it is closed."""

    def __init__(self, group: TransferGroup) -> None:
        self._group = group
        self._link, theirs = Pipe()
        with theirs:
            self._process = spawn(__name__, theirs, _SIGNALS)

    def join(self) -> None:
        """Waits for the trainer. The limit is kept here, as torch would try again."""
        self._ask(astuple(self._group), "The trainer's group was not joined", PATIENCE_SECONDS)

    def receive(self, places: Sequence[Place]) -> None:
        self._ask(places, "The tensors did not arrive", None)

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _ask(self, command: object, failure: str, seconds: float | None) -> None:
        cause = "the transfer was shut down, or the sender has died or sent more than it had announced"
        try:
            with suppress(OSError, EOFError):
                self._link.send_bytes(json.dumps(command).encode())
                if not self._link.poll(seconds):
                    cause = f"it was not whole within {seconds} s"
                elif not (cause := json.loads(self._link.recv_bytes())):
                    return
            raise RequestError(
                f"{failure}: {cause}. The weights are as they were. Call init_weight_transfer_engine again, with a "
                "new group, and send all of them."
            )
        except BaseException:
            self.close()  # The two sides may be out of step, and this ends the sender's wait.
            raise


# In the process.


def _main() -> NoReturn:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    link, commands = Connection(0), SimpleQueue[Any]()

    def listen() -> None:
        with suppress(OSError, EOFError):
            while True:
                commands.put(json.loads(link.recv_bytes()))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        group = TransferGroup(*commands.get())
        broadcast = _join(group)
        while True:
            link.send_bytes(b'""')
            for places in _broadcasts([Place(*each) for each in commands.get()], group.packed_bytes):
                _receive(places, broadcast, "cuda" if group.backend == "nccl" else "cpu", bool(group.packed_bytes))
    except Exception as error:
        link.send_bytes(json.dumps(one_line(error)).encode())
    finally:
        os._exit(1)


def _join(group: TransferGroup) -> Callable[["Tensor"], object]:
    dist: Any = import_module("torch.distributed")
    patience = timedelta(seconds=PATIENCE_SECONDS)
    if not dist.is_backend_available(group.backend):
        raise RequestError(f"this torch has no {group.backend}, so give weight_transfer_config another backend")
    if group.store_prefix is None:
        host = f"[{group.master_address}]" if ":" in group.master_address else group.master_address
        address = f"tcp://{host}:{group.master_port}"
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # That of a trainer which started the engine.
        dist.init_process_group(group.backend, address, patience, group.world_size, group.rank)
        return lambda tensor: dist.broadcast(tensor, 0)
    store = dist.TCPStore(group.master_address, group.master_port, group.world_size, timeout=patience)
    kind = dist.ProcessGroupNCCL if group.backend == "nccl" else dist.ProcessGroupGloo
    own = kind(dist.PrefixStore(group.store_prefix, store), group.rank, group.world_size, patience)
    return lambda tensor: own.broadcast(tensor, 0).wait()


def _broadcasts(places: list[Place], packed_bytes: int) -> Iterator[list[Place]]:
    first = total = 0
    for end, place in enumerate(places, 1):
        if (total := total + place.size) > packed_bytes or end == len(places):
            yield places[first:end]
            first, total = end, 0


def _receive(places: list[Place], broadcast: Callable[["Tensor"], object], device: str, is_packed: bool) -> None:
    import torch

    sizes = [place.size for place in places]
    data = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    # gloo takes a message that is too short without a word. Random bytes at the end show whether it was.
    mark = torch.frombuffer(bytearray(os.urandom(_MARK_BYTES)), dtype=torch.uint8)[: len(data)]
    data[-len(mark) :] = mark
    broadcast(data if is_packed else data.view(getattr(torch, places[0].dtype)))
    data = data.cpu()
    if len(mark) == _MARK_BYTES and data[-_MARK_BYTES // 2 :].equal(mark[_MARK_BYTES // 2 :]):
        raise RequestError(f"{places[-1].name} came with fewer bytes than its shape and dtype say")
    for place, part in zip(places, torch.split(data, sizes), strict=True):
        place.write(part)


if __name__ == "__main__":
    _main()
