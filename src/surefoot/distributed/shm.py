"""The all-gather of CPU ranks on one machine, through shared memory.

A socket would copy each message twice more, and put the rank that waits for it to sleep.
"""

import mmap
import os
import select
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

BUFFER_FLOATS = 1 << 21
_SPIN_SECONDS = 0.003
_POLL_MILLISECONDS = 100


def make_descriptors(ranks: int) -> list[int]:
    """The memory, and then a counter for each rank. They have no names, so only those who inherit them can use them."""
    os.ftruncate(memory := os.memfd_create("surefoot-all-gather"), 2 * ranks * BUFFER_FLOATS * 4)
    os.fchmod(memory, 0o600)
    return [memory, *(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in range(ranks))]


class ShmAllGather:
    """Each rank has two buffers, used in turn: nobody can be more than one exchange ahead."""

    def __init__(self, descriptors: Sequence[int], tp_rank: int) -> None:
        self._files = [os.fdopen(descriptor, "rb", buffering=0) for descriptor in descriptors]  # They close with this.
        memory, *counters = descriptors
        self._buffers = np.frombuffer(mmap.mmap(memory, 0), np.float32).reshape(2, len(counters), BUFFER_FLOATS)
        self._own, self._others = counters.pop(tp_rank), counters
        self._tp_rank = tp_rank
        self._current = 0
        self._signals = 0
        self._arrivals = select.poll()
        self._arrivals.register(self._own, select.POLLIN)

    def exchange(self, own: NDArray[np.float32], widest: int, check: Callable[[float], None]) -> NDArray[np.float32]:
        """Every rank's rows, padded to `widest`, until the next call. `check` is told the seconds of a long wait."""
        self._current ^= 1
        size = own.size // own.shape[-1] * widest
        parts = self._buffers[self._current, :, :size].reshape(-1, *own.shape[:-1], widest)
        parts[self._tp_rank, ..., : own.shape[-1]] = own
        for counter in self._others:
            os.eventfd_write(counter, 1)
        self._await_signals(check)
        return parts

    def _await_signals(self, check: Callable[[float], None]) -> None:
        """One may be for the next exchange already. Its sender has then seen every buffer of this one full."""
        began = time.perf_counter()
        while self._signals < len(self._others):
            waited = time.perf_counter() - began
            if self._arrivals.poll(0 if waited < _SPIN_SECONDS else _POLL_MILLISECONDS):
                self._signals += os.eventfd_read(self._own)
            elif waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                check(waited)
        self._signals -= len(self._others)
