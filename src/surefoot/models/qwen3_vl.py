"""Qwen3-VL, dense and MoE: a Qwen3 with M-RoPE, whose first layers each get more of an image added."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.layers.attention import Attention
from surefoot.layers.encoder import Encoder
from surefoot.layers.linear import Part, fused
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.moe import ExpertReader, MoE, MoEConfig, RoutedExperts, read_expert
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer
from surefoot.models import qwen3
from surefoot.models.decoder import Decoder, DecoderLayer, PreNormLayer
from surefoot.models.llama import LlamaConfig
from surefoot.models.qwen_vision import build_encoders, build_rope, read_qwen_vision
from surefoot.models.registry import Family
from surefoot.quantization.matrix import Matrix, transposed

_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 128000, "rope_theta": 5e5}
_MOE_DEFAULTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 1408, "norm_topk_prob": True}


def _text_model(config: Config) -> Config:
    """It has no windows, and only the whole model says whether the head is tied."""
    text = config.section("text_config").with_defaults(_DEFAULTS)
    text = text.without("sliding_window", "use_sliding_window", "tie_word_embeddings")
    return text.with_defaults({"tie_word_embeddings": config.flag("tie_word_embeddings", False)})


def read_dense(config: Config) -> LlamaConfig:
    return qwen3.read_dense(_text_model(config).with_defaults({"intermediate_size": 22016}))


def read_moe(config: Config) -> LlamaConfig:
    text = _text_model(config).with_defaults(_MOE_DEFAULTS)
    text.require("norm_topk_prob", True)  # vLLM reads it, and transformers always renormalizes.
    return qwen3.read_moe(text)


def _expert_reader(scope: Scope, moe: MoEConfig, hidden_size: int) -> ExpertReader:
    """The releases stack their experts as [experts, inputs, outputs], and transformers' memory the other way."""
    count, width = moe.num_experts, moe.moe_intermediate_size
    stored = [scope.weights.shape(f"{scope.prefix}experts.{name}") for name in ("gate_up_proj", "down_proj")]
    is_transposed = stored == [(count, hidden_size, 2 * width), (count, width, hidden_size)]
    return _read_transposed if is_transposed else read_expert


def _read_transposed(scope: Scope, count: int, expert: int, parts: Sequence[Part], inputs: int) -> list[Matrix]:
    name = "experts.down_proj" if len(parts) == 1 else "experts.gate_up_proj"
    parts = fused(name, parts)
    whole = transposed(scope.read_matrix(name, (count, inputs, parts[0].outputs), None, expert))
    return [whole[part.own.start : part.own.stop] for part in parts]


class _DeepstackLayer:
    def __init__(self, layer: PreNormLayer, encoder: Encoder, cache_index: int) -> None:
        self.layer, self._encoder, self._cache_index = layer, encoder, cache_index

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        hidden = self.layer(hidden, residual, step)
        self._encoder.merge_embeddings(hidden, step, self._cache_index)
        return hidden


def build(scope: Scope, config: LlamaConfig) -> Decoder:
    encoders, moe, width = build_encoders(scope, config), config.moe, config.hidden_size
    rope, mrope = build_rope(scope, config, config.vision)

    def build_mlp(mlp: Scope, index: int) -> Sublayer:
        if not moe or index not in moe.layers:
            return GatedMLP(mlp, config.mlp, width)
        return MoE(mlp, moe, width, routed=RoutedExperts(mlp, moe, width, _expert_reader(mlp, moe, width)))

    def build_layer(layer: Scope, index: int) -> DecoderLayer:
        attention = Attention(layer / "self_attn", config.attention, width, rope, images=mrope)
        plain = PreNormLayer(layer, config, attention, build_mlp(layer / "mlp", index))
        is_early = config.vision and index < len(config.vision.deepstack_visual_indexes)
        return _DeepstackLayer(plain, encoders["image"], 1 + index) if is_early else plain

    return Decoder(scope, config, build_layer, encoders=encoders, before_layers=mrope)


_read_vision = partial(read_qwen_vision, first_id=151652, mrope_section=[24, 20, 20], deepstack=[8, 16, 24])
QWEN3_VL = Family(read_dense, build, ("qwen3_vl",), read_vision=_read_vision)
QWEN3_VL_MOE = Family(read_moe, build, ("qwen3_vl_moe",), read_vision=_read_vision)
