"""The requests of one step as the host plans them, and their key: the only thing that the host tells a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.ops.lookup import NO_LOOKUP, LookupOrder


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
    draft_budget: int = 0  # For a drafter that splits a total of drafts among the requests.
    lookup: LookupOrder = NO_LOOKUP  # For the target, whose step ends with that.
    has_lora: bool = False  # Whether any request has one.

    @classmethod
    def of(cls, entries: Sequence[Entry], lookup: LookupOrder = NO_LOOKUP) -> "Batch":
        rows, planned_lens, slot_limits, prefill, samples = np.array(entries, np.int32).reshape(-1, 5).T
        return cls(rows, planned_lens, slot_limits, prefill != 0, samples != 0, lookup=lookup)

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


@dataclass(frozen=True)
class GraphKey:
    tokens: int  # With padding, as `requests` is.
    requests: int
    query_len: int | None  # The tokens planned for every request of a decode step; None for a mixed one.
    loras: int = 0  # Padded too: none, or as many as there are slots.

    @classmethod
    def exact(cls, batch: Batch, max_loras: int = 0) -> "GraphKey":
        """A prompt chunk makes a step mixed, even if it has the length of the decodes beside it."""
        lens = batch.planned_lens.tolist()
        uniform = min(lens) == max(lens) and not batch.prefill.any()
        return cls(sum(lens), len(lens), lens[0] if uniform else None, max_loras * batch.has_lora)

    def __str__(self) -> str:
        lens = "mixed" if self.query_len is None else f"{self.query_len} each"
        return f"{self.tokens} tokens of {self.requests} requests ({lens})" + ", with LoRAs" * bool(self.loras)
