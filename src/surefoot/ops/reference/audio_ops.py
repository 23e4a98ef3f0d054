"""The ops that move the embeddings of audio."""

from torch import Tensor

from surefoot.ops.input_batch import NO_SLOT, InputBatch
from surefoot.ops.paged_attention import KVCache
from surefoot.ops.reference.attention_ops import request_spans


class AudioOps:
    def store_mm_embeddings(self, embeddings: Tensor, slots: Tensor, cache: KVCache) -> None:
        block_size, kept = cache.keys.shape[1], slots != NO_SLOT
        cache.keys[slots[kept] // block_size, slots[kept] % block_size, 0] = embeddings[kept].to(cache.keys.dtype)

    def merge_mm_embeddings(
        self, cache: KVCache, step: InputBatch, audio_ends: Tensor, audio_token: int, out: Tensor
    ) -> None:
        for row, tokens in request_spans(step):
            for token in tokens:
                if step.positions[token] < audio_ends[row] and step.token_ids[token] == audio_token:
                    out[token] = cache.keys[divmod(int(step.slots[token]), cache.keys.shape[1])][0]
