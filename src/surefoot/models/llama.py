"""The Llama family."""

from surefoot.checkpoint import DecoderConfig
from surefoot.layers.attention import Attention
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder
from surefoot.models.family import Family
from surefoot.models.pre_norm import pre_norm_decoder


def build(scope: Scope, config: DecoderConfig) -> Decoder:
    return pre_norm_decoder(scope, config, lambda layer, _, rope: Attention(layer / "self_attn", config, rope))


FAMILIES = {
    "LlamaForCausalLM": Family(DecoderConfig.read, build),
}
