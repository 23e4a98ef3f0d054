"""Drafts by prompt lookup: what followed the last few tokens the previous time."""

import torch

from surefoot.config.graphs import GraphSettings
from surefoot.config.speculative import SpeculativeConfig
from surefoot.graphs.buffers import NO_SAMPLING, StepBuffers
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.key import Batch, GraphKey
from surefoot.graphs.limits import StepShapes
from surefoot.graphs.program import Program
from surefoot.ops.needs import Breakable, CaptureSupport, Needs, Support
from surefoot.runner.io import DraftOrder


class NgramDrafter:
    lookahead = 0

    def __init__(
        self, config: SpeculativeConfig, num_drafts: int, target: StepBuffers, settings: GraphSettings
    ) -> None:
        def look_up(buffers: StepBuffers, key: GraphKey, _: Breakable) -> None:
            rows = buffers.layout.request_rows[: key.requests]
            lengths = (config.prompt_lookup_min, config.prompt_lookup_max, num_drafts)
            buffers.backend.ops.ngram(buffers.requests.table, rows, *lengths)

        requests = target.capacity.max_num_seqs
        shapes = StepShapes(requests, requests, decode_lens=(1,), live_lens=range(1, 2), mixed=False)
        buffers = StepBuffers.allocate(
            target.backend, target.capacity, shapes, target.requests, Needs(), NO_SAMPLING, torch.float32
        )
        program = Program(buffers, (look_up,), shapes, CaptureSupport(Support.ALWAYS, "prompt lookup"))
        self.graphs = GraphRunner("drafter", program, settings)

    def propose(self, batch: Batch, order: DraftOrder) -> None:
        # A lookup costs the same for any number of drafts, and the target cuts them to what it verifies.
        if order.drafting.any():
            self.graphs.run(batch.decoding(order.drafting))
