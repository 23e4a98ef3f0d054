"""Attention over the paged cache."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from surefoot.backends.ops.requests import StepLayout


class AttentionMask(NamedTuple):
    causal: bool  # If not, a query sees up to the last token of its request in this step.
    window: int | None  # A query sees only the keys less than this far from it.


CAUSAL = AttentionMask(causal=True, window=None)


@dataclass(frozen=True)
class PagedCacheSpec:
    """What an attention layer keeps for each token."""

    heads: int
    head_dim: int
    latent: bool = False  # Whether the start of a key is also its value, so that the values have no columns.

    @property
    def elements(self) -> int:
        return self.heads * self.head_dim * (1 if self.latent else 2)


@dataclass(frozen=True)
class PagedCache:
    """Both are [blocks, block_size, heads, head_dim] in the model's dtype, with strides of the backend's choice."""

    keys: Tensor
    values: Tensor


class AttentionOps(Protocol):
    def rope_cache(self, qkv: Tensor, rope_table: Tensor, cache: PagedCache, step: StepLayout) -> None:
        """Rotates queries and keys in place, and writes keys and values to their slots.

        A table narrower than a head rotates only the start of it.
        """

    def attention(
        self,
        queries: Tensor,
        cache: PagedCache,
        step: StepLayout,
        block_table: Tensor,
        scale: float,
        mask: AttentionMask,
        out: Tensor,
    ) -> None:
        """Every key comes from the cache, this step's too."""
