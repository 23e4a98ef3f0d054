"""DeepSeek-V2 and -Lite: MLA and MoE."""

from dataclasses import dataclass, replace

from surefoot.checkpoint.config import Config
from surefoot.layers.mla import MLA, MLAConfig
from surefoot.layers.mlp import MLPConfig
from surefoot.layers.moe import MoEConfig, mlp_or_moe
from surefoot.layers.rope import RopeConfig, YarnScaling, load_rope, rope_section
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder, DecoderConfig, PreNormLayer
from surefoot.models.registry import Family
from surefoot.ops.moe import Routing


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
    shared = config.integer("n_shared_experts", 2, minimum=0), config.flag("mlp_bias", False)
    moe = MoEConfig.read(config, layers, routing).with_shared_experts(*shared)
    return read_deepseek_like(config.without("n_group", "topk_group"), moe, rope_interleave=True)


def read_deepseek_like(config: Config, moe: MoEConfig, rope_interleave: bool) -> DeepseekV2Config:
    rotated, rope = {"head_dim": config.integer("qk_rope_head_dim")}, RopeConfig.read(config)
    decoder = DecoderConfig.read(config.without("head_dim", "qk_head_dim").with_defaults(rotated), rope)
    config.refuse("llama_4_scaling")  # vLLM applies it, and transformers does not.
    if not isinstance(rope.scaling, YarnScaling):  # With any other scaling it is the other way round.
        rope_section(config).refuse("mscale_all_dim")
    return DeepseekV2Config(
        **vars(decoder),
        rope=rope,
        attention=replace(MLAConfig.read(config, decoder.num_attention_heads, rope), rope_interleave=rope_interleave),
        mlp=MLPConfig.read(config),
        moe=moe,
    )


def build(scope: Scope, config: DeepseekV2Config) -> Decoder:
    rope, width = load_rope(scope, config.rope, config.head_dim), config.hidden_size

    def build_layer(layer: Scope, index: int) -> PreNormLayer:
        attention = MLA(layer / "self_attn", config.attention, width, rope)
        return PreNormLayer(layer, config, attention, mlp_or_moe(layer / "mlp", config.mlp, config.moe, width, index))

    return Decoder(scope, config, build_layer)


DEEPSEEK_V2 = Family(read_deepseek, build, ("deepseek_v2",))
