"""Inkling: attention with a relative bias, and a short convolution after each sublayer. Only its text."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from surefoot.checkpoint.weights import WeightsMapper
from surefoot.layers.linear import Part
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.moe import MoE, MoEConfig, RoutedExperts, Router, read_expert
from surefoot.layers.norm import RMSNorm
from surefoot.layers.residual import Residual
from surefoot.layers.scope import Scope
from surefoot.layers.short_convolution import ShortConvolution
from surefoot.layers.step import Step, Sublayer
from surefoot.models.decoder import Decoder
from surefoot.models.inkling.attention import RelativeAttention, residual_conv_weight
from surefoot.models.inkling.config import InklingConfig, read_inkling
from surefoot.models.registry import Family
from surefoot.quantization.matrix import Matrix, expanded

# The tensors called w13, whose gate and up rows alternate, have no counterpart.
_WEIGHTS_MAPPER = WeightsMapper(
    (r"^model\.llm\.unembed\b", "lm_head"),
    (r"^model\.llm\.", "model."),
    (r"^model\.embed\b", "model.embed_tokens"),
    (r"^model\.embed_norm\.", "model.embed_tokens.embed_norm."),
    (r"^model\.visual\.", "model.vision_tower."),
    (r"^model\.audio\.", "model.audio_tower."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.mlp_norm\.", ".post_attention_layernorm."),
    (r"\.attn\.", ".self_attn."),
    (r"\.w([qkvro])_(?:du|dv|ud)\b", r".\1_proj"),
    (r"_sconv\.weight$", "_sconv.conv1d.weight"),
    (r"\.w2_md\b", ".down_proj"),
    (r"\.(?:shared_)?w2_weight$", ".down_proj"),
    (r"\.shared_w13_weight$", ".w13_weight"),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
)


def _read_w13(scope: Scope, name: str, gate: Part, inputs: int, *stack: int, index: int | None = None) -> list[Matrix]:
    """The gate and the up projection, whose rows alternate."""
    rows = slice(2 * gate.own.start, 2 * gate.own.stop)
    both = expanded(scope.read_matrix(name, (*stack, 2 * gate.outputs, inputs), rows, index))
    return [both[::2], both[1::2]]


def _read_dense(scope: Scope, parts: Sequence[Part], inputs: int) -> list[Matrix]:
    return _read_w13(scope, "w13_dn.weight", parts[0], inputs)


def _read_expert(shared: int, moe: Scope, count: int, expert: int, parts: Sequence[Part], inputs: int) -> list[Matrix]:
    """The `shared` experts follow the `count` routed ones."""
    routed = expert < count
    scope = moe / ("experts" if routed else "shared_experts")
    stacked, index = (count, expert) if routed else (shared, expert - count)
    if not scope.has("w13_weight") and routed:
        return read_expert(moe, count, expert, parts, inputs)
    if not scope.has("w13_weight") or parts[0].name == "down_proj":
        return [scope.read_matrix(part.name, (stacked, part.outputs, inputs), part.kept, index) for part in parts]
    return _read_w13(scope, "w13_weight", parts[0], inputs, stacked, index=index)


def _moe(scope: Scope, config: MoEConfig, hidden_size: int) -> MoE:
    router = Router(scope, config, hidden_size)
    routed = RoutedExperts(scope, config, hidden_size, partial(_read_expert, config.routing.always))
    return MoE(scope, config, hidden_size, router, routed)


class InklingLayer:
    def __init__(self, scope: Scope, config: InklingConfig, index: int) -> None:
        width, mlp = config.hidden_size, scope / "mlp"
        self.input_layernorm = RMSNorm(scope / "input_layernorm", width, config.rms_norm_eps)
        self.self_attn = RelativeAttention(scope / "self_attn", config, config.attention[index])
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", width, config.rms_norm_eps)
        self.mlp: Sublayer
        if index in config.moe.layers:
            self.mlp, global_scale = _moe(mlp, config.moe, width), mlp.read("gate.global_scale", (1,))
        else:
            read = _read_dense if mlp.has("w13_dn.weight") else None
            self.mlp = GatedMLP(mlp, config.mlp, width, read)
            global_scale = mlp.read("global_scale", (1,))
        attn_weight, mlp_weight = (
            residual_conv_weight(scope, Part(f"{n}_sconv", width), config.conv_kernel_size) for n in ("attn", "mlp")
        )
        self.attn_sconv = ShortConvolution(scope, attn_weight, silu=False)
        # The convolution is linear, so it can take over the scaling of its input.
        self.mlp_sconv = ShortConvolution(scope, mlp_weight * global_scale.float(), silu=False)

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        hidden = self.attn_sconv(self.self_attn(self.input_layernorm(hidden, residual, step), step), step)
        return self.mlp_sconv(self.mlp(self.post_attention_layernorm(hidden, residual, step), step), step)


class _NormedEmbeddings(Residual):
    def __init__(self, scope: Scope, config: InklingConfig) -> None:
        width = config.hidden_size
        self.embed_norm = RMSNorm(scope / "model.embed_tokens.embed_norm", width, config.rms_norm_eps)
        self.embed_norm.out = scope.scratch("normed embeddings", width)  # Every other norm would overwrite its own.

    def enter(self, embeddings: Tensor, step: Step) -> Tensor:
        return self.embed_norm(None, embeddings, step)


def build(scope: Scope, config: InklingConfig) -> Decoder:
    for unused in ("vision_tower", "audio_tower", "mtp"):
        scope.weights.skip_all(f"model.{unused}.")
    residual = _NormedEmbeddings(scope, config)
    return Decoder(scope, config, lambda layer, index: InklingLayer(layer, config, index), residual=residual)


INKLING = Family(read_inkling, build, ("inkling_text", "inkling_model", "inkling_mm_model"), _WEIGHTS_MAPPER)
