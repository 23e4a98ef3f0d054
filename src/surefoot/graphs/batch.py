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
    adapted: bool = False  # Whether any request has an adapter.

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "Batch":
        rows, planned_lens, slot_limits, prefill, samples = np.array(entries, np.int32).reshape(-1, 5).T
        return cls(rows, planned_lens, slot_limits, prefill != 0, samples != 0)

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, picked: NDArray[np.bool_]) -> "Batch":
        rows, planned_lens, slot_limits = self.rows[picked], self.planned_lens[picked], self.slot_limits[picked]
        return Batch(rows, planned_lens, slot_limits, self.prefill[picked], self.samples[picked])

    def decoding(self, picked: NDArray[np.bool_]) -> "Batch":
        """These requests, each as a decode of one token."""
        rows = self.rows[picked]
        everyone = np.ones(len(rows), bool)
        return Batch(rows, np.ones_like(rows), self.slot_limits[picked], ~everyone, everyone)
