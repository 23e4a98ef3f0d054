"""Copies between the host and the GPU that never make either wait for the other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SLOT_BYTES = 1 << 20
_SLOTS = 8
_ALIGNMENT = 16


@dataclass
class _Slot:
    memory: Tensor = field(default_factory=lambda: torch.empty(_SLOT_BYTES, dtype=torch.uint8, pin_memory=True))
    copied: torch.cuda.Event = field(default_factory=torch.cuda.Event)


class Staging:
    """A ring of pinned buffers.

    The GPU reads pinned memory when a copy runs, not when it is queued. A slot is therefore refilled only after an
    event behind its last copy, or one step would get the plan of the next.
    """

    def __init__(self) -> None:
        self._slots = [_Slot() for _ in range(_SLOTS)]
        self._used = 0

    def upload(self, destination: Tensor, values: NDArray[Any]) -> None:
        source = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if not destination.is_contiguous() or destination.nbytes != source.nbytes:
            raise ValueError("An upload needs a contiguous tensor of the size of its values.")
        # Not `view(-1)`: a lone element keeps its old stride, and then cannot be viewed as bytes.
        target = destination.as_strided((destination.numel(),), (1,)).view(torch.uint8)
        for start in range(0, len(source), _SLOT_BYTES):
            piece = source[start : start + _SLOT_BYTES]
            staged = self._take(len(piece))
            staged.numpy()[:] = piece
            target[start : start + len(piece)].copy_(staged, non_blocking=True)

    def _take(self, size: int) -> Tensor:
        if self._used + size > _SLOT_BYTES:
            self._slots[0].copied.record()
            self._slots.append(self._slots.pop(0))
            self._slots[0].copied.synchronize()
            self._used = 0
        start, self._used = self._used, self._used + size + -size % _ALIGNMENT
        return self._slots[0].memory[start : start + size]


class SideDownload:
    """Copies on a side stream, so that the next step starts without waiting for the bus."""

    def __init__(self, sources: Sequence[Tensor], side: torch.cuda.Stream) -> None:
        # The next step will overwrite the sources, so they are first copied in the main stream's order.
        snapshots = [source.clone() for source in sources]
        self._results = [torch.empty(source.shape, dtype=source.dtype, pin_memory=True) for source in sources]
        self._copied = torch.cuda.Event()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for result, snapshot in zip(self._results, snapshots, strict=True):
                result.copy_(snapshot, non_blocking=True)
                snapshot.record_stream(side)
            self._copied.record()

    def finished(self) -> bool:
        return bool(self._copied.query())

    def wait(self) -> list[NDArray[Any]]:
        self._copied.synchronize()
        return [result.numpy() for result in self._results]
