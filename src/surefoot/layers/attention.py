"""Grouped-query attention with RoPE, over the paged cache."""

import torch
from torch import Tensor

from surefoot.layers.config import DecoderConfig
from surefoot.layers.linear import Gather, GatheredLinear, Linear, Part
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.ops.paged_attention import CAUSAL, AttentionMask, KVCacheSpec


class _PagedAttention:
    """All but the projections into heads, which a subclass supplies. A rank has only its own heads."""

    def __init__(self, scope: Scope, config: DecoderConfig, rope_table: Tensor, mask: AttentionMask) -> None:
        share, dim = scope.ranks.shard_heads(config.num_heads, config.num_kv_heads), config.head_dim
        self._gather = Gather(scope, share.heads.times(dim))
        self._queries = Part("q_proj", config.num_heads * dim, self._gather.share.own)
        self._keys, self._values = (
            Part(name, config.num_kv_heads * dim, share.shared_columns(dim)) for name in ("k_proj", "v_proj")
        )
        output_bias = config.attention_bias and config.output_bias
        self.o_proj = GatheredLinear(scope, self._queries.outputs, "o_proj", config.hidden_size, output_bias)
        self._rope_table = rope_table
        self._mask = mask
        self._scale = dim**-0.5
        self._kernel = scope.attention.ops.paged_attention
        self._cache = scope.cache(KVCacheSpec(self._keys.width // dim, dim))
        self._attended = scope.scratch("attended", self._queries.outputs)
        scope.needs.supports.add(scope.attention.support)

    def _attend(self, qkv: Tensor, step: Step, gates: Tensor | None = None) -> Tensor:
        cache, block_table, batch = step.kv_caches[self._cache]
        attended = step.scratch[self._attended]
        step.ops.rope_cache(qkv, self._rope_table, cache, batch)
        queries, out = qkv[:, : self._queries.width], self._gather.own(attended)
        step.breakable(
            "attention", lambda: self._kernel(queries, cache, batch, block_table, self._scale, self._mask, out)
        )
        if gates is not None:
            step.ops.gate(out, gates, False, step.live)
        return self.o_proj(self._gather(attended, step), step)


class Attention(_PagedAttention):
    def __init__(self, scope: Scope, config: DecoderConfig, rope_table: Tensor) -> None:
        super().__init__(scope, config, rope_table, CAUSAL)
        queries, self._gates = self._queries, self._queries.width * config.gates_attention
        if self._gates:
            # The checkpoint has each head's gate behind its query. Here all the gates come first.
            order = torch.arange(2 * self._gates).view(-1, 2, config.head_dim).transpose(0, 1).flip(0).flatten()
            queries = Part(queries.name, 2 * queries.outputs, self._gather.share.times(2).own, order)
        self.qkv_proj = Linear(scope, config.hidden_size, queries, self._keys, self._values, bias=config.attention_bias)
        self.head_norms = [
            HeadNorm(scope / name, config.head_dim, config.norm_eps, config.norm_offset)
            for name in (("q_norm", "k_norm") if config.norms_heads else ())
        ]

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        projected = self.qkv_proj(hidden, step)
        qkv, width = projected[:, self._gates :], self._queries.width
        for norm, heads in zip(self.head_norms, (qkv[:, :width], qkv[:, width : -self._values.width]), strict=False):
            norm(heads, step)
        return self._attend(qkv, step, projected[:, : self._gates] if self._gates else None)


class ContextAttention(_PagedAttention):
    """A block drafter's: its cache also takes keys and values from the target's features, which form no queries."""

    def __init__(self, scope: Scope, config: DecoderConfig, rope_table: Tensor, mask: AttentionMask) -> None:
        super().__init__(scope, config, rope_table, mask)
        self.q_proj = Linear(scope, config.hidden_size, self._queries, bias=config.attention_bias)
        self.kv_proj = Linear(scope, config.hidden_size, self._keys, self._values, bias=config.attention_bias)
        self.q_norm = HeadNorm(scope / "q_norm", config.head_dim, config.norm_eps)
        self.k_norm = HeadNorm(scope / "k_norm", config.head_dim, config.norm_eps)
        self._qkv = scope.scratch("qkv", self._queries.width + 2 * self._keys.width)

    def write_context(self, features: Tensor, step: Step) -> None:
        cache, _, batch = step.kv_caches[self._cache]
        step.ops.rope_cache(self._keys_and_values(features, step), self._rope_table, cache, batch)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        qkv = step.scratch[self._qkv]
        self.q_norm(self.q_proj(hidden, step, out=qkv[:, : self._queries.width]), step)
        self._keys_and_values(hidden, step)
        return self._attend(qkv, step)

    def _keys_and_values(self, inputs: Tensor, step: Step) -> Tensor:
        both = self.kv_proj(inputs, step, out=step.scratch[self._qkv][:, self._queries.width :])
        self.k_norm(both.chunk(2, dim=1)[0], step)
        return both
