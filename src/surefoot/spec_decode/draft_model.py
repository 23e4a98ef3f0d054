"""Drafts with a smaller model of the same vocabulary, which samples with the target's options and noise."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.config.speculative import SpeculativeConfig
from surefoot.errors import CheckpointError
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
    require_same_tokens,
)

_log = logging.getLogger(__name__)

# After a verification it lacks the target's new token and, if every draft was accepted, its own last draft.
CATCH_UP_LEN = 2


class DraftModelSpec(DrafterSpec):
    weights: ModelSource

    def __init__(self, config: SpeculativeConfig, checkpoint: Checkpoint, target: Target) -> None:
        super().__init__(config, checkpoint, target)
        self.weights = ModelSource(checkpoint, target.dtype, config.quantization)
        self.num_drafts = config.num_drafts
        require_same_tokens(checkpoint, target, needs_tokenizer=True)
        # With the same tokens, the sizes differ only in padding.
        self.weights.resize_vocabulary(target.source.config.vocab_size)
        if not target.source.config.audio:
            self.weights.leave_out_audio_encoder()
        if target.source.config.vision and self.weights.has_vision_tower:
            self._add_vision_tower(target)
        self.model_config = self.weights.config
        self.weight_bytes = self.weights.weight_bytes

    def _add_vision_tower(self, target: Target) -> None:
        """Without one, it drafts from the text around an image."""
        assert target.source.config.vision is not None
        try:
            self.weights.add_vision_tower(target.source.config.vision.images)
        except CheckpointError as error:
            _log.warning("The drafter will not see images, which changes no reply. %s", error)

    def load(self, placement: Placement, target: Decoder) -> Decoder:
        self._model = self.weights.load(placement, self.config.attention_backend)
        self.weight_bytes = self.weights.weight_bytes
        self.cost = DrafterCost.of(self._model.needs, target.needs)
        return self._model

    def allocate(self, target: Program) -> Program:
        return draft_model_program(self._model, target.buffers, _step_shapes(target))

    def build(self, graphs: GraphRunner) -> Drafter:
        return DraftModelDrafter(graphs)

    def traits(self, capacity: Capacity) -> DrafterTraits:
        tokens = _most_tokens(capacity)
        return DrafterTraits(CatchUp(tokens, has_state=bool(self._model.needs.states)))


def _most_tokens(capacity: Capacity) -> int:
    """Its first pass covers the target's tokens, and the one that the target sampled for each request."""
    return capacity.max_num_batched_tokens + capacity.max_num_seqs


def _step_shapes(target: Program) -> StepShapes:
    capacity = target.buffers.capacity
    # If a lookup has drafted in its place, it lacks all that the target verified.
    longest = 2 + capacity.num_drafts if capacity.drafts_vary else CATCH_UP_LEN
    return StepShapes(
        _most_tokens(capacity),
        capacity.max_num_seqs,
        decode_lens=(1, longest) if capacity.num_drafts > 1 else (longest,),
        live_lens=range(1, longest + 1),
        spare_decode_lens=tuple(1 + length for length in target.shapes.spare_decode_lens),
    )


class DraftModelDrafter:
    def __init__(self, graphs: GraphRunner) -> None:
        self.graphs = graphs
        self.lookahead = graphs.buffers.capacity.num_drafts

    def propose(self, batch: Batch, order: DraftOrder, before_sampling: Callable[[], None] | None = None) -> None:
        usual = batch.planned_lens + batch.samples
        if (lengths := order.catch_up) is None:
            self.graphs.run(replace(batch, planned_lens=np.where(batch.prefill, usual, CATCH_UP_LEN)), before_sampling)
        elif (included := lengths != LEFT_OUT).any():
            # With no slots a request computes nothing, and the step keeps the key of an ordinary one.
            limits = np.where(lengths > 0, batch.slot_limits, 0)
            first = Batch(
                batch.rows, np.maximum(lengths, usual), limits, batch.prefill | (lengths > usual), batch.samples
            )
            self.graphs.run(first.only(included), before_sampling)
        if len(drafting := batch.decoding(order.drafting)):
            for _ in range(order.num_drafts - 1):
                self.graphs.run(drafting, before_sampling)
