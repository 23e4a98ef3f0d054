"""Qwen3.5, dense and MoE: Gated DeltaNet layers among gated attention ones. Of a multimodal model, only the text."""

from dataclasses import replace

from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.layers.attention import Attention
from surefoot.layers.config import DecoderConfig, DeltaConfig, MoEConfig
from surefoot.layers.linear_attention import GatedDeltaNet
from surefoot.layers.scope import Scope
from surefoot.layers.step import Sublayer
from surefoot.models.decoder import Decoder, pre_norm_decoder
from surefoot.models.registry import Family
from surefoot.ops.moe import Routing

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768}
_KINDS = ("linear_attention", "full_attention")


def read_dense(config: Config) -> DecoderConfig:
    text = config.text_model().with_defaults(_DEFAULTS)
    text.require("attn_output_gate", True)
    text.require("mlp_only_layers", [])
    text.require("output_gate_type", "silu", "swish")
    decoder = DecoderConfig.read(text.without("layer_types", "mlp_bias"), partial_rope=True)
    interval = text.integer("full_attention_interval", 4)
    usual = [_KINDS[(index + 1) % interval == 0] for index in range(decoder.num_layers)]
    kinds = text.layer_kinds("layer_types", _KINDS, usual)
    if "full_attention" not in kinds:
        raise text.error("layer_types", "but at least one layer must have full attention. Use another model.")
    return replace(
        decoder,
        tie_embeddings=config.flag("tie_word_embeddings", decoder.tie_embeddings),
        norm_offset=1.0,
        norms_heads=True,
        gates_attention=True,
        delta=DeltaConfig.read(text, (index for index, kind in enumerate(kinds) if kind == "linear_attention")),
    )


def read_moe(config: Config) -> DecoderConfig:
    decoder, text = read_dense(config), config.text_model()
    text.require("norm_topk_prob", True)
    text.require("decoder_sparse_step", 1)
    experts = MoEConfig.read(text, range(decoder.num_layers), Routing(renormalize=True))
    shared_width = text.integer("shared_expert_intermediate_size")
    return replace(decoder, experts=replace(experts, shared_width=shared_width, gated_shared=True))


def build(scope: Scope, config: DecoderConfig) -> Decoder:
    def mixer(layer: Scope, index: int, rope: Tensor) -> Sublayer:
        if config.delta and index in config.delta.layers:
            return GatedDeltaNet(layer / "linear_attn", config.delta, config.hidden_size, config.norm_eps)
        return Attention(layer / "self_attn", config, rope)

    scope.weights.skip_all("model.visual.")
    scope.weights.skip_all("mtp.")
    return pre_norm_decoder(scope, config, mixer)


QWEN3_5 = Family(read_dense, build, ("qwen3_5", "qwen3_5_text"))
QWEN3_5_MOE = Family(read_moe, build, ("qwen3_5_moe", "qwen3_5_moe_text"))
