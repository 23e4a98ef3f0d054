"""What the runner asks of any drafter."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from surefoot.graphs.batch import Batch
from surefoot.graphs.graph_runner import GraphRunner

# In `DraftOrder.catch_up`. With none to compute, a draft model only takes back the drafts that were rejected.
LEFT_OUT = -1


@dataclass(frozen=True)
class DraftOrder:
    """The drafts to make after a step, for the next one."""

    num_drafts: int
    drafting: NDArray[np.bool_]  # For each request of the batch, as is the next.
    catch_up: NDArray[np.int32] | None = None  # The most tokens for a draft model to compute, if it may fall behind.


class Drafter(Protocol):
    """Writes drafts into the request table, behind each request's tokens. The host need not see them.

    A drafter's cache, if it has one, uses the target's block tables. It covers every position that the target has
    computed, so that a prefix hit serves both, unless its orders have told it to fall behind.
    """

    graphs: GraphRunner
    lookahead: int  # The cache slots that it wants beyond the target's step.

    def propose(self, batch: Batch, order: DraftOrder) -> None:
        """Queues its work behind the target's step on `batch`."""
