"""Attention over a window of recent tokens and over summaries of all the rest, as DeepSeek-V4 has it.

What only recent tokens need lies in a ring for each request, a `State` of one part that is indexed by position. Ops
read this step's rows from the step and older ones from the ring, so `cache_window` comes after them.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from surefoot.ops.input_batch import InputBatch
from surefoot.ops.linear_attention import State
from surefoot.ops.paged_attention import KVCache


@dataclass(frozen=True)
class CompressedKVCache(KVCache):
    """A vector for each finished group of `ratio` tokens, in the block of the group's last token."""

    ratio: int
    block_size: int  # In tokens


class CompressedKV(NamedTuple):
    cache: CompressedKVCache
    block_table: Tensor


class Pooling(NamedTuple):
    """All float32. If `bias` is twice a summary's width, a group also pools the first halves of the one before."""

    bias: Tensor  # [ratio, width], on the gates
    norm: Tensor  # The weight of the summary's RMS norm
    epsilon: float
    rope_table: Tensor  # For the end of the summary, at the position of the group's first token


class Window(NamedTuple):
    entries: Tensor  # [tokens, width], float32: each token's key, which is also its value
    recent: State
    size: int
    causal: bool  # If not, a query sees all its request's tokens in this step, and `size` more before them.
    precision: torch.dtype  # To which a device may round the factors of its products


class SummaryOps(Protocol):
    def rotate_pairs(self, heads: Tensor, rope_table: Tensor, backwards: bool, step: InputBatch) -> None:
        """Rotates the adjacent pairs of [tokens, heads, width] in place."""

    def cache_window(self, rows: Tensor, recent: State, step: InputBatch) -> None:
        """Writes each request's last rows into its ring.

        It reads no further into `step` than the live tokens: a drafter gives it the target's, under a key of its own.
        """

    def compress_kv(
        self, inputs: Tensor, recent: State, pooling: Pooling, summaries: CompressedKV, step: InputBatch
    ) -> None:
        """Writes the summary of each group that ends in this step. A row of `inputs` is values, then their gates."""

    def indexer_topk(
        self, queries: Tensor, weights: Tensor, summaries: CompressedKV, step: InputBatch, picks: Tensor
    ) -> None:
        """Lists each token's best summaries, the oldest first. A score sums weight * relu(query . summary) by head."""

    def sparse_attention(
        self,
        queries: Tensor,
        window: Window,
        summaries: CompressedKV | None,
        picks: Tensor | None,
        sinks: Tensor,
        scale: float,
        step: InputBatch,
        out: Tensor,
    ) -> None:
        """One softmax over each head's sink, the window, and the picked summaries or, without `picks`, all of them."""
