"""The ops of attention over a window and summaries."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.host.torch_threads import single_threaded
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.linear_attention import State
from surefoot.ops.reference.attention_ops import request_spans, rotate
from surefoot.ops.sparse_attention import CompressedKV, Pooling, Window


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

    def places(self, summaries: CompressedKV) -> tuple[Tensor, Tensor]:
        """In the cache, of each summary that it can see."""
        block_size, ratio = summaries.cache.block_size, summaries.cache.ratio
        ends = torch.arange(1, (self.position + 1) // ratio + 1, device=summaries.block_table.device) * ratio - 1
        return summaries.block_table[self.row, ends // block_size], ends % block_size // ratio

    def seen(self, summaries: CompressedKV) -> Tensor:
        return summaries.cache.keys[self.places(summaries)][:, 0].float()


def _tokens(step: InputBatch) -> Iterator[_Token]:
    positions = step.positions.tolist()
    for row, tokens in request_spans(step):
        stretch = range(positions[tokens[0]], positions[tokens[-1]] + 1)
        yield from (_Token(row, index, positions[index], stretch) for index in tokens)


class SummaryOps:
    def rotate_pairs(self, heads: Tensor, rope_table: Tensor, backwards: bool, step: InputBatch) -> None:
        live = int(step.live_tokens)
        cosines, sines = rope_table[step.positions[:live], None].chunk(2, dim=2)
        rotate(heads[:live], torch.cat([cosines, -sines if backwards else sines], dim=2), pairs=True)

    def cache_window(self, rows: Tensor, recent: State, step: InputBatch) -> None:
        for token in _tokens(step):
            ring = recent.slots[token.row].view(-1, rows.shape[1])
            ring[token.position % len(ring)] = rows[token.index]

    def compress_kv(
        self, inputs: Tensor, recent: State, pooling: Pooling, summaries: CompressedKV, step: InputBatch
    ) -> None:
        ratio, width = summaries.cache.ratio, len(pooling.norm)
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
            summary = torch.nn.functional.rms_norm(
                (values * gates.softmax(0)).sum(0), (width,), pooling.norm, pooling.epsilon
            )
            angles = pooling.rope_table[start]
            rotate(summary[None, None, -len(angles) :], angles[None, None], pairs=True)
            blocks, offsets = token.places(summaries)
            summaries.cache.keys[blocks[-1], offsets[-1], 0] = summary.to(summaries.cache.keys.dtype)

    def indexer_topk(
        self, queries: Tensor, weights: Tensor, summaries: CompressedKV, step: InputBatch, picks: Tensor
    ) -> None:
        for token in _tokens(step):
            scores = (token.seen(summaries) @ queries[token.index].T).relu() @ weights[token.index]
            best = scores.argsort(descending=True, stable=True)[: picks.shape[1]]
            picks[token.index, : len(best)] = best.sort().values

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
        """Row-invariant, as `paged_attention` is."""
        with single_threaded():
            for token in _tokens(step):
                first, end = token.position + 1 - window.size, token.position + 1
                if not window.causal:
                    first, end = token.stretch.start - window.size, token.stretch.stop
                keys = token.history(window.entries, window.recent, range(max(0, first), end))
                if summaries is not None:
                    seen = token.seen(summaries)
                    keys = torch.cat([keys, seen if picks is None else seen[picks[token.index, : len(seen)]]])
                scores = torch.cat([sinks[:, None], (queries[token.index] * scale) @ keys.T], dim=1)
                out[token.index] = scores.softmax(1)[:, 1:].clone() @ keys
