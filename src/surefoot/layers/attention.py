"""Grouped-query attention with RoPE, over the paged cache."""

from torch import Tensor

from surefoot.backends.buffers import PagedCacheSpec
from surefoot.checkpoint import DecoderConfig
from surefoot.layers.linear import Linear, Part
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step


class Attention:
    def __init__(self, scope: Scope, config: DecoderConfig, rope_table: Tensor) -> None:
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        parts = (Part("q_proj", queries), Part("k_proj", keys), Part("v_proj", keys))
        self.qkv_proj = Linear(scope, config.hidden_size, *parts, bias=config.attention_bias)
        self.o_proj = Linear(scope, queries, Part("o_proj", config.hidden_size), bias=config.attention_bias)
        self._rope_table = rope_table
        self._scale = config.head_dim**-0.5
        self._attend = scope.attention.attend
        self._cache = scope.cache(PagedCacheSpec(config.num_kv_heads, config.head_dim))
        self._attended = scope.scratch("attended", queries)
        scope.needs.supports.add(scope.attention.support)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        cache, attended = step.caches[self._cache], step.scratch[self._attended]
        qkv = self.qkv_proj(hidden, step)
        step.ops.rope_cache(qkv, self._rope_table, cache, step.layout)
        queries = qkv[:, : self._attended.width]
        step.breakable(
            "attention", lambda: self._attend(queries, cache, step.layout, step.block_table, self._scale, attended)
        )
        return self.o_proj(attended, step)
