"""What the scheduler asks of one step. It is all flat arrays, with no reference to a request's objects."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.backends.request_table import RowContents
from surefoot.graphs.batch import Batch
from surefoot.layers.adapters import Factors
from surefoot.speculation.drafter import DraftOrder


class Admission(NamedTuple):
    row: int
    computed: int  # Positions found in the prefix cache.
    drafter_computed: int
    contents: RowContents


class BlockGrant(NamedTuple):
    row: int
    first: int  # The place of the first of `blocks` in the row's table.
    blocks: NDArray[np.int32]


class StateCopy(NamedTuple):
    destination: int
    source: int


class ScoredSpan(NamedTuple):
    """Tokens of a prompt whose logits score the token after each."""

    row: int
    first_token: int  # In the step.
    first_position: int
    length: int


class AdapterLoad(NamedTuple):
    slot: int
    factors: Mapping[str, Factors]


class Encoding(NamedTuple):
    """A window of audio, and the cache slot of each of its tokens: NO_SLOT for those that a prefix hit has."""

    features: NDArray[np.float32]
    slots: NDArray[np.int32]
    key: str | None = None  # Windows with the same one may share their embeddings.


@dataclass(frozen=True)
class StepPlan:
    batch: Batch
    admissions: list[Admission]
    grants: list[BlockGrant]
    drafts: DraftOrder | None
    restores: list[StateCopy]  # From snapshots, before the step.
    saves: list[StateCopy]  # Into snapshots, after it and the drafter's.
    scored: list[ScoredSpan]  # One for each of the batch's first requests.
    adapter_loads: list[AdapterLoad]
    encodings: list[Encoding]
