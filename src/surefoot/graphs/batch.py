"""The requests of one step, as the host plans them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Entry(NamedTuple):
    row: int
    planned_len: int
    slot_limit: int
    prefill: bool
    samples: bool


@dataclass(frozen=True)
class Batch:
    """A flat array for each field of `Entry`."""

    rows: NDArray[np.int32]
    planned_lens: NDArray[np.int32]
    slot_limits: NDArray[np.int32]
    prefill: NDArray[np.bool_]
    samples: NDArray[np.bool_]
    draft_budget: int = 0  # For a drafter that shares a total of drafts out among the requests.

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "Batch":
        rows, planned_lens, slot_limits, prefill, samples = np.array(entries, np.int32).reshape(-1, 5).T
        return cls(rows, planned_lens, slot_limits, prefill != 0, samples != 0)

    def __len__(self) -> int:
        return len(self.rows)

    def decoding(self, length: int) -> "Batch":
        """The requests that sample, each as a decode of `length` tokens."""
        rows = self.rows[self.samples]
        everyone = np.ones(len(rows), bool)
        return Batch(rows, np.full_like(rows, length), self.slot_limits[self.samples], ~everyone, everyone)
