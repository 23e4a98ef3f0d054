"""A decoder's step in two stages: the forward pass, then sampling."""

from dataclasses import dataclass

from surefoot.backends.interface import Backend
from surefoot.backends.request_rows import RequestRows
from surefoot.backends.support import Breakable
from surefoot.graphs.buffers import SLAB_ROWS, SamplingNeeds, StepBuffers
from surefoot.graphs.key import GraphKey
from surefoot.graphs.limits import Capacity, StepShapes
from surefoot.graphs.program import Program
from surefoot.layers.step import Step
from surefoot.models.decoder import Decoder


@dataclass(frozen=True)
class _Stages:
    model: Decoder
    is_target: bool

    def forward(self, buffers: StepBuffers, key: GraphKey, breakable: Breakable) -> None:
        ops, table, layout = buffers.backend.ops, buffers.requests.table, buffers.layout_for(key)
        ops.prepare(table, layout, buffers.capacity.block_size, SLAB_ROWS, self.is_target)
        step = Step(ops, layout, table.block_table, buffers.caches, buffers.scratch_for(key), breakable)
        self.model.forward(self.model.embed(step), step)

    def sample(self, buffers: StepBuffers, key: GraphKey, _: Breakable) -> None:
        ops, table, layout = buffers.backend.ops, buffers.requests.table, buffers.layout_for(key)
        logit_rows = buffers.logit_rows(key)
        for slab, first in enumerate(range(0, logit_rows, SLAB_ROWS)):
            size = min(SLAB_ROWS, logit_rows - first)
            rows, live = slice(first, first + size), layout.live_logits[slab : slab + 1]
            hidden, logits = buffers.slab_hidden[:size], buffers.slab_logits[:size]
            ops.gather(buffers.scratch[self.model.output], layout.logit_tokens[rows], hidden, live)
            ops.linear(hidden, self.model.lm_head, None, logits, live)
            requests, positions = layout.logit_requests[rows], layout.logit_positions[rows]
            ops.sample(logits, table, requests, positions, buffers.samples[rows], live)
        if self.is_target:
            ops.accept(table, layout, buffers.samples.token_ids, buffers.outcomes[: key.requests])
        else:
            ops.append_draft(table, layout, buffers.samples.token_ids)


@dataclass(frozen=True)
class ModelPrograms:
    """Makes the programs of a target and a draft model, which share the request table and its block tables."""

    backend: Backend
    capacity: Capacity
    requests: RequestRows

    def target(self, model: Decoder, max_logprobs: int) -> Program:
        verified = 1 + self.capacity.num_drafts
        shapes = StepShapes(self.capacity.max_tokens, self.capacity.max_requests, (verified,), range(1, verified + 1))
        sampling = SamplingNeeds(verified, model.config.hidden_size, 1 + max_logprobs)
        return self._program(_Stages(model, is_target=True), shapes, sampling)

    def drafter(self, model: Decoder, shapes: StepShapes) -> Program:
        return self._program(_Stages(model, is_target=False), shapes, SamplingNeeds(1, model.config.hidden_size, 0))

    def _program(self, stages: _Stages, shapes: StepShapes, sampling: SamplingNeeds) -> Program:
        needs, dtype = stages.model.needs, stages.model.dtype
        buffers = StepBuffers.allocate(self.backend, self.capacity, shapes, self.requests, needs, sampling, dtype)
        return Program(buffers, (stages.forward, stages.sample), shapes, min(needs.supports), stages.is_target)
