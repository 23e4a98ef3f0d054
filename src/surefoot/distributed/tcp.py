"""The all-gather of CPU ranks on several machines, over a connection between each two."""

import os
import select
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

_POLL_MILLISECONDS = 100


class TcpAllGather:
    """Each rank sends its rows to every other, and takes theirs meanwhile."""

    def __init__(self, links: Mapping[int, Connection], tp_rank: int) -> None:
        self._links = links
        self._tp_rank = tp_rank
        for link in links.values():
            os.set_blocking(link.fileno(), False)

    def exchange(self, own: NDArray[np.float32], widest: int, check: Callable[[float], None]) -> NDArray[np.float32]:
        """As `ShmAllGather.exchange`."""
        parts = np.zeros((len(self._links) + 1, *own.shape[:-1], widest), np.float32)
        parts[self._tp_rank, ..., : own.shape[-1]] = own
        unread = {link.fileno(): parts[rank].data.cast("B") for rank, link in self._links.items()}
        unsent = dict.fromkeys(unread, parts[self._tp_rank].data.cast("B"))
        while True:
            for left, move in ((unsent, os.writev), (unread, os.readv)):
                for descriptor, rest in list(left.items()):
                    with suppress(BlockingIOError):
                        if not (moved := move(descriptor, [rest])):
                            raise EOFError
                        left[descriptor] = rest[moved:]
                        if moved == len(rest):
                            del left[descriptor]
            if not (unsent or unread):
                return parts
            waits, began = select.poll(), time.perf_counter()
            for descriptor in unsent | unread:
                waits.register(
                    descriptor, select.POLLOUT * (descriptor in unsent) | select.POLLIN * (descriptor in unread)
                )
            while not waits.poll(_POLL_MILLISECONDS):
                check(time.perf_counter() - began)
