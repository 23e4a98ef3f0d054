"""DeepSeek-V2 and -Lite, and GLM4-MoE-Lite, which differs only in its router: MLA and MoE."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from surefoot.checkpoint.config import Config
from surefoot.layers.linear import GatheredLinear
from surefoot.layers.mla import MLA, MLAConfig
from surefoot.layers.mlp import MLPConfig
from surefoot.layers.moe import MoE, MoEConfig, mlp_or_moe
from surefoot.layers.rope import RopeConfig, YarnScaling, load_rope
from surefoot.layers.scope import Scope
from surefoot.models.chain.model import NormedPair, Wiring, mtp_wiring
from surefoot.models.decoder import Decoder, DecoderConfig, PreNormLayer
from surefoot.models.registry import Family, Mtp
from surefoot.ops.moe import Routing, ScoringFunc


@dataclass(frozen=True, kw_only=True)
class DeepseekV2Config(DecoderConfig):
    """`head_dim` is the rotated part of a head."""

    rope: RopeConfig
    attention: MLAConfig
    mlp: MLPConfig
    moe: MoEConfig


def read_deepseek(config: Config) -> DeepseekV2Config:
    config.require("scoring_func", "softmax")
    config.require("moe_layer_freq", 1)
    config.require("norm_topk_prob", False)  # Its implementations disagree on what true means.
    config.require("topk_method", "greedy", "group_limited_greedy")
    routing = Routing(scale=config.number("routed_scaling_factor", 1.0))
    if config.text("topk_method", "greedy") != "greedy":
        routing = routing._replace(groups=config.integer("n_group"), kept_groups=config.integer("topk_group"))
    layers = range(config.integer("first_k_dense_replace", 0, minimum=0), config.integer("num_hidden_layers"))
    config = config.with_defaults({"n_shared_experts": 2}).without("n_group", "topk_group")
    return _read_shared(config, layers, routing, rope_interleave=True)


def read_glm(config: Config) -> DeepseekV2Config:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    routing = Routing(
        ScoringFunc.SIGMOID,
        renormalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.8),
        groups=config.integer("n_group", 1),
        kept_groups=config.integer("topk_group", 1),
        group_best=2,
    )
    dense = config.integer("first_k_dense_replace", 1, minimum=0)
    usual = ["dense" if index < dense else "sparse" for index in range(config.integer("num_hidden_layers"))]
    kinds = config.layer_kinds("mlp_layer_types", ("dense", "sparse"), usual)
    config = config.with_defaults({"n_shared_experts": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 202752})
    layers = [index for index, kind in enumerate(kinds) if kind == "sparse"]
    return _read_shared(config.without("mlp_bias"), layers, routing, config.flag("rope_interleave", True))


def _read_shared(config: Config, layers: Iterable[int], routing: Routing, rope_interleave: bool) -> DeepseekV2Config:
    rotated, rope = {"head_dim": config.integer("qk_rope_head_dim")}, RopeConfig.read(config)
    decoder = DecoderConfig.read(config.without("head_dim", "qk_head_dim").with_defaults(rotated), rope)
    config.refuse("llama_4_scaling")  # vLLM applies it, and transformers does not.
    if not isinstance(rope.scaling, YarnScaling):  # With any other scaling it is the other way round.
        (config.section("rope_scaling") or config.section("rope_parameters")).refuse("mscale_all_dim")
    mlp, moe = MLPConfig.read(config), MoEConfig.read(config, layers, routing)
    moe = moe.with_shared_experts(config.integer("n_shared_experts", minimum=0), mlp.bias)
    return DeepseekV2Config(
        **vars(decoder),
        rope=rope,
        attention=replace(MLAConfig.read(config, decoder.num_attention_heads, rope), rope_interleave=rope_interleave),
        mlp=mlp,
        moe=replace(moe, e_score_correction_bias=routing.scoring_func == ScoringFunc.SIGMOID),
    )


def build(scope: Scope, config: DeepseekV2Config) -> Decoder:
    rope, width = load_rope(scope, config.rope, config.head_dim), config.hidden_size

    def build_layer(layer: Scope, index: int) -> PreNormLayer:
        attention = MLA(layer / "self_attn", config.attention, width, rope)
        return PreNormLayer(layer, config, attention, mlp_or_moe(layer / "mlp", config.mlp, config.moe, width, index))

    return Decoder(scope, config, build_layer)


def build_glm(scope: Scope, config: DeepseekV2Config) -> Decoder:
    scope.weights.skip_all(f"{_mtp_prefix(config)}.")
    return build(scope, config)


def build_mtp(scope: Scope, config: DeepseekV2Config, target: Decoder) -> Wiring:
    """The files may repeat the target's embeddings and head in it."""
    width = config.hidden_size
    attention = MLA(scope / "self_attn", config.attention, width, load_rope(scope, config.rope, config.head_dim))
    return mtp_wiring(
        target,
        NormedPair(scope, config, "enorm", "hnorm"),
        GatheredLinear(scope, 2 * width, "eh_proj", width),
        PreNormLayer(scope, config, attention, MoE(scope / "mlp", config.moe, width)),
        config.norm(scope / "shared_head.norm"),
    )


def _mtp_prefix(config: DeepseekV2Config) -> str:
    return f"model.layers.{config.num_hidden_layers}"


DEEPSEEK_V2 = Family(read_deepseek, build, ("deepseek_v2",))
GLM4_MOE_LITE = Family(read_glm, build_glm, ("glm4_moe_lite",), mtp=Mtp(_mtp_prefix, "eh_proj.weight", build_mtp))
