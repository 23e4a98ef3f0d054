"""The shape of Inkling's text model, from its released config or from the one that transformers saves."""

from dataclasses import dataclass, replace

from surefoot.checkpoint.config import Config
from surefoot.layers.mlp import MLPConfig
from surefoot.layers.moe import MoEConfig, read_moe_layers
from surefoot.layers.rope import RopeConfig
from surefoot.models.decoder import DecoderConfig
from surefoot.ops.moe import Routing, ScoringFunc

# Those of transformers.
_DEFAULTS = {
    **{"vocab_size": 201024, "hidden_size": 6144, "intermediate_size": 24576, "num_hidden_layers": 66},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072},
    **{"swa_num_attention_heads": 64, "swa_num_key_value_heads": 16, "swa_head_dim": 128},
    **{"moe_intermediate_size": 3072, "num_experts_per_tok": 6},
}
# transformers ignores these, and computes as if each had this value.
_FIXED = {
    **dict.fromkeys(("use_sconv", "use_embed_norm", "use_gate_bias", "use_global_scale"), True),
    **dict.fromkeys(("norm_after_topk", "shared_expert_sink", "inference_moe_w13_interleaved"), True),
    **{"q_bias": False, "o_bias": False, "gate_activation": "sigmoid", "shared_experts_size": 1},
}
# And these, which neither it nor vLLM computes with.
_IDLE = ("rms_norm_eps_moe_gate", "number_of_conv_states", "attention_bias", "mlp_bias")


@dataclass(frozen=True)
class RelativeAttentionConfig:
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    d_rel: int  # The width of a query's part for the bias.
    rel_extent: int  # Keys this far back, or further, have none.
    sliding_window: int | None = None
    log_scaling_n_floor: float = 1.0
    log_scaling_alpha: float = 0.0


@dataclass(frozen=True, kw_only=True)
class InklingConfig(DecoderConfig):
    attention: tuple[RelativeAttentionConfig, ...]  # Of each layer.
    mlp: MLPConfig
    moe: MoEConfig
    conv_kernel_size: int


def read_inkling(config: Config) -> InklingConfig:
    # Such files leave the shared experts as they were, and here those lie in one stack with the others.
    if "quantization_config" in config:
        raise config.error(
            "quantization_config", "but Inkling must be stored unquantized. Use the option quantization."
        )
    text = config.without("audio_config").text_model().with_defaults(_DEFAULTS)
    for name, value in _FIXED.items():
        text.require(name, value)
    text.refuse("final_logit_softcapping")
    usual = text.without("layer_types", "sliding_window", *_IDLE)
    # Nothing is rotated, so the settings of RoPE only bound the context.
    decoder, mlp = DecoderConfig.read(usual, RopeConfig.read(usual)), MLPConfig.read(usual)
    vocab_size = min(decoder.vocab_size, text.integer("unpadded_vocab_size", decoder.vocab_size))
    decoder = replace(
        decoder,
        vocab_size=vocab_size,
        padding_tokens=decoder.vocab_size - vocab_size,
        max_positions=text.integer("model_max_length", decoder.max_positions),
        logits_scaling=text.number("embedding_multiplier", text.number("logits_mup_width_multiplier", 24.0)),
        tie_word_embeddings=False,  # transformers never ties them.
    )
    return InklingConfig(
        **vars(decoder),
        attention=_read_attention(text, decoder.num_hidden_layers),
        mlp=MLPConfig(text.integer("dense_intermediate_size", mlp.intermediate_size)),
        moe=_read_moe(text, decoder.num_hidden_layers),
        conv_kernel_size=text.integer("sconv_kernel_size", text.integer("conv_kernel_size", 4, minimum=2), minimum=2),
    )


def _read_attention(text: Config, num_layers: int) -> tuple[RelativeAttentionConfig, ...]:
    full = _read_heads(text, "", text.integer("rel_extent", 1024))
    alpha = text.number("log_scaling_alpha", 0.1, allow_zero=True)
    if "log_scaling_n_floor" in text:
        full = replace(full, log_scaling_n_floor=text.number("log_scaling_n_floor"), log_scaling_alpha=alpha)
    window = text.integer("sliding_window", text.integer("sliding_window_size", 512))
    by_kind = {"hybrid": full, "hybrid_sliding": replace(_read_heads(text, "swa_", window), sliding_window=window)}
    sliding = [index for index in range(num_layers) if (index + 1) % 6]
    if "local_layer_ids" in text:
        sliding = [] if text.raw("local_layer_ids") == [] else text.integers("local_layer_ids", minimum=0)
    usual = ["hybrid_sliding" if index in sliding else "hybrid" for index in range(num_layers)]
    return tuple(by_kind[kind] for kind in text.layer_kinds("layer_types", list(by_kind), usual))


def _read_heads(text: Config, prefix: str, extent: int) -> RelativeAttentionConfig:
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    heads, kv_heads, head_dim = (text.integer(prefix + name) for name in names)
    if heads % kv_heads:
        raise text.error(f"{prefix}num_key_value_heads", f"which does not divide the {heads} heads. Fix the file.")
    if head_dim % 2:
        raise text.error(f"{prefix}head_dim", "but only heads of an even width are supported. Use another model.")
    text.require(f"{prefix}v_head_dim", head_dim)
    return RelativeAttentionConfig(heads, kv_heads, head_dim, text.integer("d_rel", 16), extent)


def _read_moe(text: Config, num_layers: int) -> MoEConfig:
    layers = read_moe_layers(text, text.integer("dense_mlp_idx", 0, minimum=0), num_layers)
    scale, shared = text.number("route_scale", 8.0), text.integer("n_shared_experts", 2)
    moe = MoEConfig.read(
        text.with_defaults({"num_local_experts": 256}),
        layers,
        Routing(ScoringFunc.SIGMOID, renormalize=True, scale=scale, always=shared),
    )
    width = text.integer("intermediate_size") if "dense_intermediate_size" in text else moe.moe_intermediate_size
    return replace(moe, moe_intermediate_size=width, e_score_correction_bias=True)
