"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5-MoE's layers, with the projections into Gated DeltaNet fused."""

from dataclasses import replace

import torch

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.distributed.sharding import HeadShard
from surefoot.layers.linear import Part
from surefoot.layers.linear_attention import LinearAttentionConfig, Projections, separate_projections
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder
from surefoot.models.qwen3 import read_qwen3_moe
from surefoot.models.qwen3_5 import MTP, HybridConfig, build, describe_hybrid, read_hybrid, with_shared_expert
from surefoot.models.registry import Family


def read_next(config: Config) -> HybridConfig:
    moe = read_qwen3_moe(config.with_defaults({"norm_topk_prob": True, "num_experts_per_tok": 10}))
    return replace(read_hybrid(config), moe=with_shared_expert(config, moe))


def fused_projections(config: LinearAttentionConfig, shard: HeadShard) -> Projections:
    """The files go by key head: its query and key, then the values and z of its value heads. Likewise b, then a."""
    group, key_heads = config.num_value_heads // config.num_key_heads, shard.shared.stop - shard.shared.start
    own = slice(first := shard.heads.own.start - shard.shared.start * group, first + shard.heads.size)

    def part(name: str, key_dims: list[int], value_dim: int) -> Part:
        widths = [*key_dims, group * value_dim, group * value_dim]
        *keys, one, other = torch.arange(key_heads * sum(widths)).view(key_heads, -1).split_with_sizes(widths, 1)
        values = (rows.reshape(-1, value_dim)[own] for rows in (one, other))  # Ranks may share a key head.
        order = torch.cat([rows.flatten() for rows in (*keys, *values)])
        return Part(name, config.num_key_heads * sum(widths), shard.shared_columns(sum(widths)), order)

    return [part("in_proj_qkvz", [config.key_head_dim] * 2, config.value_head_dim)], [part("in_proj_ba", [], 1)]


def _with_fused_gates(config: LinearAttentionConfig, shard: HeadShard) -> Projections:
    """As GGUF has them, but for its first files."""
    return separate_projections(config, shard)[0], fused_projections(config, shard)[1]


def build_next(scope: Scope, config: HybridConfig) -> Decoder:
    first = min(config.linear_attention.layers, default=0)
    is_cut = scope.has(f"model.layers.{first}.linear_attn.in_proj_z.weight")
    return build(scope, config, _with_fused_gates if is_cut else fused_projections)


def from_gguf(gguf: Translation) -> None:
    describe_hybrid(gguf, "Qwen3NextForCausalLM", "qwen3_next")


QWEN3_NEXT = Family(read_next, build_next, ("qwen3_next",), mtp=MTP)
