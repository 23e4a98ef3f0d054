"""Makes a summary of each group of tokens, and picks the summaries that a query will see."""

from typing import cast

import torch
from torch import Tensor

from surefoot.checkpoint.configs.sparse import Compression, IndexerConfig, SparseDecoderConfig
from surefoot.layers.linear import Linear, Part
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.ops.linear_attention import StateSpec
from surefoot.ops.paged_attention import KVCacheSpec
from surefoot.ops.sparse_attention import CompressedKV, CompressedKVCache, Pooling


class Compressor:
    def __init__(
        self, scope: Scope, config: SparseDecoderConfig, compression: Compression, width: int, rope_table: Tensor
    ) -> None:
        ratio, groups = compression.ratio, 2 if compression.indexer else 1
        parts = (Part(name, groups * width) for name in ("kv_proj", "gate_proj"))
        self.projection = Linear(scope, config.hidden_size, *parts)
        bias = scope.constant(scope.read("position_bias", (ratio, groups * width)))
        self.pooling = Pooling(
            bias, scope.constant(scope.read("kv_norm.weight", (width,))), config.norm_eps, rope_table
        )
        self._cache = scope.cache(KVCacheSpec(1, width, latent=True, tokens_per_entry=ratio))
        row = 2 * groups * width
        self._recent = scope.state(StateSpec(1, groups * ratio * row, per_token=row))

    def __call__(self, hidden: Tensor, step: Step) -> CompressedKV:
        cache, block_table, batch = step.kv_caches[self._cache]
        summaries = CompressedKV(cast(CompressedKVCache, cache), block_table)
        inputs, recent = self.projection(hidden, step), step.states[self._recent]
        step.ops.compress_kv(inputs, recent, self.pooling, summaries, batch)
        step.ops.cache_window(inputs, recent, step.layout)
        return summaries


class Indexer:
    """It scores with narrow summaries of its own. Every rank has all of it, as a score sums over the heads."""

    def __init__(
        self, scope: Scope, config: SparseDecoderConfig, ratio: int, indexer: IndexerConfig, rope_table: Tensor
    ) -> None:
        self.compressor = Compressor(scope, config, Compression(ratio, indexer), indexer.head_dim, rope_table)
        self.q_b_proj = Linear(scope, config.query_rank, Part("q_b_proj", indexer.heads * indexer.head_dim))
        self.weights_proj = Linear(scope, config.hidden_size, Part("scorer.weights_proj", indexer.heads), exact=True)
        self._heads = indexer.heads
        self._rope_table = rope_table
        self._picks = scope.scratch("picked summaries", indexer.picks)

    def __call__(self, hidden: Tensor, query_latents: Tensor, step: Step) -> Tensor:
        """The scores' positive factors are left out, as they change no rank."""
        queries = torch.unflatten(self.q_b_proj(query_latents, step), 1, (self._heads, -1))
        step.ops.rotate_pairs(queries[..., -self._rope_table.shape[1] :], self._rope_table, False, step.layout)
        picks = step.scratch[self._picks].view(torch.int32)
        weights, summaries = self.weights_proj(hidden, step), self.compressor(hidden, step)
        step.ops.indexer_topk(queries, weights, summaries, step.layout, picks)
        return picks
