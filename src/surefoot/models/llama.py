"""Llama, and what the families that are built like it share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.layers.attention import Attention, AttentionConfig
from surefoot.layers.encoder import Encoder
from surefoot.layers.mlp import MLPConfig
from surefoot.layers.moe import MoEConfig, mlp_or_moe
from surefoot.layers.rope import RopeConfig, load_rope
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder, DecoderConfig, PreNormLayer
from surefoot.models.registry import Family

LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    rope: RopeConfig
    attention: AttentionConfig
    mlp: MLPConfig
    moe: MoEConfig | None = None
    full_attention_layers: frozenset[int] = frozenset()  # They go without the attention's sliding window.

    def attention_in(self, layer: int) -> AttentionConfig:
        return replace(self.attention, sliding_window=None) if layer in self.full_attention_layers else self.attention


def read_llama_like(config: Config, partial_rope: bool = False) -> LlamaConfig:
    rope = RopeConfig.read(config, partial_rope)
    decoder = DecoderConfig.read(config, rope)
    attention = AttentionConfig.read(config, decoder.num_attention_heads, decoder.head_dim)
    return LlamaConfig(**vars(decoder), rope=rope, attention=attention, mlp=MLPConfig.read(config))


def read_windowed(config: Config, partial_rope: bool = False, kinds: list[str] | None = None) -> LlamaConfig:
    """Every layer has the `sliding_window`, if there is one, unless `layer_types` or else `kinds` says otherwise."""
    llama = read_llama_like(config.without("sliding_window", "layer_types"), partial_rope)
    kinds = config.layer_kinds("layer_types", LAYER_TYPES, kinds or [LAYER_TYPES[1]] * llama.num_hidden_layers)
    full = frozenset(index for index, kind in enumerate(kinds) if kind == "full_attention")
    window = config.integer("sliding_window", llama.max_positions)
    if window >= llama.max_positions or len(full) == len(kinds):
        return llama
    return replace(llama, attention=replace(llama.attention, sliding_window=window), full_attention_layers=full)


def read_llama(config: Config) -> LlamaConfig:
    config.require("logit_scale", 1)  # vLLM applies it, and transformers does not.
    if config.text("model_type", "llama") == "mistral":  # Which is a Llama but for this.
        config = config.with_nullable("sliding_window", 4096)
    return read_llama_like(config)


def build_llama(
    scope: Scope,
    config: LlamaConfig,
    encoders: Mapping[str, Encoder] | None = None,
    attention_class: type[Attention] = Attention,
) -> Decoder:
    rope = load_rope(scope, config.rope, config.head_dim)

    def build_layer(layer: Scope, index: int) -> PreNormLayer:
        attention = attention_class(layer / "self_attn", config.attention_in(index), config.hidden_size, rope)
        mlp = mlp_or_moe(layer / "mlp", config.mlp, config.moe, config.hidden_size, index)
        return PreNormLayer(layer, config, attention, mlp)

    return Decoder(scope, config, build_layer, encoders=encoders)


def from_gguf(gguf: Translation) -> None:
    """Mistral and Mixtral have this architecture too. The converter drops their sliding window."""
    if gguf.keys.integer("expert_count", 0, minimum=0):
        describe_llama_like(gguf, "MixtralForCausalLM", "mixtral")
        gguf.copy_experts()
    else:
        describe_llama_like(gguf, "LlamaForCausalLM", "llama")


def describe_llama_like(gguf: Translation, architecture: str, model_type: str) -> None:
    """For the families that llama.cpp converts as it does Llama."""
    gguf.describe(architecture, model_type)
    gguf.config["mlp_bias"] = gguf.has("ffn_up.bias")
    gguf.cut_qkv()
    gguf.restore_halves()


LLAMA = Family(read_llama, build_llama, ("llama", "mistral"))
