"""Drafts by prompt lookup: what followed the last few tokens the previous time."""

from dataclasses import dataclass

import torch

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.config.speculative import SpeculativeConfig
from surefoot.graphs.buffers import NO_SAMPLING, StepBuffers
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.key import Batch, GraphKey
from surefoot.graphs.limits import Capacity, StepShapes
from surefoot.graphs.program import Program
from surefoot.ops.needs import Breakable, CaptureSupport, Needs, Support
from surefoot.runner.io import Drafter, DraftOrder
from surefoot.spec_decode.drafter import DrafterSpec, DrafterTraits, Target, num_drafts_of


class NgramSpec(DrafterSpec):
    def __init__(self, config: SpeculativeConfig, checkpoint: Checkpoint | None, target: Target) -> None:
        super().__init__(config, checkpoint, target)
        self.num_drafts = num_drafts_of(config)

    def allocate(self, target: Program) -> Program:
        backend, capacity, requests = target.buffers.backend, target.buffers.capacity, target.buffers.requests
        num_seqs = capacity.max_num_seqs
        shapes = StepShapes(num_seqs, num_seqs, decode_lens=(1,), live_lens=range(1, 2), mixed=False)
        buffers = StepBuffers.allocate(backend, capacity, shapes, requests, Needs(), NO_SAMPLING, torch.float32)
        return Program(buffers, (self._look_up,), shapes, CaptureSupport(Support.ALWAYS, "prompt lookup"))

    def build(self, graphs: GraphRunner) -> Drafter:
        return NgramDrafter(graphs)

    def traits(self, capacity: Capacity) -> DrafterTraits:
        return DrafterTraits(may_draft_fewer=True)

    def _look_up(self, buffers: StepBuffers, key: GraphKey, _: Breakable) -> None:
        rows = buffers.input_batch.request_rows[: key.requests]
        lengths = (self.config.prompt_lookup_min, self.config.prompt_lookup_max, self.num_drafts)
        buffers.backend.ops.ngram(buffers.requests.table, rows, *lengths)


@dataclass
class NgramDrafter:
    graphs: GraphRunner
    lookahead: int = 0

    def propose(self, batch: Batch, order: DraftOrder) -> None:
        # A lookup costs the same for any number of drafts, and the target cuts them to what it verifies.
        if order.drafting.any():
            self.graphs.run(batch.decoding(order.drafting))
