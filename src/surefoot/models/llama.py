"""The Llama family."""

from torch import Tensor

from surefoot.checkpoint import DecoderConfig
from surefoot.layers.attention import Attention
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.norm import RMSNorm
from surefoot.layers.rope import rope_table
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.models.decoder import Decoder


class LlamaLayer:
    def __init__(self, scope: Scope, config: DecoderConfig, rope: Tensor) -> None:
        self.input_layernorm = RMSNorm(scope / "input_layernorm", config.hidden_size, config.norm_eps)
        self.self_attn = Attention(scope / "self_attn", config, rope)
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", config.hidden_size, config.norm_eps)
        self.mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, config.mlp_bias)

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        hidden = self.self_attn(self.input_layernorm(hidden, residual, step), step)
        return self.mlp(self.post_attention_layernorm(hidden, residual, step), step)


def build(scope: Scope, config: DecoderConfig) -> Decoder:
    rope = scope.constant(rope_table(config.rope, config.head_dim, scope.positions))
    return Decoder(scope, config, lambda layer: LlamaLayer(layer, config, rope))
