"""The ops that look rows up: by token id, by index, or from the cache of multimodal embeddings."""

from typing import Protocol

from torch import Tensor

from surefoot.ops.input_batch import InputBatch, request_spans
from surefoot.ops.paged_attention import KVCache, write_slots
from surefoot.quantization.weight import Weight


class EmbeddingOps(Protocol):
    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None:
        out[: int(live)] = table.dequantize(token_ids[: int(live)])

    def gather(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
        out[: int(live)] = source[indices[: int(live)]]

    def store_mm_embeddings(self, embeddings: Tensor, slots: Tensor, cache: KVCache) -> None:
        """Writes each row to its slot of a cache that has only keys, unless that is NO_SLOT."""
        write_slots(cache, slots, embeddings[:, None])

    def merge_mm_embeddings(
        self, cache: KVCache, step: InputBatch, mm_ends: Tensor, placeholder: int, out: Tensor, add: bool = False
    ) -> None:
        """Replaces the embedding of each `placeholder` token by what its slot holds, or with `add` adds that.

        From its request's `mm_ends` on it is a token like any other: a reply or a prompt of ids may have it too.
        """
        for row, tokens in request_spans(step):
            for token in tokens:
                if step.positions[token] < mm_ends[row] and step.token_ids[token] == placeholder:
                    held = cache.keys[divmod(int(step.slots[token]), cache.keys.shape[1])][0]
                    out[token] = out[token] + held if add else held
