"""DeepSeek-V2 and -Lite, and GLM4-MoE-Lite, which differs only in its router."""

from collections.abc import Iterable
from dataclasses import replace

from surefoot.checkpoint.config import Config
from surefoot.layers.config import DecoderConfig, MLAConfig, MoEConfig
from surefoot.layers.mla import MLA
from surefoot.layers.rope import YarnScaling
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder, pre_norm_decoder
from surefoot.models.registry import Family
from surefoot.ops.moe import Routing, ScoringFunc


def read_deepseek(config: Config) -> DecoderConfig:
    config.require("scoring_func", "softmax")
    config.require("moe_layer_freq", 1)
    config.require("norm_topk_prob", False)  # Its implementations disagree on what true means.
    config.require("topk_method", "greedy", "group_limited_greedy")
    routing = Routing(scale=config.number("routed_scaling_factor", 1.0))
    if config.text("topk_method", "greedy") != "greedy":
        routing = routing._replace(groups=config.integer("n_group"), kept_groups=config.integer("topk_group"))
    layers = range(config.integer("first_k_dense_replace", 0, minimum=0), config.integer("num_hidden_layers"))
    config = config.with_defaults({"n_shared_experts": 2}).without("n_group", "topk_group")
    return _read_shared(config, layers, routing, rotates_pairs=True)


def read_glm(config: Config) -> DecoderConfig:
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


def _read_shared(config: Config, layers: Iterable[int], routing: Routing, rotates_pairs: bool) -> DecoderConfig:
    rotated = {"head_dim": config.integer("qk_rope_head_dim")}
    decoder = DecoderConfig.read(config.without("head_dim", "qk_head_dim").with_defaults(rotated))
    config.refuse("llama_4_scaling")  # vLLM applies it, and transformers does not.
    if not isinstance(decoder.rope.scaling, YarnScaling):  # With any other scaling it is the other way round.
        rope = config.section("rope_scaling") or config.section("rope_parameters")
        rope.refuse("mscale_all_dim")
    config.require("num_key_value_heads", decoder.num_heads)
    experts = MoEConfig.read(config, layers, routing)
    shared_width = experts.width * config.integer("n_shared_experts", minimum=0)
    experts = replace(experts, shared_width=shared_width, biased_choice=routing.score == ScoringFunc.SIGMOID)
    return replace(decoder, experts=experts, latent=MLAConfig.read(config, rotates_pairs))


def build(scope: Scope, config: DecoderConfig) -> Decoder:
    latent = config.latent
    assert latent is not None
    return pre_norm_decoder(scope, config, lambda layer, _, rope: MLA(layer / "self_attn", config, latent, rope))


def build_glm(scope: Scope, config: DecoderConfig) -> Decoder:
    scope.weights.skip_all(f"model.layers.{config.num_layers}.")  # For multi-token prediction.
    return build(scope, config)


DEEPSEEK_V2 = Family(read_deepseek, build, ("deepseek_v2",))
GLM4_MOE_LITE = Family(read_glm, build_glm, ("glm4_moe_lite",))
