"""Drafts with a smaller model of the same vocabulary, which samples with the target's options and noise."""

from dataclasses import replace

import numpy as np

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.config.speculative import SpeculativeConfig
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.key import Batch
from surefoot.graphs.limits import Capacity, StepShapes
from surefoot.graphs.program import Program
from surefoot.models.decoder import Decoder
from surefoot.models.loader import ModelSource, Placement
from surefoot.runner.io import LEFT_OUT, Drafter, DraftOrder
from surefoot.runner.model_program import draft_model_program
from surefoot.spec_decode.costs import DrafterCost
from surefoot.spec_decode.drafter import (
    CatchUp,
    DrafterSpec,
    DrafterTraits,
    Target,
    num_drafts_of,
    require_same_tokens,
)

# After a verification it lacks the target's new token and, if every draft was accepted, its own last draft.
CATCH_UP_LEN = 2


class DraftModelSpec(DrafterSpec):
    weights: ModelSource

    def __init__(self, config: SpeculativeConfig, checkpoint: Checkpoint | None, target: Target) -> None:
        super().__init__(config, checkpoint, target)
        assert checkpoint is not None
        self.weights = ModelSource(checkpoint, target.dtype, config.quantization)
        self.num_drafts = num_drafts_of(config)
        require_same_tokens(checkpoint, target, needs_tokenizer=True)
        # With the same tokens, the sizes differ only in padding.
        self.weights.resize_vocabulary(target.source.config.vocab_size)
        self.model_config = self.weights.config
        self.weight_bytes = self.weights.weight_bytes
        self._target = target.source

    def load(self, placement: Placement, target: Decoder) -> Decoder:
        self._model = self.weights.load(placement, self.config.attention_backend)
        self.weight_bytes = self.weights.weight_bytes
        self.cost = DrafterCost(self.weight_bytes / self._target.weight_bytes)
        return self._model

    def allocate(self, target: Program) -> Program:
        return draft_model_program(self._model, target.buffers, _step_shapes(target.buffers.capacity))

    def build(self, graphs: GraphRunner) -> Drafter:
        return DraftModelDrafter(graphs)

    def traits(self, capacity: Capacity) -> DrafterTraits:
        tokens = _step_shapes(capacity).max_num_batched_tokens
        return DrafterTraits(CatchUp(CATCH_UP_LEN, tokens, has_state=bool(self._model.needs.states)))


def _step_shapes(capacity: Capacity) -> StepShapes:
    # Its first pass covers the target's tokens, and the one that the target sampled for each request.
    tokens = capacity.max_num_batched_tokens + capacity.max_num_seqs
    decode_lens = (1, CATCH_UP_LEN) if capacity.num_drafts > 1 else (CATCH_UP_LEN,)
    return StepShapes(tokens, capacity.max_num_seqs, decode_lens, live_lens=range(1, CATCH_UP_LEN + 1))


class DraftModelDrafter:
    def __init__(self, graphs: GraphRunner) -> None:
        self.graphs = graphs
        self.lookahead = graphs.buffers.capacity.num_drafts

    def propose(self, batch: Batch, order: DraftOrder) -> None:
        if (lengths := order.catch_up) is None:
            lengths = np.where(batch.prefill, batch.planned_lens + batch.samples, CATCH_UP_LEN)
            self.graphs.run(replace(batch, planned_lens=lengths))
        elif (included := lengths != LEFT_OUT).any():
            # With no slots a request computes nothing, and the step keeps the key of an ordinary one.
            limits = np.where(lengths > 0, batch.slot_limits, 0)
            planned = np.maximum(lengths, CATCH_UP_LEN)
            self.graphs.run(Batch(batch.rows, planned, limits, lengths > CATCH_UP_LEN, batch.samples).only(included))
        if len(drafting := batch.decoding(order.drafting)):
            for _ in range(order.num_drafts - 1):
                self.graphs.run(drafting)
