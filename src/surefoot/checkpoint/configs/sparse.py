"""The shapes of DeepSeek-V4's attention and of its hyper-connections."""

from dataclasses import dataclass

from surefoot.checkpoint.configs.decoder import DecoderConfig
from surefoot.checkpoint.configs.rope import RopeConfig


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    head_dim: int
    picks: int


@dataclass(frozen=True)
class Compression:
    ratio: int
    indexer: IndexerConfig | None  # With one, groups overlap and a query sees only the summaries that it picks.


@dataclass(frozen=True)
class HyperConfig:
    streams: int
    rounds: int
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class SparseDecoderConfig(DecoderConfig):
    """`rope` is that of the layers without summaries."""

    query_rank: int
    output_groups: int
    output_rank: int  # Of each group.
    window: int
    compressions: tuple[Compression | None, ...]  # For each layer.
    compressed_rope: RopeConfig
    hyper: HyperConfig
    table_routed: frozenset[int]  # The layers in which a token's id fixes its experts.
