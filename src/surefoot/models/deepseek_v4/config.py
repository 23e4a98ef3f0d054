"""Reads DeepSeek-V4's config.json, as released and as transformers saves it."""

from dataclasses import dataclass, replace

from surefoot.checkpoint.config import Config
from surefoot.layers.mlp import MLPConfig
from surefoot.layers.moe import MoEConfig
from surefoot.layers.rope import RopeConfig, YarnScaling, read_rope_scaling, read_rope_theta, rope_section
from surefoot.models.decoder import DecoderConfig
from surefoot.models.dflash.config import BlockDrafterConfig
from surefoot.ops.activation import Activation
from surefoot.ops.hyper_connections import MOST_RESIDUALS
from surefoot.ops.moe import Routing, ScoringFunc
from surefoot.ops.paged_attention import AttentionMask

_SLIDING, _INDEXED, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_KIND_OF_RATIO = {0: _SLIDING, 4: _INDEXED, 128: _HEAVY}
_DEFAULTS = {"head_dim": 512, "num_key_value_heads": 1, "max_position_embeddings": 1 << 20}
_NOT_LLAMAS = ("rope_parameters", "rope_scaling", "partial_rotary_factor", "sliding_window", "layer_types")


@dataclass(frozen=True)
class IndexerConfig:
    n_heads: int
    head_dim: int
    topk: int


@dataclass(frozen=True)
class Compression:
    ratio: int
    indexer: IndexerConfig | None  # With one, groups overlap and a query sees only the compressed KV that it picks.


@dataclass(frozen=True)
class HyperConnectionConfig:
    mult: int  # How many residuals a token has.
    sinkhorn_iters: int
    eps: float


@dataclass(frozen=True, kw_only=True)
class DeepseekV4Config(DecoderConfig):
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int  # Of each group.
    sliding_window: int
    compressions: tuple[Compression | None, ...]  # For each layer.
    rope: RopeConfig  # Of the layers without compressed KV.
    compress_rope: RopeConfig
    hc: HyperConnectionConfig
    moe: MoEConfig
    hash_layers: frozenset[int]  # Those in which a token's id fixes its experts.


def read_deepseek_v4(config: Config) -> DeepseekV4Config:
    for name, supported in (("num_key_value_heads", 1), ("n_shared_experts", 1), ("norm_topk_prob", True)):
        config.require(name, supported)
    config.require("scoring_func", "sqrtsoftplus")
    config.require("topk_method", "noaux_tc")
    config.refuse("attention_bias")
    config = config.with_defaults(_DEFAULTS)
    llama = config.without(*_NOT_LLAMAS)
    plain_rope = RopeConfig.read(llama)
    decoder = DecoderConfig.read(llama, plain_rope)
    rope, compress_rope = _read_ropes(config, decoder, plain_rope)
    groups, mult = config.integer("o_groups", 8), config.integer("hc_mult", 4)
    if decoder.num_attention_heads % groups:
        raise config.error("o_groups", f"which does not divide the {decoder.num_attention_heads} heads. Fix the file.")
    if mult > MOST_RESIDUALS:
        raise config.error("hc_mult", f"but it must be at most {MOST_RESIDUALS}. Use another model.")
    hashed = config.integer("num_hash_layers", 3, minimum=0)
    usual = ["hash_moe" if index < hashed else "moe" for index in range(decoder.num_hidden_layers)]
    routers = config.layer_kinds("mlp_layer_types", ("hash_moe", "moe"), usual)
    return DeepseekV4Config(
        **vars(decoder),
        q_lora_rank=config.integer("q_lora_rank", 1024),
        o_groups=groups,
        o_lora_rank=config.integer("o_lora_rank", 1024),
        sliding_window=config.integer("sliding_window", 128),
        compressions=_read_compressions(config, decoder, rope.rotary_dim(decoder.head_dim)),
        rope=rope,
        compress_rope=compress_rope,
        hc=HyperConnectionConfig(mult, config.integer("hc_sinkhorn_iters", 20), config.number("hc_eps", 1e-6)),
        moe=_read_moe(config, decoder.num_hidden_layers),
        hash_layers=frozenset(index for index, kind in enumerate(routers) if kind == "hash_moe"),
    )


def read_dspark(config: Config) -> BlockDrafterConfig | None:
    """None for a release whose mtp layers are no DSpark."""
    if "dspark_block_size" not in config:
        return None
    target = read_deepseek_v4(config)
    aux_layers = config.integers("dspark_target_layer_ids", minimum=-1)
    mask = config.integer("dspark_noise_token_id", minimum=0)
    if max(aux_layers) >= target.num_hidden_layers:
        raise config.error(
            "dspark_target_layer_ids", f"but there are only {target.num_hidden_layers} layers. Fix the file."
        )
    if mask >= target.vocab_size:
        raise config.error("dspark_noise_token_id", f"but there are only {target.vocab_size:,} tokens. Fix the file.")
    # Not num_nextn_predict_layers, which releases with three layers give as 1.
    layers = config.integer("n_mtp_layers", 3)
    return BlockDrafterConfig(
        method="dspark",
        decoder=replace(target, num_hidden_layers=layers, compressions=(None,) * layers, hash_layers=frozenset()),
        masks=(AttentionMask(causal=False, window=target.sliding_window),) * layers,
        target_hidden_size=target.hidden_size,
        num_target_layers=target.num_hidden_layers,
        aux_layers=tuple(aux_layers),
        block_size=config.integer("dspark_block_size"),
        mask_token_id=mask,
        sample_from_anchor=True,
        draft_vocab_size=target.vocab_size,
        markov_rank=config.integer("dspark_markov_rank", 256),
        confidence_head=config.flag("enable_confidence_head", True),
        confidence_with_markov=True,
    )


def _read_moe(config: Config, layers: int) -> MoEConfig:
    routing = Routing(ScoringFunc.SQRT_SOFTPLUS, renormalize=True, scale=config.number("routed_scaling_factor", 1.5))
    moe, limit = MoEConfig.read(config, range(layers), routing), config.number("swiglu_limit", 10.0)
    moe = replace(moe, e_score_correction_bias=True, activation=Activation(gate_bound=limit, up_bound=limit))
    return moe.with_shared_experts(1, MLPConfig.read(config).bias)


def _read_ropes(config: Config, decoder: DecoderConfig, rope: RopeConfig) -> tuple[RopeConfig, RopeConfig]:
    """Of the layers without compressed KV, and of those with it."""
    factor = config.number("partial_rotary_factor", config.integer("qk_rope_head_dim", 64) / decoder.head_dim)
    if int(decoder.head_dim * factor) not in range(2, decoder.head_dim + 1, 2):
        name = "partial_rotary_factor" if "partial_rotary_factor" in config else "qk_rope_head_dim"
        raise config.error(name, f"which is no even part of a head of {decoder.head_dim}. Fix the file.")
    saved = config.section("rope_parameters")
    is_split = not config.section("rope_scaling") and "main" in saved and "compress" in saved
    sections = [saved.section("main"), saved.section("compress")] if is_split else [rope_section(config)]
    for section in sections:
        section.require("truncate", True)  # In this family, transformers and vLLM take it to be.
    if is_split:
        config = config.without("compress_rope_theta")
        plain, compressed = (_read_split_rope(config, section, decoder, factor) for section in sections)
        return plain, compressed
    scaling = RopeConfig.read(config, partial=True).scaling
    if isinstance(scaling, YarnScaling):
        scaling = replace(scaling, attention_factor=sections[0].number("attention_factor", 1.0))
    compress_rope = RopeConfig(config.number("compress_rope_theta", 160000.0), scaling, factor)
    return replace(rope, partial_rotary_factor=factor), compress_rope


def _read_split_rope(config: Config, section: Config, decoder: DecoderConfig, factor: float) -> RopeConfig:
    """As transformers saves it, with a section for each kind of layer."""
    section.require("partial_rotary_factor", factor)
    theta = read_rope_theta(section, config)
    return RopeConfig(theta, read_rope_scaling(Config({}), section, decoder.max_positions), factor)


def _read_compressions(config: Config, decoder: DecoderConfig, rotary_dim: int) -> tuple[Compression | None, ...]:
    usual = [_INDEXED if index > 2 and index % 2 else _HEAVY for index in range(decoder.num_hidden_layers)]
    if "compress_ratios" in config:
        ratios = config.integers("compress_ratios", minimum=0)  # The list goes on into the mtp layers.
        if len(ratios) < len(usual) or not _KIND_OF_RATIO.keys() >= set(ratios):
            raise config.error("compress_ratios", f"but each of {len(usual)} layers needs 0, 4 or 128. Fix the file.")
        usual = [_KIND_OF_RATIO[ratio] for ratio in ratios[: len(usual)]]
    kinds = config.layer_kinds("layer_types", list(_KIND_OF_RATIO.values()), usual)
    if set(kinds) == {_SLIDING}:
        name = "layer_types" if "layer_types" in config else "compress_ratios"
        raise config.error(name, "but at least one layer must have compressed KV. Use another model.")
    indexer = IndexerConfig(
        config.integer("index_n_heads", 64), config.integer("index_head_dim", 128), config.integer("index_topk", 512)
    )
    if indexer.head_dim < rotary_dim or indexer.head_dim % 2:
        raise config.error("index_head_dim", f"but it must be even, and at least {rotary_dim}. Fix the file.")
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
