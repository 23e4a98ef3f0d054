"""The layer that most families have: a norm and a mixer of tokens, then a norm and an MLP or experts."""

from collections.abc import Callable

from torch import Tensor

from surefoot.checkpoint.configs.decoder import DecoderConfig
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.moe import MoE
from surefoot.layers.norm import RMSNorm
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer
from surefoot.models.decoder import Decoder


class PreNormLayer:
    def __init__(
        self, scope: Scope, config: DecoderConfig, index: int, mixer: Sublayer, mlp: Sublayer | None = None
    ) -> None:
        width, norm = config.hidden_size, (config.hidden_size, config.norm_eps, config.norm_offset)
        self.input_layernorm = RMSNorm(scope / "input_layernorm", *norm)
        self.mixer = mixer
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", *norm)
        self.mlp: Sublayer = mlp or (
            MoE(scope / "mlp", config.experts, width, config.mlp_bias)
            if config.experts and index in config.experts.layers
            else GatedMLP(scope / "mlp", width, config.intermediate_size, config.mlp_bias)
        )

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        hidden = self.mixer(self.input_layernorm(hidden, residual, step), step)
        return self.mlp(self.post_attention_layernorm(hidden, residual, step), step)


def pre_norm_decoder(scope: Scope, config: DecoderConfig, mixer: Callable[[Scope, int, Tensor], Sublayer]) -> Decoder:
    """`mixer` is given a layer's scope, its index and the table for RoPE."""
    rope = load_rope(scope, config.rope, config.rotary_dim)
    return Decoder(scope, config, lambda layer, index: PreNormLayer(layer, config, index, mixer(layer, index, rope)))
