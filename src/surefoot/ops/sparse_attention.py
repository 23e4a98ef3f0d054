"""DeepSeek-V4's attention: over a sliding window, and over compressed KV from which an indexer may choose.

What only recent tokens need lies in a ring for each request, a `State` of one part that is indexed by position. Ops
read this step's rows from the step and older ones from the ring, so `cache_window` comes after them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from surefoot.host.torch_threads import single_threaded
from surefoot.ops.input_batch import InputBatch, request_spans
from surefoot.ops.linear_attention import State
from surefoot.ops.paged_attention import KVCache, rotate


class CompressedKV(NamedTuple):
    """A vector for each finished group of `tokens_per_entry` tokens, in the block of the group's last token."""

    cache: KVCache
    block_table: Tensor


class Pooling(NamedTuple):
    """All float32. If `bias` is twice an entry's width, a group also pools the first halves of the one before."""

    bias: Tensor  # [ratio, width], on the gates
    norm: Tensor  # The weight of the entry's RMS norm
    epsilon: float
    rope_table: Tensor  # For the end of the entry, at the position of the group's first token


class Window(NamedTuple):
    entries: Tensor  # [tokens, width], float32: each token's key, which is also its value
    recent: State
    size: int
    causal: bool  # If not, a query sees all its request's tokens in this step, and `size` more before them.
    precision: torch.dtype  # To which a device may round the factors of its products


class SparseAttentionOps(Protocol):
    def rotate_pairs(self, heads: Tensor, rope_table: Tensor, backwards: bool, step: InputBatch) -> None:
        """Rotates the adjacent pairs of [tokens, heads, width] in place."""
        live = int(step.live_tokens)
        cosines, sines = rope_table[step.positions[:live], None].chunk(2, dim=2)
        rotate(heads[:live], torch.cat([cosines, -sines if backwards else sines], dim=2), pairs=True)

    def cache_window(self, rows: Tensor, recent: State, step: InputBatch) -> None:
        """Writes each request's last rows into its ring.

        It reads no further into `step` than the live tokens: a drafter gives it the target's, under a key of its own.
        """
        for token in _tokens(step):
            ring = recent.slots[token.row].view(-1, rows.shape[1])
            ring[token.position % len(ring)] = rows[token.index]

    def compress_kv(
        self, inputs: Tensor, recent: State, pooling: Pooling, compressed: CompressedKV, step: InputBatch
    ) -> None:
        """Writes the entry of each group that ends in this step. A row of `inputs` is values, then their gates."""
        ratio, width = compressed.cache.tokens_per_entry, len(pooling.norm)
        biases = pooling.bias.view(ratio, -1, width)
        for token in _tokens(step):
            if (token.position + 1) % ratio:
                continue
            start, pooled = token.position + 1 - ratio, []
            for back in range(biases.shape[1]):
                if (first := start - back * ratio) >= 0:
                    rows = token.history(inputs, recent, range(first, first + ratio)).view(ratio, 2, -1, width)
                    pooled.append((rows[:, 0, -1 - back], rows[:, 1, -1 - back] + biases[:, -1 - back]))
            values, gates = (torch.cat(parts) for parts in zip(*pooled, strict=True))
            entry = rms_norm((values * gates.softmax(0)).sum(0), (width,), pooling.norm, pooling.epsilon)
            angles = pooling.rope_table[start]
            rotate(entry[None, None, -len(angles) :], angles[None, None], pairs=True)
            blocks, offsets = token.places(compressed)
            compressed.cache.keys[blocks[-1], offsets[-1], 0] = entry.to(compressed.cache.keys.dtype)

    def indexer_topk(
        self, queries: Tensor, weights: Tensor, compressed: CompressedKV, step: InputBatch, topk_indices: Tensor
    ) -> None:
        """Lists each token's best entries, the oldest first. A score sums weight * relu(query . entry) by head."""
        for token in _tokens(step):
            scores = (token.seen(compressed) @ queries[token.index].T).relu() @ weights[token.index]
            best = scores.argsort(descending=True, stable=True)[: topk_indices.shape[1]]
            topk_indices[token.index, : len(best)] = best.sort().values

    def sparse_attention(
        self,
        queries: Tensor,
        window: Window,
        compressed: CompressedKV | None,
        topk_indices: Tensor | None,
        sinks: Tensor,
        scale: float,
        step: InputBatch,
        out: Tensor,
    ) -> None:
        """One softmax over each head's sink, the window, and the compressed entries: those listed, or else all."""
        with single_threaded():
            for token in _tokens(step):
                first, end = token.position + 1 - window.size, token.position + 1
                if not window.causal:
                    first, end = token.stretch.start - window.size, token.stretch.stop
                keys = token.history(window.entries, window.recent, range(max(0, first), end))
                if compressed is not None:
                    seen = token.seen(compressed)
                    keys = torch.cat(
                        [keys, seen if topk_indices is None else seen[topk_indices[token.index, : len(seen)]]]
                    )
                scores = torch.cat([sinks[:, None], (queries[token.index] * scale) @ keys.T], dim=1)
                out[token.index] = scores.softmax(1)[:, 1:].clone() @ keys


@dataclass(frozen=True)
class _Token:
    row: int
    index: int
    position: int
    stretch: range  # The positions of its request in this step.

    def history(self, rows: Tensor, recent: State, positions: range) -> Tensor:
        ring = recent.slots[self.row].view(-1, rows.shape[1])
        return torch.stack(
            [rows[self.index + at - self.position] if at in self.stretch else ring[at % len(ring)] for at in positions]
        )

    def places(self, compressed: CompressedKV) -> tuple[Tensor, Tensor]:
        """In the cache, of each entry that it can see."""
        block_size, ratio = compressed.cache.block_size, compressed.cache.tokens_per_entry
        ends = torch.arange(1, (self.position + 1) // ratio + 1, device=compressed.block_table.device) * ratio - 1
        return compressed.block_table[self.row, ends // block_size], ends % block_size // ratio

    def seen(self, compressed: CompressedKV) -> Tensor:
        return compressed.cache.keys[self.places(compressed)][:, 0].float()


def _tokens(step: InputBatch) -> Iterator[_Token]:
    positions = step.positions.tolist()
    for row, tokens in request_spans(step):
        stretch = range(positions[tokens[0]], positions[tokens[-1]] + 1)
        yield from (_Token(row, index, positions[index], stretch) for index in tokens)
