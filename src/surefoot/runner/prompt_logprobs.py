"""Prompt logprobs: after a step, its prompt tokens go through the head and the sampler, as sampled rows do."""

from collections.abc import Sequence

import numpy as np
import torch

from surefoot.backends.interface import Download
from surefoot.graphs.buffers import StepBuffers
from surefoot.graphs.capture import queued_on
from surefoot.layers.step import Rows
from surefoot.models.decoder import Decoder
from surefoot.ops.lora import LoRARows
from surefoot.ops.sampler import Samples
from surefoot.runner.io import PromptLogprobsSpan


class PromptLogprobsRunner:
    """It is three ops a slab, queued only when a request asks for them, so it has no graphs."""

    def __init__(self, model: Decoder, buffers: StepBuffers) -> None:
        backend, rows = buffers.backend, len(buffers.slab_logits)
        columns = (rows, buffers.samples.logprobs.shape[1])
        self._model = model
        self._buffers = buffers
        # For each row: its token in the step, its request, and the position that it predicts. Then their number.
        self._inputs = backend.zeros((4, rows), torch.int32)
        self._samples = Samples(
            backend.zeros((rows,), torch.int32),
            backend.zeros(columns, torch.float32),
            backend.zeros(columns, torch.int32),
        )

    def launch(self, spans: Sequence[PromptLogprobsSpan]) -> list[Download]:
        """Queues the work behind the step. The downloads hold the spans' rows end to end."""
        rows = [
            (span.first_token + offset, span.row, span.first_position + offset + 1)
            for span in spans
            for offset in range(span.length)
        ]
        size = self._inputs.shape[1]
        return [self._launch_slab(rows[first : first + size]) for first in range(0, len(rows), size)]

    def _launch_slab(self, rows: list[tuple[int, int, int]]) -> Download:
        buffers, backend = self._buffers, self._buffers.backend
        inputs = np.zeros(self._inputs.shape, np.int32)
        inputs[:3, : len(rows)], inputs[3] = np.transpose(rows), len(rows)
        backend.upload(self._inputs, inputs)
        (tokens, requests, positions), live = self._inputs[:3], self._inputs[3, :1]
        backend.ops.gather(buffers.scratch[self._model.output], tokens, buffers.slab_hidden, live)
        lora_rows = LoRARows(requests, buffers.requests.lora_slots) if buffers.capacity.max_loras else None
        slab = Rows(backend.ops, live, queued_on(backend), lora_rows)
        self._model.lm_head(buffers.slab_hidden, buffers.slab_logits, slab)
        backend.ops.sample(
            buffers.slab_logits, buffers.requests.prompt_logprobs_table, requests, positions, self._samples, live
        )
        samples = self._samples[: len(rows)]
        return backend.download([samples.token_ids, samples.logprobs, samples.logprob_ids])
