"""The config of Kimi-Linear and of Kimi-K3's text model, as released and as transformers saves it."""

import math
from dataclasses import dataclass, replace

from surefoot.checkpoint.config import Config
from surefoot.layers.linear_attention import LinearAttentionConfig
from surefoot.layers.mla import MLAConfig
from surefoot.layers.mlp import MLPConfig
from surefoot.layers.moe import MoEConfig, read_moe_layers
from surefoot.models.decoder import DecoderConfig
from surefoot.ops.activation import SILU, ActFn, Activation
from surefoot.ops.moe import Routing, ScoringFunc

_KINDS = {"linear_attention": "kda_layers", "full_attention": "full_attn_layers"}
# Those that are read here, and those that the models' own code ignores.
_OWN_FIELDS = ("head_dim", "layer_types", "max_position_embeddings")
_IDLE_FIELDS = ("rope_parameters", "rope_scaling", "rope_theta", "original_max_position_embeddings", "qk_head_dim")


@dataclass(frozen=True, kw_only=True)
class KimiConfig(DecoderConfig):
    attention: MLAConfig
    linear_attention: LinearAttentionConfig
    mlp: MLPConfig
    moe: MoEConfig
    # Kimi-Linear has none of these.
    mla_use_output_gate: bool = False
    use_full_rank_gate: bool = False  # Of the linear attention's output.
    routed_expert_hidden_size: int | None = None  # Of those experts' inputs and outputs.
    latent_moe_use_norm: bool = False  # Whether their sum is normalised at that width.
    attn_res_block_size: int | None = None  # The layers in each residual block.


def read_kimi(config: Config) -> KimiConfig:
    text = config.text_model().with_defaults({"rms_norm_eps": 1e-5})
    text.require("mla_use_nope", True)
    text.require("partial_rotary_factor", 1)
    text.require("hidden_act", "silu", "swish", "situ")
    text.refuse("dsa_config")
    usual = {
        "head_dim": text.integer("qk_rope_head_dim"),
        "max_position_embeddings": text.integer(text.spelling("model_max_length", "max_position_embeddings"), 1 << 20),
    }
    decoder = DecoderConfig.read(text.without(*_OWN_FIELDS, *_IDLE_FIELDS).with_defaults(usual), rope=None)
    decoder = replace(decoder, tie_word_embeddings=config.flag("tie_word_embeddings", decoder.tie_word_embeddings))
    attention = MLAConfig.read(text, decoder.num_attention_heads, rope=None)
    activation = SILU
    if text.text("hidden_act", "silu") == "situ":
        bounds = text.number("activation_situ_beta", 1.0), text.number("activation_situ_linear_beta")
        activation = Activation(ActFn.SITU, *bounds)

    def optional(name: str) -> int | None:
        return text.integer(name) if name in text else None

    return KimiConfig(
        **vars(decoder),
        attention=attention,
        linear_attention=_read_linear_attention(text, decoder.num_hidden_layers),
        mlp=replace(MLPConfig.read(text.without("hidden_act", "mlp_bias")), activation=activation),
        moe=_read_moe(text, decoder.num_hidden_layers, activation),
        mla_use_output_gate=text.flag("mla_use_output_gate", False),
        use_full_rank_gate=text.section("linear_attn_config").flag("use_full_rank_gate", False),
        routed_expert_hidden_size=optional("routed_expert_hidden_size"),
        latent_moe_use_norm=text.flag("latent_moe_use_norm", False),
        attn_res_block_size=optional("attn_res_block_size"),
    )


def _read_linear_attention(config: Config, num_layers: int) -> LinearAttentionConfig:
    section = config.section("linear_attn_config")
    kinds = config.layer_kinds("layer_types", list(_KINDS), _listed_kinds(section, num_layers))
    if "full_attention" not in kinds:
        source, name = (config, "layer_types") if "layer_types" in config else (section, "full_attn_layers")
        raise source.error(name, "but at least one layer must have full attention. Use another model.")
    heads = section.integer("num_heads", config.integer("linear_num_heads", 32))
    head_dim = section.integer("head_dim", config.integer("linear_head_dim", 128))
    kernel_size = section.integer(
        "short_conv_kernel_size", config.integer("linear_conv_kernel_dim", 4, minimum=2), minimum=2
    )
    bound = section.raw("gate_lower_bound")
    if bound is not None and not (isinstance(bound, int | float) and -math.inf < bound < 0):
        raise section.error("gate_lower_bound", "but it must be a number below 0. Fix the file.")
    layers = frozenset(index for index, kind in enumerate(kinds) if kind == "linear_attention")
    return LinearAttentionConfig(
        layers, heads, heads, head_dim, head_dim, kernel_size, None if bound is None else float(bound)
    )


def _listed_kinds(section: Config, num_layers: int) -> list[str]:
    """The released lists count from 1. Without them, this is transformers' pattern."""
    if not any(name in section for name in _KINDS.values()):
        return ["full_attention" if index and index % 4 == 0 else "linear_attention" for index in range(num_layers)]
    lists = {kind: section.integers(name, minimum=1) for kind, name in _KINDS.items() if section.raw(name)}
    kinds = []
    for number in range(1, num_layers + 1):
        found = [kind for kind, numbers in lists.items() if number in numbers]
        if len(found) != 1:
            raise section.error(
                "kda_layers", f"but layer {number} must be either there or in full_attn_layers. Fix the file."
            )
        kinds += found
    return kinds


def _read_moe(config: Config, num_layers: int, activation: Activation) -> MoEConfig:
    config.require("moe_router_activation_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("moe_layer_freq", 1)
    routing = Routing(
        ScoringFunc.SIGMOID,
        renormalize=config.flag(config.spelling("moe_renormalize", "norm_topk_prob"), True),
        scale=config.number("routed_scaling_factor", 2.446),
        groups=config.integer(config.spelling("num_expert_group", "n_group"), 1),
        kept_groups=config.integer("topk_group", 1),
        group_best=2,
    )
    if not config.flag("use_grouped_topk", True) and routing.kept_groups < routing.groups:
        config.require("use_grouped_topk", True)  # Its implementations disagree on what false means.
    layers = read_moe_layers(config, config.integer("first_k_dense_replace", 1, minimum=0), num_layers)
    moe = MoEConfig.read(config, layers, routing, config.spelling("num_experts_per_token", "num_experts_per_tok"))
    shared = config.integer(config.spelling("num_shared_experts", "n_shared_experts"), 1, minimum=0)
    return replace(moe, e_score_correction_bias=True, activation=activation).with_shared_experts(shared)
