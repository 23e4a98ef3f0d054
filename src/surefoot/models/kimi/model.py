"""Kimi-Linear and the text model of Kimi-K3: Kimi Delta Attention among latent attention, with no RoPE."""

from torch import Tensor

from surefoot.checkpoint.weights import WeightsMapper
from surefoot.layers.config import MoEConfig
from surefoot.layers.linear import GatheredLinear
from surefoot.layers.linear_attention import KimiDeltaAttention
from surefoot.layers.mla import MLA
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.moe import MoE, RoutedExperts, Router
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer
from surefoot.models.decoder import Decoder, PreNormLayer
from surefoot.models.kimi.attention_residual import AttentionResidual, StreamMix, begin_block
from surefoot.models.kimi.config import KimiConfig, read_kimi
from surefoot.models.registry import Family

NAMES = WeightsMapper(
    (r"^language_model\.", ""),
    (r"^(?=vision_tower\.|mm_projector\.)", "model.visual."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\b", ".gate_proj"),
    (r"\.w2\b", ".down_proj"),
    (r"\.w3\b", ".up_proj"),
    (r"self_attn\.(?=f_[ab]_proj|dt_bias|A_log)", "self_attn.forget_gate."),
)


class LatentMoE:
    def __init__(self, scope: Scope, config: MoEConfig, hidden_size: int, width: int, epsilon: float | None) -> None:
        """`epsilon` is that of the norm of the experts' sum, if there is one."""
        self.router = Router(scope, config, hidden_size)
        self.down_proj = GatheredLinear(scope, hidden_size, "routed_expert_down_proj", width)
        self.routed = RoutedExperts(scope, config, width)
        self.norm = None if epsilon is None else HeadNorm(scope / "routed_expert_norm", width, epsilon)
        self.up_proj = GatheredLinear(scope, width, "routed_expert_up_proj", hidden_size)
        self.shared = None
        if config.shared_width:
            self.shared = GatedMLP(scope / "shared_experts", hidden_size, config.shared_width, False, config.bounds)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        mixed = self.routed(self.down_proj(hidden, step), self.router(hidden, step), None, step)
        if self.norm:
            self.norm(mixed, step)
        out = self.up_proj(mixed, step)
        if self.shared:
            step.ops.add(self.shared(hidden, step), out, 1, out, step.live)
        return out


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


KIMI = Family(read_kimi, build, ("kimi_linear", "kimi_k3"), NAMES)
