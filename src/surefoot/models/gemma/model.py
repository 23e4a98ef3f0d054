"""Gemma's layers, which norm each sublayer's result as well as its input."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.checkpoint.weights import WeightsMapper
from surefoot.layers.attention import Attention
from surefoot.layers.linear import GatheredLinear, Linear, Part
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.moe import Choice, MoEConfig, RoutedExperts
from surefoot.layers.norm import HeadNorm
from surefoot.layers.residual import Residual
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer
from surefoot.layers.vocabulary import Embedding, Vocabulary
from surefoot.models.decoder import Decoder
from surefoot.models.gemma.attention import Gemma4Attention
from surefoot.models.gemma.config import GemmaConfig, read_gemma3, read_gemma4, read_gemma4_unified
from surefoot.models.gemma.vision import BidirectionalImages, build_encoder, read_vision
from surefoot.models.registry import Family
from surefoot.ops.activation import GELU_TANH

_MAPPER = WeightsMapper(
    (r"^language_model\.", ""),
    # All that only images and audio pass through goes under one name.
    (
        r"^(model\.)?(vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio|vision_embedder)\b",
        r"model.vision_tower.\2",
    ),
    (r"^model\.vision_tower\.vision_tower\.(vision_model\.)?", "model.vision_tower."),
)


class _Gemma3Layer:
    def __init__(self, scope: Scope, config: GemmaConfig, index: int, self_attn: Sublayer) -> None:
        self.input_layernorm = config.norm(scope / "input_layernorm")
        self.self_attn = self_attn
        self.post_attention_layernorm = config.norm(scope / "post_attention_layernorm")
        self.pre_feedforward_layernorm = config.norm(scope / "pre_feedforward_layernorm")
        self.mlp = GatedMLP(scope / "mlp", config.layers[index].mlp, config.hidden_size)
        self.post_feedforward_layernorm = config.norm(scope / "post_feedforward_layernorm")
        self._result = scope.scratch("normed result", config.hidden_size)

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor | None:
        hidden = self._up_to_mlp(hidden, residual, step)
        return self.post_feedforward_layernorm(None, hidden, step, step.scratch[self._result])

    def _up_to_mlp(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        hidden = self.self_attn(self.input_layernorm(hidden, residual, step), step)
        hidden = self.post_attention_layernorm(None, hidden, step, step.scratch[self._result])
        return self.mlp(self.pre_feedforward_layernorm(hidden, residual, step), step)


class _Experts:
    """Their router norms the residual in a way of its own, and scales each expert's weight."""

    def __init__(self, scope: Scope, config: GemmaConfig, moe: MoEConfig) -> None:
        router, width = scope / "router", config.hidden_size
        self.scale = scope.constant(router.read("scale", (width,)).float() * (1 / math.sqrt(width)))
        self.proj = Linear(router, width, Part("proj", moe.num_experts), exact=True)
        self.per_expert_scale = scope.constant(router.read("per_expert_scale", (moe.num_experts,)))
        self.pre_norm = config.norm(scope / "pre_feedforward_layernorm_2")
        self.routed = RoutedExperts(scope, moe, width)
        self.post_norm = config.norm(scope / "post_feedforward_layernorm_2")
        self.mlp_norm = config.norm(scope / "post_feedforward_layernorm_1")
        self._routing, self._epsilon = moe.routing, config.rms_norm_eps
        self._ids, self._weights = (scope.scratch(f"experts' {name}", moe.choices) for name in ("ids", "weights"))
        self._sum = scope.scratch("MLP and experts", width)

    def __call__(self, dense: Tensor, residual: Tensor, step: Step) -> Tensor:
        """The sum of their result and the MLP's, `dense`. Each is normed first."""
        total = self.mlp_norm(None, dense, step, step.scratch[self._sum])
        choice = Choice(step.scratch[self._ids].view(torch.int32), step.scratch[self._weights])
        normed = step.scratch[self.pre_norm.out]
        step.ops.fused_add_rms_norm(None, residual, self.scale, self._epsilon, normed, step.live)
        step.ops.moe_topk(self.proj(normed, step), None, self._routing, *choice, step.live, self.per_expert_scale)
        routed = self.routed(self.pre_norm(None, residual, step), choice, None, step)
        step.ops.add(self.post_norm(None, routed, step), total, 1, total, step.live)
        return total


class _PerLayerInputs(Residual):
    """Each layer gets a small vector of its own for each token: a lookup, plus a projection of the embedding."""

    def __init__(self, scope: Scope, config: GemmaConfig) -> None:
        self.width = config.hidden_size_per_layer_input
        total, padding = config.num_hidden_layers * self.width, config.vocab_size_per_layer_input - config.vocab_size
        table = Vocabulary(scope, "model.embed_tokens_per_layer", config.vocab_size, total, padding)
        self.embed_tokens = Embedding(scope, table, _embedding_scale(self.width, scope.dtype))
        self.projection = GatheredLinear(scope / "model", config.hidden_size, "per_layer_model_projection", total)
        # Dividing the norm's input by the root of the hidden size is the same as multiplying its epsilon by that size.
        epsilon = config.rms_norm_eps * config.hidden_size
        self.norm = HeadNorm(scope / "model.per_layer_projection_norm", self.width, epsilon)
        self._inputs = scope.scratch("per-layer inputs", self.width + total)

    def enter(self, embeddings: Tensor, step: Step) -> Tensor:
        inputs = step.scratch[self._inputs][:, self.width :]
        self.embed_tokens(inputs, step)
        self.norm(projected := self.projection(embeddings, step), step)
        step.ops.add(projected, inputs, math.sqrt(0.5), inputs, step.live)
        return embeddings

    def gate_and_input(self, layer: int, step: Step) -> Tensor:
        """Room for a layer's gate, where the last layer's input was, and then its own input."""
        return step.scratch[self._inputs][:, layer * self.width : (layer + 2) * self.width]


class _PerLayerSublayer:
    def __init__(self, scope: Scope, config: GemmaConfig, index: int, inputs: _PerLayerInputs) -> None:
        self.gate = GatheredLinear(scope, config.hidden_size, "per_layer_input_gate", inputs.width)
        self.projection = GatheredLinear(scope, inputs.width, "per_layer_projection", config.hidden_size)
        self.norm = config.norm(scope / "post_per_layer_input_norm")
        self._index, self._inputs = index, inputs
        self._activated = scope.scratch("activated", inputs.width)

    def __call__(self, residual: Tensor, step: Step) -> Tensor:
        both, activated = self._inputs.gate_and_input(self._index, step), step.scratch[self._activated]
        self.gate(residual, step, both[:, : self._inputs.width])
        step.ops.act_and_mul(both, GELU_TANH, activated, step.live)
        return self.norm(None, self.projection(activated, step), step)


class _Gemma4Layer(_Gemma3Layer):
    def __init__(
        self, scope: Scope, config: GemmaConfig, index: int, self_attn: Sublayer, inputs: _PerLayerInputs | None
    ) -> None:
        super().__init__(scope, config, index, self_attn)
        self.experts = _Experts(scope, config, config.moe) if config.moe else None
        self.per_layer = _PerLayerSublayer(scope, config, index, inputs) if inputs else None
        self.layer_scalar = scope.scalar("layer_scalar")

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> None:
        hidden = self._up_to_mlp(hidden, residual, step)
        if self.experts:
            hidden = self.experts(hidden, residual, step)
        hidden = self.post_feedforward_layernorm(None, hidden, step)
        if self.per_layer:
            step.ops.add(hidden, residual, 1, residual, step.live)
            hidden = self.per_layer(residual, step)
        step.ops.add(hidden, residual, self.layer_scalar, residual, step.live)


def _embedding_scale(width: int, dtype: torch.dtype) -> float:
    """Rounded to the model's dtype, as it was in training."""
    return float(torch.tensor(math.sqrt(width)).to(dtype))


def build_gemma3(scope: Scope, config: GemmaConfig) -> Decoder:
    encoders, images = {}, None
    if vision := config.vision:
        encoders["image"] = build_encoder(scope / "model.vision_tower", vision, config.hidden_size)
        images = BidirectionalImages(scope, vision.images.most_tokens)
    else:
        scope.weights.skip_all("model.vision_tower.")

    def build_layer(layer: Scope, index: int) -> _Gemma3Layer:
        own = config.layers[index]
        rope = load_rope(scope, own.rope, config.head_dim)
        attention = Attention(layer / "self_attn", own.attention, config.hidden_size, rope, images=images)
        return _Gemma3Layer(layer, config, index, attention)

    scale = _embedding_scale(config.hidden_size, scope.dtype)
    return Decoder(scope, config, build_layer, embed_scale=scale, encoders=encoders, before_layers=images)


def build_gemma4(scope: Scope, config: GemmaConfig) -> Decoder:
    scope.weights.skip_all("model.vision_tower.")
    inputs = _PerLayerInputs(scope, config) if config.hidden_size_per_layer_input else None
    attentions: list[Gemma4Attention] = []

    def build_layer(layer: Scope, index: int) -> _Gemma4Layer:
        own = config.layers[index]
        source = None if own.kv_source is None else attentions[own.kv_source]
        attentions.append(Gemma4Attention(layer / "self_attn", own, config.hidden_size, config.rms_norm_eps, source))
        return _Gemma4Layer(layer, config, index, attentions[index], inputs)

    scale = _embedding_scale(config.hidden_size, scope.dtype)
    return Decoder(scope, config, build_layer, residual=inputs, embed_scale=scale)


GEMMA3 = Family(read_gemma3, build_gemma3, ("gemma3", "gemma3_text"), _MAPPER, read_vision=read_vision)
GEMMA4 = Family(
    read_gemma4,
    build_gemma4,
    ("gemma4", "gemma4_text"),
    _MAPPER,
    split_gate_up=lambda rows: (rows[: len(rows) // 2], rows[len(rows) // 2 :]),
    own_options=("use_bidirectional_attention", "per_layer_config", "num_kv_shared_layers"),
)
GEMMA4_UNIFIED = replace(GEMMA4, read_config=read_gemma4_unified, model_types=("gemma4_unified", "gemma4_unified_text"))
