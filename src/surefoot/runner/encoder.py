"""Encodes multimodal features into their KV cache slots, ahead of the step that first reads them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from surefoot.backends.interface import Backend
from surefoot.graphs.capture import queued_on
from surefoot.layers.encoder import Encoder, EncoderBuffers
from surefoot.ops.input_batch import NO_SLOT
from surefoot.ops.paged_attention import KVCache
from surefoot.runner.io import EncoderInput

# A prefix hit ends at a block's edge, so a second question about the same media usually lacks the end of its last
# feature. The embeddings of so many are kept for that.
_RECENT_FEATURES = 8


class EncoderRunner:
    """A feature is a few hundred large ops, which the host queues long before they can run, so it has no graphs.

    Every feature goes alone through the same buffers. Its bits and the memory are the same whatever else runs.
    """

    def __init__(self, encoder: Encoder, backend: Backend) -> None:
        buffers = EncoderBuffers(backend, encoder.dtype, queued_on(backend))
        self._encoder = encoder
        self._backend = backend
        self._program = encoder.allocate(buffers)
        self._embeddings = [buffers.zeros(encoder.num_tokens, encoder.hidden_size) for _ in range(_RECENT_FEATURES)]
        self._slots = buffers.integers([NO_SLOT] * encoder.num_tokens)
        self._encoded = self._reused = 0
        self.buffer_bytes = buffers.bytes
        self.forget()

    def attach(self, kv_caches: Sequence[KVCache]) -> None:
        """The model's KV caches are sized from the memory that these buffers leave, so they come later."""
        self._cache = kv_caches[self._encoder.cache]
        self._backend.warm_up(self._warm_up)

    def launch(self, feature: EncoderInput) -> None:
        if (embeddings := self._recent.pop(feature.key, None)) is not None:
            self._reused += 1
        else:
            embeddings = self._recent.pop(next(iter(self._recent)))
            self._backend.upload(self._program.inputs, feature.data)
            self._program.run(embeddings)
            self._encoded += 1
        self._recent[feature.key or object()] = embeddings
        self._backend.upload(self._slots, feature.slots)
        self._backend.ops.store_mm_embeddings(embeddings, self._slots, self._cache)

    def forget(self) -> None:
        """For when what was queued may not have run."""
        self._recent: dict[object, Tensor] = {object(): each for each in self._embeddings}  # The oldest first.

    def report(self) -> dict[str, Any]:
        return {
            "graphs": 0,
            "windows": self._encoded,
            "reused_windows": self._reused,
            "buffer_bytes": self.buffer_bytes,
        }

    def _warm_up(self) -> None:
        self._program.run(self._embeddings[0])
        self._backend.ops.store_mm_embeddings(self._embeddings[0], self._slots, self._cache)
