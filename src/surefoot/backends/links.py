"""How ranks find each other, and the gloo groups between them. They carry only tensors."""

import json
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore

from surefoot.errors import ConfigError

JOIN_SECONDS = 600
_POLL_SECONDS = 0.01
_FRAME_BYTES = 4096  # Most messages fit in one frame, which begins with their length.


@dataclass(frozen=True)
class Place:
    address: str  # Of rank 0, as is the port.
    port: int
    rank: int
    size: int
    local_size: int
    mailboxes: Sequence[int] = ()  # Inherited descriptors, if all ranks are on this machine's CPU.


def listen(address: str, port: int) -> socket.socket:
    """torch's store would listen on every interface, so it is given a socket."""
    try:
        return socket.create_server((address, port), family=_family(address))
    except OSError as error:
        raise ConfigError(
            f"Rank 0 cannot listen on {address}:{port} ({error.strerror}). "
            "Give an address of this machine as master_addr, and a free master_port."
        ) from None


class Meeting:
    def __init__(self, place: Place, listener: socket.socket | None, check: Callable[[], None]) -> None:
        """Rank 0 has the `listener`. `check` is called while waiting, and raises if that is in vain."""
        self.place = place
        self.check = check
        options: dict[str, Any] = {"master_listen_fd": listener.detach()} if listener else {}
        limit = timedelta(seconds=JOIN_SECONDS)
        try:
            self.store = TCPStore(
                place.address, place.port, None, listener is not None, limit, wait_for_workers=False, **options
            )
        except RuntimeError:
            raise ConfigError(
                f"Rank 0 did not answer at {place.address}:{place.port} within {JOIN_SECONDS} s. Start node 0, and "
                "check master_addr and master_port."
            ) from None
        if self.store.add(f"joined {place.rank}", 1) > 1:
            raise ConfigError(f"Rank {place.rank} has joined already. Give each node a node_rank of its own.")
        deadline = time.monotonic() + JOIN_SECONDS
        while missing := [rank for rank in range(place.size) if not self.store.check([f"joined {rank}"])]:
            check()
            if time.monotonic() > deadline:
                raise ConfigError(f"The ranks {missing} did not join within {JOIN_SECONDS} s. Start every node.")
            time.sleep(10 * _POLL_SECONDS)

    def gloo(self, name: str, seconds: float) -> Any:
        """A group of its own, and not torch's global one, so that a process may hold several engines."""
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=self._own_address())]
        options._timeout, options._threads = timedelta(seconds=seconds), 1
        return gloo(PrefixStore(name, self.store), self.place.rank, self.place.size, options)

    def nccl(self, name: str) -> Any:
        nccl: Any = vars(dist)["ProcessGroupNCCL"]  # RCCL has the same name.
        return nccl(PrefixStore(name, self.store), self.place.rank, self.place.size)

    def _own_address(self) -> str:
        """The one from which rank 0 is reached. Nothing is sent."""
        with socket.socket(_family(self.place.address), socket.SOCK_DGRAM) as probe:
            probe.connect((self.place.address, self.place.port))
            return str(probe.getsockname()[0])


class Channel:
    """Bytes over a gloo group. Every rank must make the same calls, from one thread at a time."""

    def __init__(self, group: Any, check: Callable[[], None]) -> None:
        self._group = group
        self._check = check

    def send(self, message: bytes, seconds: float) -> None:
        """From rank 0 to all."""
        framed = bytearray((len(message).to_bytes(8, "little") + message).ljust(_FRAME_BYTES))
        data = torch.frombuffer(framed, dtype=torch.uint8)
        for part in (data[:_FRAME_BYTES], data[_FRAME_BYTES:]):
            if len(part):
                self._group.broadcast([part]).wait(timedelta(seconds=seconds))

    def receive(self) -> bytes:
        first = self._take(_FRAME_BYTES)
        end = 8 + int.from_bytes(first[:8], "little")
        return (first + self._take(end - _FRAME_BYTES) if end > _FRAME_BYTES else first)[8:end]

    def exchange(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        longest = max(int.from_bytes(each, "little") for each in self._from_all(len(text).to_bytes(8, "little")))
        return [json.loads(each) for each in self._from_all(text.ljust(longest))]

    def _take(self, size: int) -> bytes:
        data = torch.empty(size, dtype=torch.uint8)
        self._group.broadcast([data]).wait()
        return data.numpy().tobytes()

    def _from_all(self, own: bytes) -> list[bytes]:
        parts = [torch.empty(len(own), dtype=torch.uint8) for _ in range(self._group.size())]
        work = self._group.allgather([parts], [torch.frombuffer(bytearray(own), dtype=torch.uint8)])
        while not work.is_completed():
            self._check()
            time.sleep(_POLL_SECONDS)
        work.wait()
        return [part.numpy().tobytes() for part in parts]


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
