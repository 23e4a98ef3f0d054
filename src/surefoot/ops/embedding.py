"""The way of audio's embeddings into their cache slots, and from there into a step."""

from typing import Protocol

from torch import Tensor

from surefoot.ops.input_batch import InputBatch
from surefoot.ops.paged_attention import KVCache


class AudioOps(Protocol):
    def store_mm_embeddings(self, embeddings: Tensor, slots: Tensor, cache: KVCache) -> None:
        """Writes each row to its slot of a latent cache, unless that is NO_SLOT."""

    def merge_mm_embeddings(
        self, cache: KVCache, step: InputBatch, audio_ends: Tensor, audio_token: int, out: Tensor
    ) -> None:
        """Replaces the embedding of each `audio_token` by what its slot holds.

        From its request's `audio_ends` on it is a token like any other: a reply or a prompt of ids may have it too.
        """
