"""Grouped-query attention with RoPE, over the paged cache."""

import torch
from torch import Tensor

from surefoot.backends.buffers import CAUSAL, AttentionMask, PagedCacheSpec
from surefoot.checkpoint import DecoderConfig
from surefoot.layers.linear import Linear, Part
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step


class _PagedAttention:
    """All but the projections into heads, which a subclass supplies."""

    def __init__(self, scope: Scope, config: DecoderConfig, rope_table: Tensor, mask: AttentionMask) -> None:
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self._parts = (Part("q_proj", queries), Part("k_proj", keys), Part("v_proj", keys))
        self.o_proj = Linear(
            scope, queries, Part("o_proj", config.hidden_size), bias=config.attention_bias and config.output_bias
        )
        self._rope_table = rope_table
        self._mask = mask
        self._scale = config.head_dim**-0.5
        self._kernel = scope.attention.ops.attention
        self._cache = scope.cache(PagedCacheSpec(config.num_kv_heads, config.head_dim))
        self._attended = scope.scratch("attended", queries)
        scope.needs.supports.add(scope.attention.support)

    def _attend(self, qkv: Tensor, step: Step) -> Tensor:
        cache, out = step.caches[self._cache], step.scratch[self._attended]
        step.ops.rope_cache(qkv, self._rope_table, cache, step.layout)
        queries = qkv[:, : self._attended.width]
        step.breakable(
            "attention",
            lambda: self._kernel(queries, cache, step.layout, step.block_table, self._scale, self._mask, out),
        )
        return out


class Attention(_PagedAttention):
    def __init__(self, scope: Scope, config: DecoderConfig, rope_table: Tensor) -> None:
        super().__init__(scope, config, rope_table, CAUSAL)
        queries, keys, values = self._parts
        self._gates = queries.outputs * config.gates_attention
        if self._gates:
            # The checkpoint has each head's gate behind its query. Here all the gates come first.
            order = torch.arange(2 * self._gates).view(-1, 2, config.head_dim).transpose(0, 1).flip(0).flatten()
            queries = Part(queries.name, len(order), order=order)
        self.qkv_proj = Linear(scope, config.hidden_size, queries, keys, values, bias=config.attention_bias)
        self.head_norms = [
            HeadNorm(scope / name, config.head_dim, config.norm_eps, config.norm_offset)
            for name in (("q_norm", "k_norm") if config.norms_heads else ())
        ]

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        projected = self.qkv_proj(hidden, step)
        qkv = projected[:, self._gates :]
        for norm, heads in zip(
            self.head_norms, qkv.split_with_sizes([part.outputs for part in self._parts], 1), strict=False
        ):
            norm(heads, step)
        attended = self._attend(qkv, step)
        if self._gates:
            step.ops.gate(attended, projected[:, : self._gates], False, step.live)
        return self.o_proj(attended, step)


class ContextAttention(_PagedAttention):
    """A block drafter's: its cache also takes keys and values from the target's features, which form no queries."""

    def __init__(self, scope: Scope, config: DecoderConfig, rope_table: Tensor, mask: AttentionMask) -> None:
        super().__init__(scope, config, rope_table, mask)
        self.q_proj = Linear(scope, config.hidden_size, self._parts[0], bias=config.attention_bias)
        self.kv_proj = Linear(scope, config.hidden_size, *self._parts[1:], bias=config.attention_bias)
        self.q_norm = HeadNorm(scope / "q_norm", config.head_dim, config.norm_eps)
        self.k_norm = HeadNorm(scope / "k_norm", config.head_dim, config.norm_eps)
        self._qkv = scope.scratch("qkv", sum(part.outputs for part in self._parts))

    def write_context(self, features: Tensor, step: Step) -> None:
        step.ops.rope_cache(
            self._keys_and_values(features, step), self._rope_table, step.caches[self._cache], step.layout
        )

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        qkv = step.scratch[self._qkv]
        self.q_norm(self.q_proj(hidden, step, out=qkv[:, : self._attended.width]), step)
        self._keys_and_values(hidden, step)
        return self.o_proj(self._attend(qkv, step), step)

    def _keys_and_values(self, inputs: Tensor, step: Step) -> Tensor:
        both = self.kv_proj(inputs, step, out=step.scratch[self._qkv][:, self._attended.width :])
        self.k_norm(both.chunk(2, dim=1)[0], step)
        return both
