"""Turns the hidden states of blocks into drafts: one pass of the head, then the tokens from left to right.

Each token goes through the target's sampler with the target's noise, so its penalties count the drafts before it.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from surefoot.backends.interface import Backend
from surefoot.config.graphs import GraphSettings
from surefoot.graphs.buffers import NO_SAMPLING, SLAB_ROWS, StepBuffers
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.key import Batch, GraphKey
from surefoot.graphs.limits import Capacity
from surefoot.graphs.program import Program
from surefoot.layers.step import Rows
from surefoot.models.dflash.model import BlockDrafterModel, BlockStates
from surefoot.ops import Ops
from surefoot.ops.input_batch import RequestTable, Samples
from surefoot.ops.needs import Breakable, Scratch
from surefoot.ops.spec_decode import DraftBlockLayout, DraftCursors
from surefoot.runner.io import DraftOrder
from surefoot.runner.model_program import build_step


@dataclass(frozen=True)
class ChoiceBuffers:
    """All but the layout hold one slab of blocks."""

    layout: DraftBlockLayout
    hidden: Tensor  # A row for each draft, as the next two have.
    logits: Tensor
    projected: Tensor
    features: Tensor  # A row for each block, as the rest have: a draft's hidden state, then its Markov embedding.
    markov_bias: Tensor
    spread_logits: Tensor
    confidence: Tensor
    samples: Samples

    @classmethod
    def allocate(cls, backend: Backend, capacity: Capacity, model: BlockDrafterModel) -> "ChoiceBuffers":
        def integers(*shape: int) -> Tensor:
            return backend.zeros(shape, torch.int32)

        def floats(*shape: int) -> Tensor:
            return backend.zeros(shape, torch.float32)

        config, requests = model.config, capacity.max_num_seqs
        blocks = min(requests, max(1, SLAB_ROWS // capacity.num_drafts))
        drafts, slabs = blocks * capacity.num_drafts, -(-requests // blocks)
        cursors = DraftCursors(integers(requests), integers(requests), integers(requests))
        return cls(
            layout=DraftBlockLayout(
                cursors, integers(requests * capacity.num_drafts), integers(slabs), integers(slabs)
            ),
            hidden=floats(drafts, config.decoder.hidden_size),
            logits=floats(drafts, config.draft_vocab_size),
            projected=floats(drafts, config.selector.rank if config.selector else 0),
            features=floats(blocks, config.decoder.hidden_size + config.markov_rank),
            markov_bias=floats(blocks, config.draft_vocab_size),
            spread_logits=floats(blocks, capacity.vocab_size),
            confidence=floats(blocks, 1),
            samples=Samples(integers(blocks), floats(blocks, 0), integers(blocks, 0)),
        )

    @property
    def slab_blocks(self) -> int:
        return len(self.features)


@dataclass(frozen=True)
class BlockChoice:
    model: BlockDrafterModel
    buffers: ChoiceBuffers
    ops: Ops
    table: RequestTable
    num_drafts: int
    with_confidence: bool

    def choose(self, states: BlockStates, layout: DraftBlockLayout, breakable: Breakable) -> None:
        blocks, slab_blocks = len(layout.cursors.request_rows), self.buffers.slab_blocks
        for slab, first in enumerate(range(0, blocks, slab_blocks)):
            end = min(blocks, first + slab_blocks)
            draft_rows = layout.draft_rows[first * self.num_drafts : end * self.num_drafts]
            self._run_head(states.for_head, draft_rows, layout.live_drafts[slab : slab + 1], breakable)
            live = layout.live_blocks[slab : slab + 1]
            for draft in range(self.num_drafts):
                rows = slice(draft, len(draft_rows), self.num_drafts)
                if self.with_confidence:
                    features = self.buffers.features[: end - first, : states.for_confidence.shape[1]]
                    self.ops.gather(states.for_confidence, draft_rows[rows], features, live)
                self._choose_one(rows, layout.cursors[first:end], live)

    def _run_head(self, block_hidden: Tensor, draft_rows: Tensor, live: Tensor, breakable: Breakable) -> None:
        model, config, rows = self.model, self.model.config, slice(len(draft_rows))
        hidden, logits = self.buffers.hidden[rows], self.buffers.logits[rows]
        self.ops.gather(block_hidden, draft_rows, hidden, live)
        model.lm_head(hidden, logits, Rows(self.ops, live, breakable))
        if config.logit_multiplier != 1 or config.logit_cap:
            self.ops.soft_cap(logits, config.logit_multiplier, config.logit_cap or 0, live)
        if model.selector:
            self.ops.linear(hidden, model.selector.hidden_projection, None, self.buffers.projected[rows], live)

    def _choose_one(self, rows: slice, cursors: DraftCursors, live: Tensor) -> None:
        """The same draft of every block in the slab."""
        model, buffers, ops = self.model, self.buffers, self.ops
        blocks, width = slice(len(cursors.request_rows)), model.config.decoder.hidden_size
        logits, features = buffers.logits[rows], buffers.features[blocks]
        if markov := model.markov_head:
            ops.embed(cursors.previous, markov.embedding, features[:, width:], live)
            ops.linear(features[:, width:], markov.projection, None, buffers.markov_bias[blocks], live)
            ops.add(buffers.markov_bias[blocks], logits, 1, logits, live)
        if model.draft_token_ids is not None:
            ops.scatter_logits(logits, model.draft_token_ids, logits := buffers.spread_logits[blocks], live)
        if selector := model.selector:
            codebooks = (selector.predecessors, selector.successors)
            ops.select_candidates(logits, buffers.projected[rows], cursors.previous, *codebooks, selector.top_k, live)
        confidence = None
        if self.with_confidence and (head := model.confidence_head):
            ops.linear(
                features[:, : head.projection.inputs], head.projection, head.bias, buffers.confidence[blocks], live
            )
            confidence = buffers.confidence[blocks, 0]
        samples = buffers.samples[blocks]
        ops.sample(logits, self.table, cursors.request_rows, cursors.positions, samples, live)
        ops.extend_drafts(self.table, cursors, samples.token_ids, confidence, live)


class BlockDrafter:
    """Its steps have the keys of the target's, whose tokens it writes into its own cache as context.

    Rejected rows are written too. The block, and then the next step's context, overwrite them before any is read.
    """

    def __init__(
        self,
        model: BlockDrafterModel,
        target: Program,
        aux_hidden_states: Scratch,
        settings: GraphSettings,
        shares_out: bool,
    ) -> None:
        """With `shares_out`, the drafts that were ordered go to the requests that the confidence head favours."""
        backend, capacity, requests = target.buffers.backend, target.buffers.capacity, target.buffers.requests
        self.lookahead = model.block_rows
        self._model = model
        self._target = target.buffers
        self._aux_hidden_states = aux_hidden_states
        choice_buffers = ChoiceBuffers.allocate(backend, capacity, model)
        self._choice = BlockChoice(
            model, choice_buffers, backend.ops, requests.drafting_table, capacity.num_drafts, shares_out
        )

        shapes = replace(target.shapes, live_lens=range(model.block_rows, model.block_rows + 1), max_loras=0)
        rows = replace(
            shapes, max_num_batched_tokens=max(shapes.max_num_batched_tokens, shapes.max_num_seqs * model.block_rows)
        )
        buffers = StepBuffers.allocate(backend, capacity, rows, requests, model.needs, NO_SAMPLING, model.dtype)
        program = Program(
            replace(buffers, extra=choice_buffers),
            (self._step,),
            shapes,
            min(model.needs.supports),
            upstream=target,
            lookahead=self.lookahead,
        )
        self.graphs = GraphRunner("drafter", program, settings)

    def propose(self, batch: Batch, order: DraftOrder) -> None:
        # With no slots, a request gets its context written and no block. The taps will not be there to do it later.
        limits = np.where(order.drafting, batch.slot_limits, 0)
        self.graphs.run(replace(batch, slot_limits=limits, draft_budget=order.num_drafts * int(order.drafting.sum())))

    def _step(self, buffers: StepBuffers, key: GraphKey, breakable: Breakable) -> None:
        ops, table, choice = buffers.backend.ops, buffers.requests.table, self._choice
        context = build_step(buffers, self._target.layout_for(key), key, breakable)
        self._model.write_context(self._target.scratch[self._aux_hidden_states][: key.tokens], context)

        block_key = GraphKey(key.requests * self.lookahead, key.requests, self.lookahead)
        step = build_step(buffers, buffers.layout_for(block_key), block_key, breakable)
        whole = choice.buffers.layout
        blocks = replace(
            whole,
            cursors=whole.cursors[: key.requests],
            draft_rows=whole.draft_rows[: key.requests * choice.num_drafts],
        )
        mask_token = self._model.config.mask_token_id
        ops.prepare_draft_blocks(
            table, step.layout, blocks, buffers.capacity.block_size, mask_token, choice.buffers.slab_blocks
        )
        choice.choose(self._model.forward(step), blocks, breakable)
        if choice.with_confidence:
            ops.share_drafts(table, step.layout.request_rows, buffers.draft_budget)
