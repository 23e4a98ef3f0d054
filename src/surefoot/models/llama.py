"""Llama, and what the families that are built like it share."""

from collections.abc import Mapping
from dataclasses import dataclass

from surefoot.checkpoint.config import Config
from surefoot.layers.attention import Attention, AttentionConfig
from surefoot.layers.encoder import Encoder
from surefoot.layers.mlp import MLPConfig
from surefoot.layers.moe import MoEConfig, mlp_or_moe
from surefoot.layers.rope import RopeConfig, load_rope
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder, DecoderConfig, PreNormLayer
from surefoot.models.registry import Family


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    rope: RopeConfig
    attention: AttentionConfig
    mlp: MLPConfig
    moe: MoEConfig | None = None


def read_llama_like(config: Config, partial_rope: bool = False) -> LlamaConfig:
    rope = RopeConfig.read(config, partial_rope)
    decoder = DecoderConfig.read(config, rope)
    attention = AttentionConfig.read(config, decoder.num_attention_heads, decoder.head_dim)
    return LlamaConfig(**vars(decoder), rope=rope, attention=attention, mlp=MLPConfig.read(config))


def read_llama(config: Config) -> LlamaConfig:
    config.require("logit_scale", 1)  # vLLM applies it, and transformers does not.
    if config.text("model_type", "llama") == "mistral":  # Which is a Llama but for this.
        config = config.with_nullable("sliding_window", 4096)
    return read_llama_like(config)


def build_llama(scope: Scope, config: LlamaConfig, encoders: Mapping[str, Encoder] | None = None) -> Decoder:
    rope = load_rope(scope, config.rope, config.head_dim)

    def build_layer(layer: Scope, index: int) -> PreNormLayer:
        attention = Attention(layer / "self_attn", config.attention, config.hidden_size, rope)
        mlp = mlp_or_moe(layer / "mlp", config.mlp, config.moe, config.hidden_size, index)
        return PreNormLayer(layer, config, attention, mlp)

    return Decoder(scope, config, build_layer, encoders=encoders)


LLAMA = Family(read_llama, build_llama, ("llama", "mistral"))
