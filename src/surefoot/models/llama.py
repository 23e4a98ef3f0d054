"""The Llama family."""

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.configs.decoder import DecoderConfig
from surefoot.layers.attention import Attention
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder
from surefoot.models.family import Family
from surefoot.models.pre_norm import pre_norm_decoder


def read_config(config: Config) -> DecoderConfig:
    config.require("logit_scale", 1)  # vLLM applies it, and transformers does not.
    if config.text("model_type", "llama") == "mistral":  # Which is a Llama but for this.
        config = config.with_nullable("sliding_window", 4096)
    return DecoderConfig.read(config)


def build(scope: Scope, config: DecoderConfig) -> Decoder:
    return pre_norm_decoder(scope, config, lambda layer, _, rope: Attention(layer / "self_attn", config, rope))


FAMILIES = {
    "LlamaForCausalLM": Family(read_config, build, ("llama", "mistral")),
}
