"""Encodes multimodal features, a few slices before each step, and stores their embeddings in their KV cache slots."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.backends.interface import Backend
from surefoot.graphs.capture import queued_on
from surefoot.layers.encoder import Encoder, EncoderBuffers, Slices
from surefoot.ops.input_batch import NO_SLOT
from surefoot.ops.lora import NO_LORA
from surefoot.ops.paged_attention import KVCache
from surefoot.runner.io import EncoderInput


class EncoderRunner:
    """A slice is a few large ops, which the host queues long before they can run, so it has no graphs.

    Every feature goes alone through the same buffers. Its bits and the memory are the same whatever else runs.
    """

    def __init__(self, encoder: Encoder, backend: Backend, cache_rows: int, takes_loras: bool) -> None:
        """`cache_rows` is the size of the encoder cache, which `EncoderCacheManager` hands out."""
        self._buffers = buffers = EncoderBuffers(backend, encoder.dtype, queued_on(backend))
        self._encoder = encoder
        self._backend = backend
        self._takes_loras = takes_loras
        self._program = encoder.allocate(buffers)
        self._embeddings = [buffers.zeros(cache_rows, encoder.hidden_size) for _ in encoder.caches]
        self._slots = buffers.integers([NO_SLOT] * encoder.most_tokens)
        self._slices: Slices = iter(())
        self._done = 0  # Of the work of those.
        self._encoded = self._reused = self._steps = 0
        self.buffer_bytes = buffers.bytes

    def attach(self, kv_caches: Sequence[KVCache]) -> None:
        """The model's KV caches are sized from the memory that these buffers leave, so they come later."""
        self._caches = [kv_caches[index] for index in self._encoder.caches]
        self._backend.warm_up(self._warm_up)

    def launch(self, given: EncoderInput) -> None:
        if given.data is not None:
            self._buffers.has_lora = self._takes_loras and given.lora != NO_LORA
            self._backend.upload(self._buffers.lora_slot, np.array([given.lora], np.int32))
            outs = [each[given.rows.start : given.rows.stop] for each in self._embeddings]
            self._slices, self._done = self._program(given.data, outs), 0
        if given.progress is None:
            self._reused += 1
        else:
            self._advance(given.progress, self._encoder.work(len(given.rows)))
        if given.slots is not None:
            self._backend.upload(self._slots[: len(given.slots)], given.slots)
            self._store(given.rows)

    def report(self) -> dict[str, Any]:
        unit = self._encoder.unit
        counts = {unit: self._encoded, f"reused_{unit}": self._reused, "steps": self._steps}
        return {"graphs": 0, **counts, "buffer_bytes": self.buffer_bytes}

    def _advance(self, progress: float, work: int) -> None:
        self._steps += 1
        if progress == 1:
            deque(self._slices, maxlen=0)
            self._encoded += 1
        while progress < 1 and self._done < progress * work:
            self._done += next(self._slices, work)

    def _store(self, rows: range) -> None:
        for embeddings, cache in zip(self._embeddings, self._caches, strict=True):
            self._backend.ops.store_mm_embeddings(embeddings[rows.start : rows.stop], self._slots[: len(rows)], cache)

    def _warm_up(self) -> None:
        data, tokens = self._encoder.blank()
        deque(self._program(data, [each[:tokens] for each in self._embeddings]), maxlen=0)
        self._store(range(tokens))
