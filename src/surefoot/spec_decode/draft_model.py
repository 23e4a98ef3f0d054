"""Drafts with a smaller model of the same vocabulary, which samples with the target's options and noise."""

from dataclasses import replace

import numpy as np

from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.key import Batch
from surefoot.graphs.limits import Capacity, StepShapes
from surefoot.runner.io import LEFT_OUT, DraftOrder

# After a verification it lacks the target's new token and, if every draft was accepted, its own last draft.
CATCH_UP_LEN = 2


def draft_model_shapes(capacity: Capacity) -> StepShapes:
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
