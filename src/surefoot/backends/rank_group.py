"""Several ranks: their all-gather, rank 0's orders to the rest, and a pulse that notices when one is lost."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from surefoot.backends.links import Channel, Meeting
from surefoot.backends.mailboxes import BOX_FLOATS, Mailboxes
from surefoot.backends.ranks import Ranks, Share
from surefoot.backends.support import CaptureSupport, Support
from surefoot.errors import EngineError

# Ranks are never more than a matmul apart, so one that takes this long is gone.
_STEP_SECONDS = 20
_PULSE_SECONDS = 0.5
_PULSE_LIMIT_SECONDS = 15
_FOR_EVER_SECONDS = 10 * 365 * 86400
_STOP = b""


class RankGroup(Ranks):
    def __init__(self, meeting: Meeting, device: torch.device, on_lost: Callable[[EngineError], None]) -> None:
        """`on_lost` is called from another thread, unless the group is closing."""
        self.rank, self.size = meeting.place.rank, meeting.place.size
        self.report: Callable[[], Any] = dict  # What this rank tells the others with each pulse.
        self._reports: list[Any] = []
        self._collective_seconds = 0.0  # Measured only on a CPU. It includes the wait for the slowest rank.
        self._meeting = meeting
        self._on_host = device.type == "cpu"
        self._device = device
        self._mailboxes = Mailboxes(meeting.place.mailboxes, self.rank) if meeting.place.mailboxes else None
        self.support = CaptureSupport(Support.NEVER if self._on_host else Support.ALWAYS, "the ranks' all-gather")
        self._closing = threading.Event()
        self._sending = threading.Lock()
        with self._noticing_loss():
            self._orders = Channel(meeting.gloo("orders", _FOR_EVER_SECONDS), self._raise_if_lost)
            self._data = meeting.gloo("data", _STEP_SECONDS) if self._on_host else meeting.nccl("data")
            pulse = Channel(meeting.gloo("pulse", _PULSE_LIMIT_SECONDS), lambda: None)
        self._pulse = threading.Thread(target=self._beat, args=(pulse, on_lost), name="surefoot-pulse", daemon=True)
        self._pulse.start()

    def all_gather(self, own: Tensor, whole: Tensor, share: Share, live: Tensor) -> None:
        began, ranges = time.perf_counter(), list(pairwise(share.bounds))
        widest = max(end - begin for begin, end in ranges)
        # A GPU sends the padding too, as only the device knows how many rows are live.
        # numpy copies on one thread, where torch would wake its own to spin against the kernels'.
        arrays: list[Any] = [each.numpy()[: int(live)] if self._on_host else each for each in (own, whole)]
        source, target = arrays
        rows_at_once = BOX_FLOATS // (math.prod(source.shape[1:-1]) * widest) if self._mailboxes else len(whole)
        for first in range(0, len(source), rows_at_once):
            rows = slice(first, first + rows_at_once)
            for part, (begin, end) in zip(self._exchange_rows(source[rows], widest), ranges, strict=True):
                target[rows, ..., begin:end] = part[..., : end - begin]
        self._collective_seconds += (time.perf_counter() - began) * self._on_host

    def exchange(self, value: Any) -> list[Any]:
        with self._noticing_loss():
            return self._orders.exchange(value)

    def send(self, order: bytes) -> None:
        with self._sending, self._noticing_loss():
            self._orders.send(order, _STEP_SECONDS)

    def receive(self) -> bytes | None:
        """None once rank 0 has closed."""
        with self._noticing_loss():
            if not self._closing.is_set() and (order := self._orders.receive()) != _STOP:
                return order
        self._closing.set()
        return None

    def reports(self) -> list[Any]:
        return [self._own_report(), *self._reports[1:]]

    def give_up(self, cause: str) -> EngineError:
        self.lost = self.lost or EngineError(f"The engine has stopped: {cause} Start it again, on every node.")
        return self.lost

    def tell_failure(self, message: str) -> None:
        """For rank 0 to pass on."""
        with contextlib.suppress(RuntimeError):
            self._meeting.store.set("failure", f"rank {self.rank}: {message}")
            self._meeting.store.check(["failure"])  # A write alone is not awaited.

    def close(self) -> None:
        """On rank 0."""
        if not self._closing.is_set():
            self._closing.set()
            with contextlib.suppress(EngineError):
                self.send(_STOP)
        self._pulse.join(_PULSE_LIMIT_SECONDS)

    def _exchange_rows(self, own: Any, widest: int) -> Any:
        if self._mailboxes:
            return self._mailboxes.exchange(own, widest, self._check_wait)
        parts = torch.empty(self.size + 1, *own.shape[:-1], widest, device=self._device)
        slots: Any = parts.numpy() if self._on_host else parts
        slots[-1][..., : own.shape[-1]] = own
        with self._noticing_loss():
            self._data._allgather_base(parts[:-1].view(-1), parts[-1].view(-1)).wait()
        return [slots[rank] for rank in range(self.size)]

    def _check_wait(self, seconds: float) -> None:
        self._raise_if_lost()
        if seconds > _STEP_SECONDS or self._closing.is_set():
            raise self._note_loss()

    def _own_report(self) -> dict[str, Any]:
        seconds = self._collective_seconds if self._on_host else None
        return {"rank": self.rank, **self.report(), "collective_seconds": seconds}

    def _beat(self, pulse: Channel, on_lost: Callable[[EngineError], None]) -> None:
        try:
            while not self._closing.is_set():
                self._reports = pulse.exchange(self._own_report())
                self._closing.wait(_PULSE_SECONDS)
        except RuntimeError:
            # In an orderly end, the order to stop is already on its way.
            if not self._closing.wait(_PULSE_SECONDS):
                on_lost(self._note_loss())
                if not self._on_host:
                    self._data.abort()

    @contextlib.contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        self._raise_if_lost()
        try:
            yield
        except RuntimeError as error:
            raise self._note_loss() from error

    def _note_loss(self) -> EngineError:
        if self.rank == 0 and self._meeting.store.check(["failure"]):
            return self.give_up(self._meeting.store.get("failure").decode())
        return self.give_up("a rank has died or cannot be reached.")

    def _raise_if_lost(self) -> None:
        if self.lost:
            raise self.lost
