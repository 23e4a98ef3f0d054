"""Qwen3.5, dense and MoE: Gated DeltaNet layers among gated attention ones. Of a multimodal model, only the text."""

from dataclasses import dataclass, replace

from surefoot.checkpoint.config import Config
from surefoot.layers.attention import Attention
from surefoot.layers.linear import GatheredLinear
from surefoot.layers.linear_attention import (
    GatedDeltaNet,
    LinearAttentionConfig,
    ProjectionLayout,
    separate_projections,
)
from surefoot.layers.mlp import MLPConfig
from surefoot.layers.moe import MoEConfig, mlp_or_moe
from surefoot.layers.norm import NormConfig
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.layers.step import Sublayer
from surefoot.models.chain.model import NormedPair, Wiring, mtp_wiring
from surefoot.models.decoder import Decoder, PreNormLayer
from surefoot.models.llama import LlamaConfig, read_llama_like
from surefoot.models.registry import Family, Mtp
from surefoot.ops.moe import Routing

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768}
_KINDS = ("linear_attention", "full_attention")


@dataclass(frozen=True, kw_only=True)
class HybridConfig(LlamaConfig):
    linear_attention: LinearAttentionConfig


def read_dense(config: Config) -> HybridConfig:
    config.text_model().require("mlp_only_layers", [])
    return read_hybrid(config)


def read_hybrid(config: Config) -> HybridConfig:
    text = config.text_model().with_defaults(_DEFAULTS)
    text.require("attn_output_gate", True)
    text.require("output_gate_type", "silu", "swish")
    llama = read_llama_like(text.without("layer_types", "mlp_bias"), partial_rope=True)
    interval = text.integer("full_attention_interval", 4)
    usual = [_KINDS[(index + 1) % interval == 0] for index in range(llama.num_hidden_layers)]
    kinds = text.layer_kinds("layer_types", _KINDS, usual)
    if "full_attention" not in kinds:
        raise text.error("layer_types", "but at least one layer must have full attention. Use another model.")
    llama = replace(
        llama,
        tie_word_embeddings=config.flag("tie_word_embeddings", llama.tie_word_embeddings),
        norm_offset=1.0,
        attention=replace(llama.attention, qk_norm=NormConfig(llama.rms_norm_eps, offset=1.0), attn_output_gate=True),
    )
    linear_layers = (index for index, kind in enumerate(kinds) if kind == "linear_attention")
    return HybridConfig(**vars(llama), linear_attention=LinearAttentionConfig.read(text, linear_layers))


def read_moe(config: Config) -> HybridConfig:
    dense, text = read_dense(config), config.text_model()
    text.require("norm_topk_prob", True)
    text.require("decoder_sparse_step", 1)
    moe = MoEConfig.read(text, range(dense.num_hidden_layers), Routing(renormalize=True))
    return replace(dense, moe=with_gated_shared_expert(text, moe))


def with_gated_shared_expert(config: Config, moe: MoEConfig) -> MoEConfig:
    shared = MLPConfig(config.integer("shared_expert_intermediate_size"))
    return replace(moe, shared_experts=shared, shared_expert_gate=True)


def build(scope: Scope, config: HybridConfig, projections: ProjectionLayout = separate_projections) -> Decoder:
    scope.weights.skip_all("model.visual.")
    scope.weights.skip_all("mtp.")
    rope, width = load_rope(scope, config.rope, config.head_dim), config.hidden_size

    def build_layer(layer: Scope, index: int) -> PreNormLayer:
        attention: Sublayer
        if index in config.linear_attention.layers:
            attention = GatedDeltaNet(
                layer / "linear_attn", config.linear_attention, width, config.rms_norm_eps, projections
            )
        else:
            attention = Attention(layer / "self_attn", config.attention, width, rope)
        return PreNormLayer(layer, config, attention, mlp_or_moe(layer / "mlp", config.mlp, config.moe, width, index))

    return Decoder(scope, config, build_layer)


def build_mtp(scope: Scope, config: HybridConfig, target: Decoder) -> Wiring:
    width, layer = config.hidden_size, scope / "layers.0"
    attention = Attention(layer / "self_attn", config.attention, width, load_rope(scope, config.rope, config.head_dim))
    return mtp_wiring(
        target,
        NormedPair(scope, config, "pre_fc_norm_embedding", "pre_fc_norm_hidden"),
        GatheredLinear(scope, 2 * width, "fc", width),
        PreNormLayer(layer, config, attention, mlp_or_moe(layer / "mlp", config.mlp, config.moe, width, 0)),
        config.norm(scope / "norm"),
    )


MTP = Mtp(lambda _: "mtp", "fc.weight", build_mtp)
QWEN3_5 = Family(read_dense, build, ("qwen3_5", "qwen3_5_text"), mtp=MTP)
QWEN3_5_MOE = Family(read_moe, build, ("qwen3_5_moe", "qwen3_5_moe_text"), mtp=MTP)
