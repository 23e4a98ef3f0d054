"""Multi-head latent attention (MLA), always absorbed: the KV cache holds one short vector for each token."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.distributed.sharding import Shard
from surefoot.layers.linear import Gather, GatheredLinear, Linear, Part, StackedLinear
from surefoot.layers.norm import HeadNorm
from surefoot.layers.rope import RopeConfig, YarnScaling
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, input_dtype_of
from surefoot.ops.paged_attention import KVCacheSpec
from surefoot.quantization.matrix import Matrix

# transformers gives the two inner norms this, whatever rms_norm_eps is.
_INNER_EPSILON = 1e-6


@dataclass(frozen=True)
class MLAConfig:
    num_attention_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    scale: float
    attention_bias: bool = False
    rope_interleave: bool = False  # Whether neighbours rotate together, rather than the two halves.

    @classmethod
    def read(cls, config: Config, num_heads: int, rope: RopeConfig | None) -> "MLAConfig":
        config.require("num_key_value_heads", num_heads)
        nope_dim, rope_dim = config.integer("qk_nope_head_dim"), config.integer("qk_rope_head_dim")
        gain = rope.scaling.all_dim_gain if rope and isinstance(rope.scaling, YarnScaling) else 1
        return cls(
            num_attention_heads=num_heads,
            q_lora_rank=config.integer("q_lora_rank") if "q_lora_rank" in config else None,
            kv_lora_rank=config.integer("kv_lora_rank"),
            qk_nope_head_dim=nope_dim,
            qk_rope_head_dim=rope_dim,
            v_head_dim=config.integer("v_head_dim"),
            scale=gain * gain / math.sqrt(nope_dim + rope_dim),
            attention_bias=config.flag("attention_bias", False),
        )


class MLA:
    def __init__(self, scope: Scope, config: MLAConfig, hidden_size: int, rope_table: Tensor | None) -> None:
        """Without a table, the part of a key that the heads share is not rotated."""
        shard = scope.ranks.shard_heads(config.num_attention_heads, config.num_attention_heads).heads
        heads, width, bias = shard.size, hidden_size, config.attention_bias
        query_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
        entry_width = config.kv_lora_rank + config.qk_rope_head_dim
        self.q_a_proj = self.q_a_layernorm = None
        if config.q_lora_rank:
            self.q_a_proj = Linear(scope, width, Part("q_a_proj", config.q_lora_rank), bias=bias)
            self.q_a_layernorm = HeadNorm(scope / "q_a_layernorm", config.q_lora_rank, _INNER_EPSILON)
        name = "q_b_proj" if config.q_lora_rank else "q_proj"
        self.q_proj = Linear(
            scope, config.q_lora_rank or width, Part(name, shard.total * query_dim, shard.times(query_dim).own)
        )
        self.kv_a_proj = Linear(scope, width, Part("kv_a_proj_with_mqa", entry_width), bias=bias)
        self.kv_a_layernorm = HeadNorm(scope / "kv_a_layernorm", config.kv_lora_rank, _INNER_EPSILON)
        self.w_uk, self.w_uv = _split_kv_b_proj(scope, config, shard)
        self._gather = Gather(scope, shard.times(config.v_head_dim))
        self.o_proj = GatheredLinear(scope, self._gather.shard.total, "o_proj", width, bias)
        self.input_dtype = input_dtype_of(self.q_a_proj or self.q_proj, self.kv_a_proj)

        self._config = config
        self._rope_table = rope_table
        self._kernel = scope.attention.ops.mla_attention
        self._cache = scope.cache(KVCacheSpec(1, entry_width, latent=True), may_be_fp8=True)
        self._heads = torch.arange(heads, dtype=torch.int32, device=scope.backend.device)
        self._absorbed = scope.scratch("absorbed queries", heads * config.kv_lora_rank)
        self._latents = scope.scratch("attended latents", heads * config.kv_lora_rank)
        self._attended = scope.scratch("attended", self._gather.shard.total)
        scope.needs.supports.add(scope.attention.support)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        self._attend(hidden, step)
        return self.o_proj(self._gather(step.scratch[self._attended], step), step)

    def write_context(self, hidden: Tensor, step: Step) -> None:
        self._cache_entries(hidden, step)

    def _attend(self, hidden: Tensor, step: Step) -> Tensor:
        """Returns this rank's heads, where `o_proj` will read them."""
        cache, block_table, batch = step.kv_caches[self._cache]
        config, heads, by_head = self._config, self._heads.expand(len(hidden), -1), self._by_head
        absorbed, latents = by_head(step.scratch[self._absorbed]), by_head(step.scratch[self._latents])
        unrotated, rotated = self._cache_entries(hidden, step)
        self.w_uk(unrotated, heads, absorbed, step)
        step.breakable(
            "attention",
            lambda: self._kernel(absorbed, rotated, cache, batch, block_table, config.scale, latents),
        )
        attended = self._gather.own(step.scratch[self._attended])
        self.w_uv(latents, heads, by_head(attended), step)
        return attended

    def _cache_entries(self, hidden: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Returns the two parts of the queries, as the op that writes the entries also rotates the second."""
        config, (cache, _, batch) = self._config, step.kv_caches[self._cache]
        queries, entries = self._by_head(self._queries(hidden, step)), self.kv_a_proj(hidden, step)
        rotated = queries[..., config.qk_nope_head_dim :]
        self.kv_a_layernorm(entries[:, : config.kv_lora_rank], step)
        step.ops.mla_rope_cache(rotated, entries, self._rope_table, config.rope_interleave, cache, batch)
        return queries[..., : config.qk_nope_head_dim], rotated

    def _by_head(self, rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 1, (len(self._heads), -1))

    def _queries(self, hidden: Tensor, step: Step) -> Tensor:
        if self.q_a_proj and self.q_a_layernorm:
            self.q_a_layernorm(hidden := self.q_a_proj(hidden, step), step)
        return self.q_proj(hidden, step)


def _split_kv_b_proj(scope: Scope, config: MLAConfig, heads: Shard) -> tuple[StackedLinear, StackedLinear]:
    """kv_b_proj has each head's keys and values. The first, transposed, take a query to the latent; the rest, back."""
    nope_dim, each = config.qk_nope_head_dim, config.qk_nope_head_dim + config.v_head_dim
    shape, own, modules = (heads.total * each, config.kv_lora_rank), heads.times(each).own, ["kv_b_proj"] * heads.size
    keys: Iterable[Matrix]
    values: Iterable[Matrix]
    if scope.has("k_b_proj.weight"):  # GGUF has the two as they are wanted here, each quantized along its own inputs.
        scope.weights.skip(f"{scope.prefix}kv_b_proj.weight")
        keys = _own_heads(scope, "k_b_proj.weight", heads, config.kv_lora_rank, nope_dim)
        values = _own_heads(scope, "v_b_proj.weight", heads, config.v_head_dim, config.kv_lora_rank)
    else:
        matrices = scope.read("kv_b_proj.weight", shape, own).view(heads.size, each, config.kv_lora_rank)
        keys, values = matrices[:, :nope_dim].mT, matrices[:, nope_dim:]

    def cut_keys(head: int, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return up[own][head * each :][:nope_dim].T, down.T

    def cut_values(head: int, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return down, up[own][head * each :][nope_dim:each]

    scope = scope.without_rounding("kv_b_proj")
    w_uk = StackedLinear(scope, scope.stack(keys, heads.size), [modules], shape, cut_keys)
    w_uv = StackedLinear(scope, scope.stack(values, heads.size), [modules], shape, cut_values)
    return w_uk, w_uv


def _own_heads(scope: Scope, name: str, heads: Shard, outputs: int, inputs: int) -> Iterator[Matrix]:
    for head in range(heads.total)[heads.own]:
        yield scope.read_matrix(name, (heads.total, outputs, inputs), None, head)
