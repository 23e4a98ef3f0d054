"""What a `GraphRunner` captures. It may be a model's step or a drafter's; the runner cannot tell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from surefoot.graphs.buffers import StepBuffers
from surefoot.graphs.capture import run_in_place
from surefoot.graphs.key import Batch, GraphKey
from surefoot.graphs.limits import StepShapes
from surefoot.ops.needs import Breakable, CaptureSupport

Stage = Callable[[StepBuffers, GraphKey, Breakable], None]


@dataclass(frozen=True)
class Program:
    buffers: StepBuffers
    # Each is captured and replayed on its own, so the host can write a buffer between two of them.
    stages: Sequence[Stage]
    shapes: StepShapes
    weakest: CaptureSupport
    verifies: bool = False  # Whether a decode's further tokens are drafts, rather than history to catch up on.
    upstream: "Program | None" = None  # Runs on the same batch just before, and leaves buffers for this to read.
    lookahead: int = 0  # The tokens that it runs for each request, beyond those of the batch.

    def run_eagerly(self, batch: Batch, key: GraphKey, between_stages: Callable[[], None] | None = None) -> None:
        self.buffers.fill(batch, key)
        for index, stage in enumerate(self.stages):
            if index and between_stages:
                between_stages()
            self.buffers.backend.run_eagerly(partial(stage, self.buffers, key, run_in_place))
