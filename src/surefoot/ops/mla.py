"""Latent attention, whose cache holds one short vector for each token."""

from typing import Protocol

from torch import Tensor

from surefoot.ops.input_batch import InputBatch
from surefoot.ops.paged_attention import KVCache


class LatentOps(Protocol):
    def mla_rope_cache(
        self,
        queries: Tensor,
        entries: Tensor,
        rope_table: Tensor | None,
        pairs: bool,
        cache: KVCache,
        step: InputBatch,
    ) -> None:
        """Rotates [tokens, heads, width] and the end of each entry in place, and writes the entries to their slots.

        It rotates adjacent `pairs`, or else the two halves. Without a table it only writes.
        """

    def mla_attention(
        self,
        folded: Tensor,
        rotated: Tensor,
        cache: KVCache,
        step: InputBatch,
        block_table: Tensor,
        scale: float,
        out: Tensor,
    ) -> None:
        """Causal. A head's query is its `folded` and its `rotated` part, and `out` is shaped as `folded` is."""
