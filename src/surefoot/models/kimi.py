"""Kimi-Linear and the text model of Kimi-K3: Kimi Delta Attention among latent attention, with no RoPE."""

from torch import Tensor

from surefoot.checkpoint.configs.kimi import KimiConfig, read_kimi
from surefoot.checkpoint.names.kimi import NAMES
from surefoot.layers.attention_residual import AttentionResidual, StreamMix, begin_block
from surefoot.layers.delta_net import KimiDeltaAttention
from surefoot.layers.latent_experts import LatentMoE
from surefoot.layers.mla import MLA
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.moe import MoE
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer
from surefoot.models.decoder import Decoder
from surefoot.models.family import Family
from surefoot.models.pre_norm import PreNormLayer


class AttentionResidualLayer(PreNormLayer):
    def __init__(self, scope: Scope, config: KimiConfig, index: int) -> None:
        super().__init__(scope, config, index, *_sublayers(scope, config, index))
        sizes = config.hidden_size, config.norm_eps
        self.attention_mix = StreamMix(scope, "self_attention", _streams_after(index, config), *sizes)
        self.mlp_mix = StreamMix(scope, "mlp", _streams_after(index + 1, config), *sizes)

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        mixed = self.attention_mix(hidden, residual, step)
        hidden = self.mixer(self.input_layernorm(None, mixed, step), step)
        if self.mlp_mix.count > self.attention_mix.count:
            begin_block(hidden, residual, self.attention_mix.count, step)
            hidden = None
        mixed = self.mlp_mix(hidden, residual, step)
        return self.mlp(self.post_attention_layernorm(None, mixed, step), step)


def _streams_after(layers: int, config: KimiConfig) -> int:
    assert config.residual_block is not None
    return 1 + -(-layers // config.residual_block)


def _sublayers(layer: Scope, config: KimiConfig, index: int) -> tuple[Sublayer, Sublayer]:
    assert config.delta and config.latent
    mixer, width = layer / "self_attn", config.hidden_size
    return (
        KimiDeltaAttention(mixer, config.delta, width, config.norm_eps, config.full_rank_gate)
        if index in config.delta.layers
        else MLA(mixer, config, config.latent, None)
    ), _mlp(layer / "mlp", config, index)


def _mlp(scope: Scope, config: KimiConfig, index: int) -> Sublayer:
    if not config.experts or index not in config.experts.layers:
        return GatedMLP(scope, config.hidden_size, config.intermediate_size, False, config.bounds)
    if config.experts_hidden_size is None:
        return MoE(scope, config.experts, config.hidden_size, False)
    epsilon = config.norm_eps if config.norms_experts else None
    return LatentMoE(scope, config.experts, config.hidden_size, config.experts_hidden_size, epsilon)


def build(scope: Scope, config: KimiConfig) -> Decoder:
    scope.weights.skip_all("model.visual.")
    if config.residual_block is None:
        return Decoder(
            scope, config, lambda layer, index: PreNormLayer(layer, config, index, *_sublayers(layer, config, index))
        )
    count = _streams_after(config.num_layers, config)
    residual = AttentionResidual(scope / "model", count, config.hidden_size, config.norm_eps)
    return Decoder(scope, config, lambda layer, index: AttentionResidualLayer(layer, config, index), residual)


_FAMILY = Family(read_kimi, build, ("kimi_linear", "kimi_k3"), NAMES)
FAMILIES = dict.fromkeys(("KimiLinearForCausalLM", "KimiK3ForConditionalGeneration"), _FAMILY)
