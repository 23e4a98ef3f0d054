"""What the encoder of any modality is to the decoder and the runner, and the buffers that it runs in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.backends.interface import Backend
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.lora import LoRARows
from surefoot.ops.needs import Breakable, Needs
from surefoot.ops.paged_attention import KVCache, KVCacheSpec

# Each item queues a slice of the work, and is that slice's multiply-adds. The counts are the same on every rank.
Slices = Iterator[int]
# From a feature's data to its embeddings: for each of the encoder's caches, a row for each of its tokens.
EncoderProgram = Callable[[NDArray[Any], Sequence[Tensor]], Slices]

_BLOCK_SIZE = 64


class EncoderBuffers:
    """Allocates, and counts the bytes. An encoder's rows are not a step's tokens, so it shares no step buffer."""

    def __init__(self, backend: Backend, dtype: torch.dtype, breakable: Breakable) -> None:
        self.bytes = 0
        self.backend = backend
        self.breakable = breakable
        self.lora_slot = self.integers([0])
        self.has_lora = False  # Whether the feature that is being encoded has the one in that slot.
        self._dtype = dtype

    def zeros(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self.bytes += rows * width * dtype.itemsize
        return self.backend.zeros((rows, width), dtype)

    def integers(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.backend.device)

    def kv_cache(self, spec: KVCacheSpec, rows: int) -> tuple[KVCache, Tensor]:
        """With the block table of one request, whose slots are its positions."""
        cache = self.backend.kv_cache(spec, blocks := -(-rows // _BLOCK_SIZE), _BLOCK_SIZE, self._dtype)
        self.bytes += cache.keys.nbytes + cache.values.nbytes
        return cache, self.integers([range(blocks)])


class Chunk(NamedTuple):
    rows: slice
    step: Step  # The prefill of one request that has just those rows. Nothing is sampled.

    @property
    def size(self) -> int:
        return len(self.step.batch.positions)


class Chunks:
    """Takes a feature's rows a few at a time, so that scratch stays small and a slice short. No bit depends on that."""

    def __init__(self, buffers: EncoderBuffers, most_rows: int, needs: Needs) -> None:
        self.size = size = min(most_rows, buffers.backend.step_tokens)
        self._buffers = buffers
        self._scratch = {scratch: buffers.zeros(size, scratch.width, scratch.dtype) for scratch in needs.scratch}
        self._order, self._zeros = buffers.integers(range(most_rows)), buffers.integers([0] * size)
        # For each length, that and its query starts. Triton would compile anew for each other alignment.
        self._lengths = buffers.integers([(length, 0, 0, 0, 0, length, 0, 0) for length in range(1 + size)])

    def of(self, rows: int, most: int | None = None) -> list[Chunk]:
        count = -(-rows // min(self.size, most or self.size))
        length = min(self.size, -(-rows // (16 * count)) * 16)
        return [self._chunk(*bounds) for bounds in pairwise([*range(0, rows, length), rows])]

    def _chunk(self, start: int, stop: int) -> Chunk:
        buffers, size = self._buffers, stop - start
        length, zeros, order = self._lengths[size, :1], self._zeros[:size], self._order[start:stop]
        batch = InputBatch(
            **dict.fromkeys(("request_rows", "computed"), zeros[:1]),
            **dict.fromkeys(("planned_lens", "slot_limits", "live_tokens"), length),
            **dict.fromkeys(("logit_tokens", "logit_requests", "logit_positions", "live_logits"), zeros[:0]),
            query_starts=self._lengths[size, 4:6],
            logit_starts=self._lengths[0, 4:6],
            token_ids=zeros,
            positions=order,
            slots=order,
        )
        scratch = {name: buffer[:size] for name, buffer in self._scratch.items()}
        lora_rows = LoRARows(zeros, buffers.lora_slot) if buffers.has_lora else None
        step = Step(buffers.backend.ops, batch, (), scratch, buffers.breakable, lora_rows=lora_rows)
        return Chunk(slice(start, stop), step)


def encoder_scope(scope: Scope) -> Scope:
    """With `needs` of its own, for `Chunks`. With 4 bits, a trained encoder's output is a third off."""
    return replace(scope.at_least_int8(), needs=Needs())


class Encoder(ABC):
    """From a feature to the decoder's embeddings, which are kept in caches of their own at their tokens' slots.

    They therefore last as long as those tokens' keys: across chunks and prefix hits, and for a drafter that lags.
    """

    unit: str  # What its features are called in the report.

    def __init__(self, scope: Scope, token_id: int, most_tokens: int, hidden_size: int, num_caches: int = 1) -> None:
        """A feature is at most `most_tokens` of `token_id` in the prompt. `hidden_size` is the decoder's."""
        self.token_id = token_id
        self.most_tokens = most_tokens
        self.hidden_size = hidden_size
        self.dtype = scope.dtype
        self.caches = [scope.cache(KVCacheSpec(1, hidden_size, latent=True)) for _ in range(num_caches)]

    @abstractmethod
    def allocate(self, buffers: EncoderBuffers) -> EncoderProgram: ...

    @abstractmethod
    def work(self, tokens: int) -> int:
        """The sum of the slices of a feature with so many."""

    @abstractmethod
    def blank(self) -> tuple[NDArray[Any], int]:
        """The data of a feature to warm up with, and its number of tokens."""

    def merge_embeddings(self, hidden: Tensor, step: Step, cache_index: int = 0) -> None:
        """The first cache replaces the embeddings of the tokens that stand for features. Any other is added."""
        cache, _, batch = step.kv_caches[self.caches[cache_index]]
        assert step.features is not None
        step.ops.merge_mm_embeddings(cache, batch, step.features.ends, self.token_id, hidden, cache_index > 0)
