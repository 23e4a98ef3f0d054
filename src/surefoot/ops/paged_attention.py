"""Attention over the paged cache."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from surefoot.ops.input_batch import InputBatch


class AttentionMask(NamedTuple):
    causal: bool  # If not, a query sees up to the last token of its request in this step.
    window: int | None  # A query sees only the keys less than this far from it.


CAUSAL = AttentionMask(causal=True, window=None)


class RelativeBias(NamedTuple):
    """Adds to each score its head's state dotted with the profiles at the key's distance. Both are float32.

    Past `log_floor`, the sum is then multiplied by 1 + log_alpha * ln((the query's position + 1) / log_floor).
    """

    states: Tensor  # [tokens, query heads * rank]
    profiles: Tensor  # [rank, extent]. The last column is for the query's own key. Keys that have none get no bias.
    log_floor: float = 1.0
    log_alpha: float = 0.0


@dataclass(frozen=True)
class KVCacheSpec:
    """What an attention layer keeps for each token."""

    heads: int
    head_dim: int
    latent: bool = False  # Whether the start of a key is also its value, so that the values have no columns.
    tokens_per_entry: int = 1  # An entry that stands for several tokens lies in the block of the last of them.

    def entries(self, block_size: int) -> int:
        """In each block."""
        return -(-block_size // self.tokens_per_entry)

    @property
    def elements(self) -> int:
        return self.heads * self.head_dim * (1 if self.latent else 2)


@dataclass(frozen=True)
class KVCache:
    """Both are [blocks, block_size, heads, head_dim] in the model's dtype, with strides of the backend's choice."""

    keys: Tensor
    values: Tensor


class AttentionOps(Protocol):
    def rope_cache(self, qkv: Tensor, rope_table: Tensor | None, cache: KVCache, step: InputBatch) -> None:
        """Rotates queries and keys in place, and writes keys and values to their slots.

        A table narrower than a head rotates only the start of it. Without one, nothing is rotated.
        """

    def paged_attention(
        self,
        queries: Tensor,
        cache: KVCache,
        step: InputBatch,
        block_table: Tensor,
        scale: float,
        mask: AttentionMask,
        out: Tensor,
        bias: RelativeBias | None = None,
    ) -> None:
        """Every key comes from the cache, this step's too."""
