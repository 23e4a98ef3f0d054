"""Kimi-Linear and the text model of Kimi-K3: Kimi Delta Attention among MLA, with no RoPE."""

from torch import Tensor

from surefoot.checkpoint.weights import WeightsMapper
from surefoot.layers.linear import GatheredLinear, Linear, Part
from surefoot.layers.mla import MLA, MLAConfig
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.moe import MoEConfig, RoutedExperts, Router, mlp_or_moe
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer, input_dtype_of
from surefoot.models.decoder import Decoder, PreNormLayer
from surefoot.models.kimi.attention_residual import AttentionResidual, ResidualMix, begin_residual_block
from surefoot.models.kimi.config import KimiConfig, read_kimi
from surefoot.models.kimi.delta_attention import KimiDeltaAttention
from surefoot.models.registry import Family

_WEIGHTS_MAPPER = WeightsMapper(
    (r"^language_model\.", ""),
    (r"^(?=vision_tower\.|mm_projector\.)", "model.visual."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\b", ".gate_proj"),
    (r"\.w2\b", ".down_proj"),
    (r"\.w3\b", ".up_proj"),
    (r"self_attn\.(?=f_[ab]_proj|dt_bias|A_log)", "self_attn.forget_gate."),
)


class GatedMLA(MLA):
    def __init__(self, scope: Scope, config: MLAConfig, hidden_size: int) -> None:
        super().__init__(scope, config, hidden_size, None)
        self.g_proj = Linear(scope, hidden_size, Part("g_proj", self._gather.shard.total, self._gather.shard.own))
        self.input_dtype = input_dtype_of(self, self.g_proj)

    def _attend(self, hidden: Tensor, step: Step) -> Tensor:
        attended = super()._attend(hidden, step)
        step.ops.gate(attended, self.g_proj(hidden, step), False, step.live)
        return attended


class LatentMoE:
    """Its routed experts work on a narrow projection of the input. The router and the shared experts read it all."""

    def __init__(self, scope: Scope, config: MoEConfig, hidden_size: int, width: int, epsilon: float | None) -> None:
        """`epsilon` is that of the norm of the experts' sum, if there is one."""
        self.router = Router(scope, config, hidden_size)
        self.down_proj = GatheredLinear(scope, hidden_size, "routed_expert_down_proj", width)
        self.routed = RoutedExperts(scope, config, width)
        self.norm = None if epsilon is None else HeadNorm(scope / "routed_expert_norm", width, epsilon)
        self.up_proj = GatheredLinear(scope, width, "routed_expert_up_proj", hidden_size)
        self.shared = None
        if config.shared_experts:
            self.shared = GatedMLP(scope / "shared_experts", config.shared_experts, hidden_size)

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
        super().__init__(scope, config, *_sublayers(scope, config, index))
        sizes = config.hidden_size, config.rms_norm_eps
        self.attention_mix = ResidualMix(scope, "self_attention", _residuals_after(index, config), *sizes)
        self.mlp_mix = ResidualMix(scope, "mlp", _residuals_after(index + 1, config), *sizes)

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        mixed = self.attention_mix(hidden, residual, step)
        hidden = self.self_attn(self.input_layernorm(None, mixed, step), step)
        if self.mlp_mix.count > self.attention_mix.count:
            begin_residual_block(hidden, residual, self.attention_mix.count, step)
            hidden = None
        mixed = self.mlp_mix(hidden, residual, step)
        return self.mlp(self.post_attention_layernorm(None, mixed, step), step)


def _residuals_after(layers: int, config: KimiConfig) -> int:
    assert config.attn_res_block_size is not None
    return 1 + -(-layers // config.attn_res_block_size)


def _sublayers(layer: Scope, config: KimiConfig, index: int) -> tuple[Sublayer, Sublayer]:
    return _attention(layer / "self_attn", config, index), _mlp(layer / "mlp", config, index)


def _attention(scope: Scope, config: KimiConfig, index: int) -> Sublayer:
    linear, width = config.linear_attention, config.hidden_size
    if index in linear.layers:
        return KimiDeltaAttention(scope, linear, width, config.rms_norm_eps, config.use_full_rank_gate)
    if config.mla_use_output_gate:
        return GatedMLA(scope, config.attention, width)
    return MLA(scope, config.attention, width, None)


def _mlp(scope: Scope, config: KimiConfig, index: int) -> Sublayer:
    if config.routed_expert_hidden_size is None or index not in config.moe.layers:
        return mlp_or_moe(scope, config.mlp, config.moe, config.hidden_size, index)
    epsilon = config.rms_norm_eps if config.latent_moe_use_norm else None
    return LatentMoE(scope, config.moe, config.hidden_size, config.routed_expert_hidden_size, epsilon)


def build(scope: Scope, config: KimiConfig) -> Decoder:
    scope.weights.skip_all("model.visual.")
    if config.attn_res_block_size is None:
        return Decoder(
            scope, config, lambda layer, index: PreNormLayer(layer, config, *_sublayers(layer, config, index))
        )
    count = _residuals_after(config.num_hidden_layers, config)
    residual = AttentionResidual(scope / "model", count, config.hidden_size, config.rms_norm_eps)
    return Decoder(scope, config, lambda layer, index: AttentionResidualLayer(layer, config, index), residual=residual)


KIMI = Family(read_kimi, build, ("kimi_linear", "kimi_k3"), _WEIGHTS_MAPPER)
