"""Encodes windows of audio into their cache slots, ahead of the step that first reads them."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from surefoot.backends.interface import Backend
from surefoot.graphs.capture import Break
from surefoot.layers.audio_encoder import AudioEncoder
from surefoot.layers.step import KVCacheView, Rows, Step
from surefoot.ops.input_batch import NO_SLOT, InputBatch
from surefoot.ops.needs import Needs
from surefoot.ops.paged_attention import KVCache
from surefoot.runner.io import EncoderInput

_BLOCK_SIZE = 64
# A prefix hit ends at a block's edge, so a second question about a clip usually lacks the end of its last window.
_REMEMBERED_WINDOWS = 8


class AudioRunner:
    """A window is a few hundred large ops, which the host queues long before they can run, so it has no graphs.

    Every window goes alone through the same buffers. Its bits and the memory are the same whatever else runs.
    """

    def __init__(self, encoder: AudioEncoder, backend: Backend) -> None:
        self.config = config = encoder.config
        self.buffer_bytes = 0
        self._encoder = encoder
        self._backend = backend
        self._windows = self._reused = 0
        self._embeddings = [self._zeros(config.tokens, encoder.hidden_size) for _ in range(_REMEMBERED_WINDOWS)]
        self.forget()
        self._features = self._zeros(config.columns + 2, config.mel_bins)
        self._convolved = self._zeros(config.columns + 2, config.hidden_size)
        self._columns = Rows(backend.ops, self._integers([config.columns]), self._queue)
        self._frames = self._step_of(config.frames, encoder.tower.needs)
        self._tokens = self._step_of(config.tokens, encoder.projector.needs)
        self._slots = self._integers([NO_SLOT] * config.tokens)

    def attach(self, caches: Sequence[KVCache]) -> None:
        """The model's caches are sized from the memory that these buffers leave, so they come later."""
        self._cache = caches[self._encoder.cache]
        self._backend.warm_up(self._warm_up)

    def launch(self, encoding: EncoderInput) -> None:
        if (embeddings := self._recent.pop(encoding.key, None)) is not None:
            self._reused += 1
        else:
            embeddings = self._recent.pop(next(iter(self._recent)))
            self._backend.upload(self._features[1:-1], encoding.features)
            self._encode(embeddings)
            self._windows += 1
        self._recent[encoding.key or object()] = embeddings
        self._backend.upload(self._slots, encoding.slots)
        self._backend.ops.store_mm_embeddings(embeddings, self._slots, self._cache)

    def forget(self) -> None:
        """For when what was queued may not have run."""
        self._recent: dict[object, Tensor] = {object(): each for each in self._embeddings}  # The oldest first.

    def report(self) -> dict[str, Any]:
        return {
            "graphs": 0,
            "windows": self._windows,
            "reused_windows": self._reused,
            "buffer_bytes": self.buffer_bytes,
        }

    def _warm_up(self) -> None:
        self._encode(self._embeddings[0])
        self._backend.ops.store_mm_embeddings(self._embeddings[0], self._slots, self._cache)

    def _encode(self, out: Tensor) -> None:
        frames = self._encoder.tower(self._features, self._convolved, self._columns, self._frames)
        self._encoder.projector(frames, out, self._tokens)

    def _queue(self, layer: str, work: Callable[[], object]) -> None:
        self._backend.run_eagerly(Break(layer, work).run)

    def _step_of(self, rows: int, needs: Needs) -> Step:
        """Of one request that has all the rows, and the cache blocks in their order."""
        order, blocks = self._integers(list(range(rows))), -(-rows // _BLOCK_SIZE)
        layout = dict.fromkeys((field.name for field in fields(InputBatch)), self._integers([0]))
        layout |= {"query_starts": self._integers([0, rows]), "live_tokens": self._integers([rows])}
        layout |= {"positions": order, "slots": order}
        caches = [self._backend.kv_cache(spec, blocks, _BLOCK_SIZE, self._encoder.dtype) for spec in needs.caches]
        self.buffer_bytes += sum(cache.keys.nbytes + cache.values.nbytes for cache in caches)
        scratch = {scratch: self._zeros(rows, scratch.width) for scratch in needs.scratch}
        batch = InputBatch(**layout)
        views = [KVCacheView(cache, order[None, :blocks], batch) for cache in caches]
        return Step(self._backend.ops, batch, views, scratch, self._queue)

    def _zeros(self, rows: int, width: int) -> Tensor:
        self.buffer_bytes += 4 * rows * width
        return self._backend.zeros((rows, width), torch.float32)

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._backend.device)
