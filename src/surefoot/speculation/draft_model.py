"""Drafts with a smaller model of the same vocabulary, which samples with the target's options and noise."""

from dataclasses import replace

import numpy as np

from surefoot.graphs.batch import Batch
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.limits import Capacity, StepShapes

# After a verification it lacks the target's new token and, if every draft was accepted, its own last draft.
_CATCH_UP_LEN = 2


def draft_model_shapes(capacity: Capacity) -> StepShapes:
    # Its first pass covers the target's tokens, and the one that the target sampled for each request.
    tokens = capacity.max_tokens + capacity.max_requests
    decode_lens = (1, _CATCH_UP_LEN) if capacity.num_drafts > 1 else (_CATCH_UP_LEN,)
    return StepShapes(tokens, capacity.max_requests, decode_lens, live_lens=range(1, _CATCH_UP_LEN + 1))


class DraftModelDrafter:
    def __init__(self, graphs: GraphRunner) -> None:
        self.graphs = graphs
        self.lookahead = graphs.buffers.capacity.num_drafts

    def propose(self, batch: Batch, num_drafts: int) -> None:
        catch_up = np.where(batch.prefill, batch.planned_lens + batch.samples, _CATCH_UP_LEN)
        self.graphs.run(replace(batch, planned_lens=catch_up))
        if len(drafting := batch.decoding(1)):
            for _ in range(num_drafts - 1):
                self.graphs.run(drafting)
