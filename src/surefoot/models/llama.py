"""The Llama family."""

from surefoot.checkpoint.config import Config
from surefoot.layers.attention import Attention
from surefoot.layers.config import DecoderConfig
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder, pre_norm_decoder
from surefoot.models.registry import Family


def read_config(config: Config) -> DecoderConfig:
    config.require("logit_scale", 1)  # vLLM applies it, and transformers does not.
    if config.text("model_type", "llama") == "mistral":  # Which is a Llama but for this.
        config = config.with_nullable("sliding_window", 4096)
    return DecoderConfig.read(config)


def build(scope: Scope, config: DecoderConfig) -> Decoder:
    return pre_norm_decoder(scope, config, lambda layer, _, rope: Attention(layer / "self_attn", config, rope))


LLAMA = Family(read_config, build, ("llama", "mistral"))
