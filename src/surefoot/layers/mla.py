"""Multi-head latent attention, always in its folded form: the cache holds one short vector for each token."""

import torch
from torch import Tensor

from surefoot.distributed.sharding import Shard
from surefoot.layers.config import DecoderConfig, MLAConfig
from surefoot.layers.linear import Gather, GatheredLinear, Linear, Part, StackedLinear
from surefoot.layers.norm import HeadNorm
from surefoot.layers.rope import YarnScaling
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.ops.paged_attention import KVCacheSpec

# transformers gives the two inner norms this, whatever rms_norm_eps is.
_INNER_EPSILON = 1e-6


class MLA:
    def __init__(self, scope: Scope, config: DecoderConfig, latent: MLAConfig, rope_table: Tensor | None) -> None:
        """Without a table, the part of a key that the heads share is not rotated."""
        share = scope.ranks.shard_heads(config.num_heads, config.num_heads).heads
        heads, width, bias = share.size, config.hidden_size, config.attention_bias
        query_dim, entry_width = latent.plain_dim + config.head_dim, latent.rank + config.head_dim
        self.q_a_proj = self.q_a_layernorm = None
        if latent.query_rank:
            self.q_a_proj = Linear(scope, width, Part("q_a_proj", latent.query_rank), bias=bias)
            self.q_a_layernorm = HeadNorm(scope / "q_a_layernorm", latent.query_rank, _INNER_EPSILON)
        name = "q_b_proj" if latent.query_rank else "q_proj"
        self.q_proj = Linear(
            scope, latent.query_rank or width, Part(name, share.total * query_dim, share.times(query_dim).own)
        )
        self.kv_a_proj = Linear(scope, width, Part("kv_a_proj_with_mqa", entry_width), bias=bias)
        self.kv_a_layernorm = HeadNorm(scope / "kv_a_layernorm", latent.rank, _INNER_EPSILON)
        self.fold, self.unfold = _split_expansion(scope, latent, share)
        self._gather = Gather(scope, share.times(latent.value_dim))
        gates = Part("g_proj", self._gather.share.total, self._gather.share.own)
        self.g_proj = Linear(scope, width, gates) if config.gates_attention else None
        self.o_proj = GatheredLinear(scope, self._gather.share.total, "o_proj", width, bias)

        scaling = config.rope.scaling
        self._scale = query_dim**-0.5 * (scaling.all_dim_gain**2 if isinstance(scaling, YarnScaling) else 1)
        self._latent = latent
        self._rope_table = rope_table
        self._kernel = scope.attention.ops.mla_attention
        self._cache = scope.cache(KVCacheSpec(1, entry_width, latent=True))
        self._heads = torch.arange(heads, dtype=torch.int32, device=scope.backend.device)
        self._folded = scope.scratch("folded queries", heads * latent.rank)
        self._latents = scope.scratch("attended latents", heads * latent.rank)
        self._attended = scope.scratch("attended", self._gather.share.total)
        scope.needs.supports.add(scope.attention.support)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        def by_head(rows: Tensor) -> Tensor:
            return torch.unflatten(rows, 1, (len(self._heads), -1))

        cache, block_table, batch = step.kv_caches[self._cache]
        latent, heads = self._latent, self._heads.expand(len(hidden), -1)
        folded, latents = by_head(step.scratch[self._folded]), by_head(step.scratch[self._latents])
        queries, entries = by_head(self._queries(hidden, step)), self.kv_a_proj(hidden, step)
        rotated = queries[..., latent.plain_dim :]
        self.kv_a_layernorm(entries[:, : latent.rank], step)
        step.ops.mla_rope_cache(rotated, entries, self._rope_table, latent.rotates_pairs, cache, batch)
        self.fold(queries[..., : latent.plain_dim], heads, folded, step)
        step.breakable(
            "attention",
            lambda: self._kernel(folded, rotated, cache, batch, block_table, self._scale, latents),
        )
        attended = step.scratch[self._attended]
        self.unfold(latents, heads, by_head(self._gather.own(attended)), step)
        if self.g_proj:
            step.ops.gate(self._gather.own(attended), self.g_proj(hidden, step), False, step.live)
        return self.o_proj(self._gather(attended, step), step)

    def _queries(self, hidden: Tensor, step: Step) -> Tensor:
        if self.q_a_proj and self.q_a_layernorm:
            self.q_a_layernorm(hidden := self.q_a_proj(hidden, step), step)
        return self.q_proj(hidden, step)


def _split_expansion(scope: Scope, latent: MLAConfig, heads: Shard) -> tuple[StackedLinear, StackedLinear]:
    """kv_b_proj has each head's keys and values. The first, transposed, take a query to the latent; the rest, back."""
    plain, each = latent.plain_dim, latent.plain_dim + latent.value_dim
    shape, own, modules = (heads.total * each, latent.rank), heads.times(each).own, ["kv_b_proj"] * heads.size
    matrices = scope.read("kv_b_proj.weight", shape, own).view(heads.size, each, latent.rank)

    def cut_keys(head: int, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return up[own][head * each :][:plain].T, down.T

    def cut_values(head: int, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return down, up[own][head * each :][plain:each]

    fold, unfold = scope.stack(matrices[:, :plain].mT, heads.size), scope.stack(matrices[:, plain:], heads.size)
    return StackedLinear(scope, fold, modules, shape, cut_keys), StackedLinear(
        scope, unfold, modules, shape, cut_values
    )
