"""Reads DeepSeek-V4's config.json, as released and as transformers saves it."""

from dataclasses import dataclass, replace

from surefoot.checkpoint.config import Config
from surefoot.layers.config import DecoderConfig, MoEConfig
from surefoot.layers.rope import RopeConfig, YarnScaling, read_rope_scaling, read_rope_theta
from surefoot.models.dflash.config import BlockDrafterConfig, LayerMask
from surefoot.ops.activation import Bounds
from surefoot.ops.hyper_connections import MOST_RESIDUALS
from surefoot.ops.moe import Routing, ScoringFunc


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


_SLIDING, _INDEXED, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_KIND_OF_RATIO = {0: _SLIDING, 4: _INDEXED, 128: _HEAVY}
_DEFAULTS = {"head_dim": 512, "num_key_value_heads": 1, "max_position_embeddings": 1 << 20}
_NOT_LLAMAS = ("rope_parameters", "rope_scaling", "partial_rotary_factor", "sliding_window", "layer_types")


def read_decoder(config: Config) -> SparseDecoderConfig:
    for name, supported in (("num_key_value_heads", 1), ("n_shared_experts", 1), ("norm_topk_prob", True)):
        config.require(name, supported)
    config.require("scoring_func", "sqrtsoftplus")
    config.require("topk_method", "noaux_tc")
    config.refuse("attention_bias")
    config = config.with_defaults(_DEFAULTS)
    decoder = DecoderConfig.read(config.without(*_NOT_LLAMAS))
    rope, compressed_rope = _read_ropes(config, decoder)
    decoder = replace(decoder, rope=rope, experts=_read_experts(config, decoder.num_layers))
    groups, streams = config.integer("o_groups", 8), config.integer("hc_mult", 4)
    if decoder.num_heads % groups:
        raise config.error("o_groups", f"which does not divide the {decoder.num_heads} heads. Fix the file.")
    if streams > MOST_RESIDUALS:
        raise config.error("hc_mult", f"but at most {MOST_RESIDUALS} streams are supported. Use another model.")
    hashed = config.integer("num_hash_layers", 3, minimum=0)
    usual = ["hash_moe" if index < hashed else "moe" for index in range(decoder.num_layers)]
    routers = config.layer_kinds("mlp_layer_types", ("hash_moe", "moe"), usual)
    return SparseDecoderConfig(
        **vars(decoder),
        query_rank=config.integer("q_lora_rank", 1024),
        output_groups=groups,
        output_rank=config.integer("o_lora_rank", 1024),
        window=config.integer("sliding_window", 128),
        compressions=_read_compressions(config, decoder),
        compressed_rope=compressed_rope,
        hyper=HyperConfig(streams, config.integer("hc_sinkhorn_iters", 20), config.number("hc_eps", 1e-6)),
        table_routed=frozenset(index for index, kind in enumerate(routers) if kind == "hash_moe"),
    )


def read_dspark(config: Config) -> BlockDrafterConfig | None:
    """None for a release whose mtp layers are no DSpark."""
    if "dspark_block_size" not in config:
        return None
    target = read_decoder(config)
    taps, mask = (
        config.integers("dspark_target_layer_ids", minimum=-1),
        config.integer("dspark_noise_token_id", minimum=0),
    )
    if max(taps) >= target.num_layers:
        raise config.error("dspark_target_layer_ids", f"but there are only {target.num_layers} layers. Fix the file.")
    if mask >= target.vocab_size:
        raise config.error("dspark_noise_token_id", f"but there are only {target.vocab_size:,} tokens. Fix the file.")
    # Not num_nextn_predict_layers, which releases with three layers give as 1.
    layers = config.integer("n_mtp_layers", 3)
    return BlockDrafterConfig(
        method="dspark",
        decoder=replace(target, num_layers=layers, compressions=(None,) * layers, table_routed=frozenset()),
        masks=(LayerMask(causal=False, window=target.window),) * layers,
        target_hidden_size=target.hidden_size,
        num_target_layers=target.num_layers,
        aux_layers=tuple(taps),
        block_size=config.integer("dspark_block_size"),
        mask_token_id=mask,
        sample_from_anchor=True,
        draft_vocab_size=target.vocab_size,
        markov_rank=config.integer("dspark_markov_rank", 256),
        confidence_head=config.flag("enable_confidence_head", True),
        confidence_with_markov=True,
    )


def _read_experts(config: Config, layers: int) -> MoEConfig:
    routing = Routing(ScoringFunc.SQRT_SOFTPLUS, renormalize=True, scale=config.number("routed_scaling_factor", 1.5))
    experts, limit = MoEConfig.read(config, range(layers), routing), config.number("swiglu_limit", 10.0)
    return replace(experts, shared_width=experts.width, biased_choice=True, bounds=Bounds(limit, limit))


def _read_ropes(config: Config, decoder: DecoderConfig) -> tuple[RopeConfig, RopeConfig]:
    """Of the layers without summaries, and of those with them."""
    share = config.number("partial_rotary_factor", config.integer("qk_rope_head_dim", 64) / decoder.head_dim)
    if int(decoder.head_dim * share) not in range(2, decoder.head_dim + 1, 2):
        name = "partial_rotary_factor" if "partial_rotary_factor" in config else "qk_rope_head_dim"
        raise config.error(name, f"which is no even part of a head of {decoder.head_dim}. Fix the file.")
    saved = config.section("rope_parameters")
    is_split = not config.section("rope_scaling") and "main" in saved and "compress" in saved
    sections = (
        [saved.section("main"), saved.section("compress")] if is_split else [config.section("rope_scaling") or saved]
    )
    for section in sections:
        section.require("truncate", True)  # In this family, transformers and vLLM take it to be.
    if is_split:
        config = config.without("compress_rope_theta")
        plain, compressed = (_read_split_rope(config, section, decoder, share) for section in sections)
        return plain, compressed
    scaling = RopeConfig.read(config, decoder.max_positions, partial=True).scaling
    if isinstance(scaling, YarnScaling):
        scaling = replace(scaling, attention_factor=sections[0].number("attention_factor", 1.0))
    return replace(decoder.rope, share=share), RopeConfig(
        config.number("compress_rope_theta", 160000.0), scaling, share
    )


def _read_split_rope(config: Config, section: Config, decoder: DecoderConfig, share: float) -> RopeConfig:
    """As transformers saves it, with a section for each kind of layer."""
    section.require("partial_rotary_factor", share)
    theta = read_rope_theta(section, config)
    return RopeConfig(theta, read_rope_scaling(Config({}), section, decoder.max_positions), share)


def _read_compressions(config: Config, decoder: DecoderConfig) -> tuple[Compression | None, ...]:
    usual = [_INDEXED if index > 2 and index % 2 else _HEAVY for index in range(decoder.num_layers)]
    if "compress_ratios" in config:
        ratios = config.integers("compress_ratios", minimum=0)  # The list goes on into the mtp layers.
        if len(ratios) < len(usual) or not _KIND_OF_RATIO.keys() >= set(ratios):
            raise config.error("compress_ratios", f"but each of {len(usual)} layers needs 0, 4 or 128. Fix the file.")
        usual = [_KIND_OF_RATIO[ratio] for ratio in ratios[: len(usual)]]
    kinds = config.layer_kinds("layer_types", list(_KIND_OF_RATIO.values()), usual)
    if set(kinds) == {_SLIDING}:
        name = "layer_types" if "layer_types" in config else "compress_ratios"
        raise config.error(name, "but at least one layer must have summaries. Use another model.")
    indexer = IndexerConfig(
        config.integer("index_n_heads", 64), config.integer("index_head_dim", 128), config.integer("index_topk", 512)
    )
    if indexer.head_dim < decoder.rotary_dim or indexer.head_dim % 2:
        raise config.error("index_head_dim", f"but it must be even, and at least {decoder.rotary_dim}. Fix the file.")
    rates = config.section("compress_rates")
    by_kind = {
        _INDEXED: Compression(
            config.integer("compress_rate_csa", rates.integer(_INDEXED, 4, minimum=2), minimum=2), indexer
        ),
        _HEAVY: Compression(
            config.integer("compress_rate_hca", rates.integer(_HEAVY, 128, minimum=2), minimum=2), None
        ),
    }
    return tuple(map(by_kind.get, kinds))
