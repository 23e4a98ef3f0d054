"""Multi-head latent attention, always in its folded form: the cache holds one short vector for each token."""

import torch
from torch import Tensor

from surefoot.backends.buffers import PagedCacheSpec
from surefoot.checkpoint import DecoderConfig, YarnScaling
from surefoot.checkpoint.layer_configs import LatentConfig
from surefoot.layers.linear import Linear, Part
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step

# transformers gives the two inner norms this, whatever rms_norm_eps is.
_INNER_EPSILON = 1e-6


class LatentAttention:
    def __init__(self, scope: Scope, config: DecoderConfig, latent: LatentConfig, rope_table: Tensor) -> None:
        heads, width, bias = config.num_heads, config.hidden_size, config.attention_bias
        query_dim, entry_width = latent.plain_dim + config.head_dim, latent.rank + config.head_dim
        self.q_a_proj = self.q_a_layernorm = None
        if latent.query_rank:
            self.q_a_proj = Linear(scope, width, Part("q_a_proj", latent.query_rank), bias=bias)
            self.q_a_layernorm = HeadNorm(scope / "q_a_layernorm", latent.query_rank, _INNER_EPSILON)
        name = "q_b_proj" if latent.query_rank else "q_proj"
        self.q_proj = Linear(scope, latent.query_rank or width, Part(name, heads * query_dim))
        self.kv_a_proj = Linear(scope, width, Part("kv_a_proj_with_mqa", entry_width), bias=bias)
        self.kv_a_layernorm = HeadNorm(scope / "kv_a_layernorm", latent.rank, _INNER_EPSILON)
        shape = (heads * (latent.plain_dim + latent.value_dim), latent.rank)
        expansions = scope.read("kv_b_proj.weight", shape).view(heads, -1, latent.rank)
        self.fold = scope.stack(expansions[:, : latent.plain_dim].mT, heads)
        self.unfold = scope.stack(expansions[:, latent.plain_dim :], heads)
        self.o_proj = Linear(scope, heads * latent.value_dim, Part("o_proj", width), bias=bias)

        scaling = config.rope.scaling
        self._scale = query_dim**-0.5 * (scaling.all_dim_gain**2 if isinstance(scaling, YarnScaling) else 1)
        self._latent = latent
        self._rope_table = rope_table
        self._kernel = scope.attention.ops.latent_attention
        self._cache = scope.cache(PagedCacheSpec(1, entry_width, latent=True))
        self._heads = torch.arange(heads, dtype=torch.int32, device=scope.backend.device)
        self._folded = scope.scratch("folded queries", heads * latent.rank)
        self._latents = scope.scratch("attended latents", heads * latent.rank)
        self._attended = scope.scratch("attended", heads * latent.value_dim)
        scope.needs.supports.add(scope.attention.support)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        def by_head(rows: Tensor) -> Tensor:
            return torch.unflatten(rows, 1, (len(self._heads), -1))

        latent, cache, heads = self._latent, step.caches[self._cache], self._heads.expand(len(hidden), -1)
        folded, latents = by_head(step.scratch[self._folded]), by_head(step.scratch[self._latents])
        queries, entries = by_head(self._queries(hidden, step)), self.kv_a_proj(hidden, step)
        rotated = queries[..., latent.plain_dim :]
        self.kv_a_layernorm(entries[:, : latent.rank], step)
        step.ops.rope_latent(rotated, entries, self._rope_table, latent.rotates_pairs, cache, step.layout)
        step.ops.grouped_linear(queries[..., : latent.plain_dim], self.fold, heads, folded, step.live)
        step.breakable(
            "attention",
            lambda: self._kernel(folded, rotated, cache, step.layout, step.block_table, self._scale, latents),
        )
        attended = step.scratch[self._attended]
        step.ops.grouped_linear(latents, self.unfold, heads, by_head(attended), step.live)
        return self.o_proj(attended, step)

    def _queries(self, hidden: Tensor, step: Step) -> Tensor:
        if self.q_a_proj and self.q_a_layernorm:
            self.q_a_layernorm(hidden := self.q_a_proj(hidden, step), step)
        return self.q_proj(hidden, step)
