"""What the runner asks of any drafter."""

from typing import Protocol

from surefoot.graphs.batch import Batch
from surefoot.graphs.graph_runner import GraphRunner


class Drafter(Protocol):
    """Writes drafts into the request table, behind each request's tokens. The host never sees them.

    A drafter's cache, if it has one, uses the target's block tables. It must cover every position that the target has
    computed, so that a prefix hit serves both.
    """

    graphs: GraphRunner
    lookahead: int  # The cache slots that it wants beyond the target's step.

    def propose(self, batch: Batch, num_drafts: int) -> None:
        """Queues its work behind the target's step on `batch`."""
