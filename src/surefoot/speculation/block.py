"""DFlash, DFlash2 and DSpark: a whole block of drafts in one pass, from the target's hidden states."""

from dataclasses import replace

import numpy as np

from surefoot.config.graphs import GraphSettings
from surefoot.graphs.batch import Batch
from surefoot.graphs.buffers import NO_SAMPLING, StepBuffers
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.key import GraphKey
from surefoot.graphs.program import Program
from surefoot.layers.step import Step
from surefoot.models.block_drafter import BlockDrafterModel
from surefoot.ops.needs import Breakable, Scratch
from surefoot.speculation.block_choice import BlockChoice, ChoiceBuffers
from surefoot.speculation.drafter import DraftOrder


class BlockDrafter:
    """Its steps have the keys of the target's, whose tokens it writes into its own cache as context.

    Rejected rows are written too. The block, and then the next step's context, overwrite them before any is read.
    """

    def __init__(
        self, model: BlockDrafterModel, target: Program, taps: Scratch, settings: GraphSettings, shares_out: bool
    ) -> None:
        """With `shares_out`, the drafts that were ordered go to the requests that the confidence head favours."""
        backend, capacity, requests = target.buffers.backend, target.buffers.capacity, target.buffers.requests
        self.lookahead = model.block_rows
        self._model = model
        self._target = target.buffers
        self._taps = taps
        choice_buffers = ChoiceBuffers.allocate(backend, capacity, model)
        self._choice = BlockChoice(
            model, choice_buffers, backend.ops, requests.drafting_table, capacity.num_drafts, shares_out
        )

        shapes = replace(target.shapes, live_lens=range(model.block_rows, model.block_rows + 1), max_adapters=0)
        rows = replace(shapes, max_tokens=max(shapes.max_tokens, shapes.max_requests * model.block_rows))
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
        context = Step(
            ops,
            self._target.layout_for(key),
            table.block_table,
            buffers.caches,
            buffers.scratch_for(key),
            breakable,
            buffers.states,
        )
        self._model.write_context(self._target.scratch[self._taps][: key.tokens], context)

        block_key = GraphKey(key.requests * self.lookahead, key.requests, self.lookahead)
        step = replace(context, layout=buffers.layout_for(block_key), scratch=buffers.scratch_for(block_key))
        whole = choice.buffers.layout
        blocks = replace(
            whole,
            cursors=whole.cursors[: key.requests],
            draft_rows=whole.draft_rows[: key.requests * choice.num_drafts],
        )
        mask_token = self._model.config.mask_token_id
        ops.prepare_blocks(
            table, step.layout, blocks, buffers.capacity.block_size, mask_token, choice.buffers.slab_blocks
        )
        choice.choose(self._model.forward(step), blocks, breakable)
        if choice.with_confidence:
            ops.share_drafts(table, step.layout.request_rows, buffers.draft_budget)
