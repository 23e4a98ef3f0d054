"""The all-gather of GPU ranks, on NCCL. torch calls RCCL by the same names."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from surefoot.backends.cuda.ops import TritonOps
from surefoot.errors import ConfigError
from surefoot.host.threads import in_daemon_thread

# Where torch keeps the random id of a group's first communicator. Nobody can join without it.
_ID_KEY = "0"
_CONNECT_SECONDS = 120
_POLL_SECONDS = 0.01
_BUFFER_FLOATS = 1 << 25  # For all ranks' rows of one exchange.
_NO_WATCHDOG = "TORCH_NCCL_BLOCKING_WAIT"


def open_group(store: c10d.Store, tp_rank: int, size: int) -> Any:
    """Without torch's watchdog, which sees no replayed collective, and kills the process for an error in another.

    With this variable torch starts none. Nothing then blocks either, as no all-gather is waited for.
    """
    if (kind := getattr(c10d, "ProcessGroupNCCL", None)) is None:
        raise ConfigError(f"torch {torch.__version__} is built without NCCL. Install a build with it, or use one rank.")
    before = os.environ.get(_NO_WATCHDOG)
    os.environ[_NO_WATCHDOG] = "1"
    try:
        return kind(store, tp_rank, size, kind.Options())
    finally:
        if before is None:
            del os.environ[_NO_WATCHDOG]
        else:
            os.environ[_NO_WATCHDOG] = before


class NcclCommunicator:
    def __init__(self, ops: TritonOps, device: torch.device, tp_rank: int, size: int) -> None:
        self._ops, self._device, self._tp_rank, self._size = ops, device, tp_rank, size
        self._store: Any = c10d.HashStore()  # This process's own: torch's TCP store would take any caller.
        self._group = open_group(self._store, tp_rank, size)
        self._in_stream_order = c10d.AllgatherOptions()
        self._in_stream_order.asyncOp = False
        # Exchanges run in order, so all share it. A graph would keep a tensor of each one's own alive.
        self._buffer = torch.empty(_BUFFER_FLOATS, dtype=torch.float32, device=device)
        self._bounds: dict[tuple[int, ...], Tensor] = {}
        self._aborting: Future[None] | None = None
        self._lock = threading.Lock()

    def connect(self, exchange: Callable[[Any], list[Any]], check: Callable[[], None]) -> None:
        """Now, so that NCCL's memory is not taken for free. It would wait for ever for a lost rank, hence a thread."""
        deadline = time.monotonic() + _CONNECT_SECONDS
        connected = in_daemon_thread(lambda: self._group.eager_connect_single_device(self._device))

        def wait_until(ready: Callable[[], bool]) -> None:
            while not (ready() or connected.done()):
                check()
                if time.monotonic() > deadline:
                    raise ConfigError(
                        f"NCCL did not connect the ranks within {_CONNECT_SECONDS} s. "
                        "Set NCCL_SOCKET_IFNAME to an interface that reaches every node; NCCL_DEBUG=INFO shows more."
                    )
                time.sleep(_POLL_SECONDS)
            if connected.done():
                connected.result()

        if self._tp_rank:
            self._store.set(_ID_KEY, bytes.fromhex(exchange(None)[0]))
        else:
            wait_until(lambda: self._store.check([_ID_KEY]))
            exchange(self._store.get(_ID_KEY).hex())
        wait_until(lambda: False)

    def all_gather(self, own: Tensor, whole: Tensor, bounds: tuple[int, ...], live: Tensor) -> None:
        """The padding is sent too, as only the device knows how many rows are live."""
        if bounds not in self._bounds:  # Never in a capture, which follows an eager run of its step.
            self._bounds[bounds] = torch.tensor(bounds, dtype=torch.int32, device=self._device)
        own, whole = (each[:, None] if each.dim() == 2 else each for each in (own, whole))
        slices, widest = whole.shape[1], max(end - begin for begin, end in pairwise(bounds))
        buffer, row_size = self._buffer.view(whole.dtype), self._size * slices * widest
        rows_at_once = len(buffer) // row_size
        for first in range(0, len(whole), rows_at_once):
            rows = own[first : first + rows_at_once]
            parts = buffer[: len(rows) * row_size].view(self._size, len(rows), slices, widest)
            parts[self._tp_rank, ..., : rows.shape[-1]] = rows
            self._group._allgather_base(parts.view(-1), parts[self._tp_rank].view(-1), self._in_stream_order)
            self._ops.unpack_gathered(parts, self._bounds[bounds], whole, first, live)

    def abort(self) -> Future[None]:
        """NCCL tells its kernels to end at once, but returns only when no graph holds one of them any more."""
        with self._lock:
            self._aborting = self._aborting or in_daemon_thread(self._group.abort)
            return self._aborting
