"""Grouped-query attention over the paged KV cache."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.layers.linear import Gather, GatheredLinear, Linear, Part
from surefoot.layers.norm import NormConfig, norm_weight
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.paged_attention import AttentionMask, HeadNorms, KVCacheSpec


@dataclass(frozen=True)
class AttentionConfig:
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    scale: float  # Of a query's products with the keys.
    qkv_bias: bool = False
    o_bias: bool = False
    qk_norm: NormConfig | None = None  # Of each head of the queries and the keys.
    is_causal: bool = True
    sliding_window: int | None = None  # A query sees only the keys less than this far from it.

    @classmethod
    def read(cls, config: Config, num_heads: int, head_dim: int) -> "AttentionConfig":
        """As transformers' Llama reads it."""
        num_kv_heads, bias = config.integer("num_key_value_heads", num_heads), config.flag("attention_bias", False)
        if num_heads % num_kv_heads:
            raise config.error("num_key_value_heads", f"which does not divide the {num_heads} heads. Fix the file.")
        return cls(num_heads, num_kv_heads, head_dim, 1 / math.sqrt(head_dim), qkv_bias=bias, o_bias=bias)


class ImageAttention:
    """How attention treats the tokens of an image: like any others, unless a family overrides these."""

    def rotation(self, table: Tensor | None, batch: InputBatch, step: Step) -> tuple[Tensor | None, InputBatch]:
        """RoPE's table, and a batch whose positions are the tokens' rows in it."""
        return table, batch

    def mask(self, mask: AttentionMask, step: Step) -> AttentionMask:
        return mask


class PagedAttention:
    """All but the projections into heads, which a subclass supplies. A rank has only its own heads."""

    def __init__(
        self,
        scope: Scope,
        config: AttentionConfig,
        hidden_size: int,
        rope_table: Tensor | None,
        kv_source: "PagedAttention | None" = None,
        images: ImageAttention | None = None,
    ) -> None:
        """Without a table, nothing is rotated. With a `kv_source`, it reads that earlier layer's cache and has none."""
        shard, dim = scope.ranks.shard_heads(config.num_attention_heads, config.num_key_value_heads), config.head_dim
        self._gather = Gather(scope, shard.heads.times(dim))
        self._queries = Part("q_proj", config.num_attention_heads * dim, self._gather.shard.own)
        self._keys, self._values = (
            Part(name, config.num_key_value_heads * dim, shard.shared_columns(dim)) for name in ("k_proj", "v_proj")
        )
        self.o_proj = GatheredLinear(scope, self._queries.outputs, "o_proj", hidden_size, config.o_bias)
        self._rope_table, self._images = rope_table, images or ImageAttention()
        self.head_norms: HeadNorms | None = None
        self.sinks: Tensor | None = None  # A learned score for each head, which takes part in its softmax.
        self._mask = AttentionMask(config.is_causal, config.sliding_window)
        self._scale = config.scale
        self._kernel = scope.attention.ops.paged_attention
        spec = KVCacheSpec(self._keys.width // dim, dim, sliding_window=config.sliding_window)
        self._cache: int = kv_source._cache if kv_source else scope.cache(spec, may_be_fp8=True)
        self._attended = scope.scratch("attended", self._queries.outputs, self._attended_dtype())
        scope.needs.supports.add(scope.attention.support)

    def _attended_dtype(self) -> torch.dtype:
        return self._gather.dtype_for(self.o_proj)

    def _attend(self, qkv: Tensor, step: Step) -> Tensor:
        self._write_cache(qkv, step)
        self._attend_to_cache(qkv[:, : self._queries.width], step)
        return self._output(step)

    def _write_cache(self, qkv: Tensor, step: Step) -> None:
        cache, _, batch = step.kv_caches[self._cache]
        table, batch = self._images.rotation(self._rope_table, batch, step)
        step.ops.rope_cache(qkv, table, cache, batch, self.head_norms)

    def _attend_to_cache(self, queries: Tensor, step: Step) -> Tensor:
        """Returns this rank's heads, which `_output` goes on from."""
        cache, block_table, batch = step.kv_caches[self._cache]
        out = self._gather.own(step.scratch[self._attended])
        mask = self._images.mask(self._mask, step)
        step.breakable(
            "attention",
            lambda: self._kernel(queries, cache, batch, block_table, self._scale, mask, out, None, self.sinks),
        )
        return out

    def _output(self, step: Step) -> Tensor:
        return self.o_proj(self._gather(step.scratch[self._attended], step), step)


class Attention(PagedAttention):
    def __init__(
        self,
        scope: Scope,
        config: AttentionConfig,
        hidden_size: int,
        rope_table: Tensor | None,
        inputs: int = 0,
        images: ImageAttention | None = None,
    ) -> None:
        """`inputs` is the width of what it takes, if that is not `hidden_size`."""
        super().__init__(scope, config, hidden_size, rope_table, images=images)
        self.qkv_proj = Linear(scope, inputs or hidden_size, *self._parts(config), bias=config.qkv_bias)
        self.input_dtype = self.qkv_proj.input_dtype
        if norm := config.qk_norm:
            weights = (norm_weight(scope / f"{name}_norm", config.head_dim, norm.offset) for name in "qk")
            self.head_norms = HeadNorms(norm.epsilon, *weights)
        if (biases := [bias for bias in self.qkv_proj.biases if bias is not None]) and not norm:
            bias = torch.cat(biases)
            scope.needs.fp8_candidates[self._cache] = bias[-2 * self._keys.width : -self._keys.width]

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        return self._attend(self.qkv_proj(hidden, step), step)

    def write_context(self, hidden: Tensor, step: Step) -> None:
        self._write_cache(self.qkv_proj(hidden, step), step)

    def _parts(self, config: AttentionConfig) -> list[Part]:
        """Of `qkv_proj`, as the files and LoRAs have them."""
        return [self._queries, self._keys, self._values]
