"""Attention without RoPE. Each query biases its keys by their distance, and keys and values are first convolved."""

import torch
from torch import Tensor

from surefoot.layers.linear import Gather, GatheredLinear, Linear, Part
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.short_convolution import ShortConvolution
from surefoot.layers.step import Step
from surefoot.models.inkling.config import InklingConfig, RelativeAttentionConfig
from surefoot.ops.paged_attention import AttentionMask, KVCacheSpec, RelativeBias


def residual_taps(scope: Scope, part: Part, count: int) -> Tensor:
    """[count, channels]: the convolution of this name, with its input added to its result."""
    taps = part._replace(name=f"{part.name}.conv1d").read(scope, "weight", 1, count)[:, 0].T.float()
    return torch.cat([taps[:-1], taps[-1:] + 1])


class RelativeAttention:
    """A rank has only its own heads."""

    def __init__(self, scope: Scope, config: InklingConfig, shape: RelativeAttentionConfig) -> None:
        share, dim = scope.ranks.shard_heads(shape.heads, shape.kv_heads), shape.head_dim
        self._gather = Gather(scope, share.heads.times(dim))
        queries = Part("q_proj", shape.heads * dim, self._gather.share.own)
        states = Part("r_proj", shape.heads * shape.rank, share.heads.times(shape.rank).own)
        keys, values, *convolutions = (
            Part(name, shape.kv_heads * dim, share.shared_columns(dim))
            for name in ("k_proj", "v_proj", "k_sconv", "v_sconv")
        )
        self.qrkv_proj = Linear(scope, config.hidden_size, queries, states, keys, values)
        taps = torch.cat([residual_taps(scope, part, config.taps) for part in convolutions], dim=1)
        self.kv_sconv = ShortConvolution(scope, taps, silu=False)
        self.q_norm, self.k_norm = (HeadNorm(scope / name, dim, config.norm_eps) for name in ("q_norm", "k_norm"))
        self.profiles = scope.constant(scope.read("rel_logits_proj.proj", (shape.rank, shape.extent)).flip(1))
        self.o_proj = GatheredLinear(scope, queries.outputs, "o_proj", config.hidden_size)

        self._shape = shape
        self._widths = [queries.width, states.width, 2 * keys.width]
        self._kernel = scope.attention.ops.paged_attention
        self._cache = scope.cache(KVCacheSpec(keys.width // dim, dim))
        self._attended = scope.scratch("attended", queries.outputs)
        scope.needs.supports.add(scope.attention.support)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        cache, block_table, batch = step.kv_caches[self._cache]
        shape, attended = self._shape, step.scratch[self._attended]
        queries, states, unconvolved = self.qrkv_proj(hidden, step).split_with_sizes(self._widths, 1)
        keys_and_values = self.kv_sconv(unconvolved, step)
        self.q_norm(queries, step)
        self.k_norm(keys_and_values.chunk(2, dim=1)[0], step)
        step.ops.rope_cache(keys_and_values, None, cache, batch)
        scale, mask, out = 1 / shape.head_dim, AttentionMask(True, shape.window), self._gather.own(attended)
        bias = RelativeBias(states, self.profiles, shape.log_floor, shape.log_alpha)
        step.breakable("attention", lambda: self._kernel(queries, cache, batch, block_table, scale, mask, out, bias))
        return self.o_proj(self._gather(attended, step), step)
