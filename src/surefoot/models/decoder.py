"""The one decoder loop, the config that every family has, and the layer that most have."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.weights import EMBEDDINGS, HEAD
from surefoot.layers.encoder import Encoder
from surefoot.layers.norm import RMSNorm
from surefoot.layers.residual import Residual
from surefoot.layers.rope import RopeConfig, read_trained_positions
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer, input_dtype_of
from surefoot.layers.vision_encoder import VisionConfig
from surefoot.layers.vocabulary import Embedding, Head, Vocabulary, tied_vocabularies
from surefoot.multimodal.audio.config import AudioConfig
from surefoot.ops.needs import Scratch

_AUX_HIDDEN_STATES = "aux hidden states"


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """What the loop, the engine and a drafter's training need of any model.

    A family extends it with the configs of its layers. The fingerprint and the ranks' agreement cover every field, so
    all of config.json that changes the arithmetic must end up in one.
    """

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    head_dim: int
    rms_norm_eps: float
    max_positions: int  # The usable context, RoPE scaling included.
    tie_word_embeddings: bool
    padding_tokens: int = 0  # Rows of the stored embeddings and head past the vocabulary.
    norm_offset: float = 0.0  # Added to the weights of the residual's norms.
    logits_scaling: float = 1.0  # Divides the logits.
    final_logit_softcapping: float | None = None  # Then each becomes cap * tanh(logit / cap).
    vision: VisionConfig | None = None  # Only if the engine takes images.
    audio: AudioConfig | None = None  # Only if it takes audio.

    def norm(self, scope: Scope, reader: Sublayer | None = None) -> RMSNorm:
        """If only `reader` takes its result, that is written as it wants it."""
        dtype = input_dtype_of(reader) if reader else torch.float32
        return RMSNorm(scope, self.hidden_size, self.rms_norm_eps, self.norm_offset, dtype)

    @staticmethod
    def read(config: Config, rope: RopeConfig | None) -> "DecoderConfig":
        """Absent fields take the defaults of transformers' Llama, since its older versions left those out.

        Only full attention passes. A family that reads sliding_window or layer_types itself leaves them out.
        """
        hidden_size, num_heads = config.integer("hidden_size", 4096), config.integer("num_attention_heads", 32)
        num_layers, max_positions = config.integer("num_hidden_layers", 32), read_trained_positions(config)
        head_dim = _read_head_dim(config, hidden_size, num_heads)
        if rope:
            max_positions = rope.usable_positions(max_positions)
            rope.require_fit(config, head_dim)
        if not config.flag("use_sliding_window", True):
            config = config.without("sliding_window")
        if config.integer("sliding_window", max_positions) < max_positions:
            raise config.error("sliding_window", "but this family has no sliding window. Use another model.")
        if "layer_types" in config:
            config.layer_kinds("layer_types", ["full_attention"], ["full_attention"] * num_layers)
        return DecoderConfig(
            vocab_size=config.integer("vocab_size", 32000),
            hidden_size=hidden_size,
            num_hidden_layers=num_layers,
            num_attention_heads=num_heads,
            head_dim=head_dim,
            rms_norm_eps=config.number("rms_norm_eps", 1e-6),
            max_positions=max_positions,
            tie_word_embeddings=config.flag("tie_word_embeddings", False),
        )


def _read_head_dim(config: Config, hidden_size: int, num_heads: int) -> int:
    if "head_dim" not in config and hidden_size % num_heads:
        raise config.error("head_dim", f"and hidden_size {hidden_size} does not divide into {num_heads} heads. Add it.")
    head_dim = config.integer("head_dim", hidden_size // num_heads)
    if head_dim % 2:
        raise config.error("head_dim", f"and RoPE cannot rotate heads of the odd width {head_dim}. Use another model.")
    return head_dim


class DecoderLayer(Protocol):
    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor | None:
        """`Residual` says what these are. The result is the next layer's `hidden`."""


class PreNormLayer:
    """A norm and attention of any kind, then a norm and an MLP or an MoE."""

    def __init__(self, scope: Scope, config: DecoderConfig, self_attn: Sublayer, mlp: Sublayer) -> None:
        self.input_layernorm = config.norm(scope / "input_layernorm", self_attn)
        self.self_attn = self_attn
        self.post_attention_layernorm = config.norm(scope / "post_attention_layernorm", mlp)
        self.mlp = mlp

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        hidden = self.self_attn(self.input_layernorm(hidden, residual, step), step)
        return self.mlp(self.post_attention_layernorm(hidden, residual, step), step)


def language_model_head(scope: Scope, config: DecoderConfig) -> tuple[Vocabulary, Head]:
    shape = (config.vocab_size, config.hidden_size, config.padding_tokens)
    if config.tie_word_embeddings:
        embeddings, head = tied_vocabularies(scope, *shape)
    else:
        embeddings, head = Vocabulary(scope, EMBEDDINGS, *shape), Vocabulary(scope, HEAD, *shape)
    return embeddings, Head(scope, head, config.final_logit_softcapping)


class Decoder:
    def __init__(
        self,
        scope: Scope,
        config: DecoderConfig,
        build_layer: Callable[[Scope, int], DecoderLayer],
        *,
        residual: Residual | None = None,
        embed_scale: float = 1.0,
        head: Callable[[Scope, DecoderConfig], tuple[Vocabulary, Head]] = language_model_head,
        encoders: Mapping[str, Encoder] | None = None,
        before_layers: Callable[[Step], None] | None = None,
    ) -> None:
        """`head` also reads the embeddings, as it may be tied to them. `encoders` go by their modality."""
        self.config = config
        self.needs = scope.needs
        self.dtype = scope.dtype
        self.loras = scope.loras
        self.rope_tables = scope.rope_tables
        self.encoders = encoders or {}
        self._before_layers = before_layers
        embeddings, self.lm_head = head(scope, config)
        self.embed_tokens = Embedding(scope, embeddings, embed_scale)
        self.layers: Sequence[DecoderLayer] = [
            build_layer(scope / f"model.layers.{index}", index) for index in range(config.num_hidden_layers)
        ]
        self.norm = config.norm(scope / "model.norm")
        if config.logits_scaling != 1:
            self.norm.weight = scope.constant(self.norm.weight / config.logits_scaling)
        self.output = self.norm.out
        self._residual = residual or Residual()
        self._embeddings = scope.scratch("residual", config.hidden_size)
        self._aux_layers: Sequence[int] = ()
        self._aux_hidden_states = Scratch(_AUX_HIDDEN_STATES, 0)

    def capture_aux_hidden_states(self, layer_ids: Sequence[int]) -> Scratch:
        """Has every step copy out, side by side, the hidden states that leave these layers.

        -1 is the embeddings, and the number of layers is what the final norm takes.
        """
        self._aux_layers = layer_ids
        self._aux_hidden_states = Scratch(_AUX_HIDDEN_STATES, len(layer_ids) * self.config.hidden_size)
        self.needs.scratch.add(self._aux_hidden_states)
        return self._aux_hidden_states

    def embed(self, step: Step) -> Tensor:
        embeddings = step.scratch[self._embeddings]
        self.embed_tokens(embeddings, step)
        for encoder in self.encoders.values():
            encoder.merge_embeddings(embeddings, step)
        return embeddings

    def forward(self, embeddings: Tensor, step: Step) -> Tensor:
        """Overwrites `embeddings`, and returns the final norm's result in the scratch `output`."""
        if self._before_layers:
            self._before_layers(step)
        hidden, residual = None, self._residual.enter(embeddings, step)
        self._copy_aux(-1, self._residual, hidden, residual, step)
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, residual, step)
            self._copy_aux(index, self._residual, hidden, residual, step)
        hidden, residual = self._residual.leave(hidden, residual, step)
        self._copy_aux(len(self.layers), Residual(), hidden, residual, step)
        return self.norm(hidden, residual, step)

    def _copy_aux(self, layer_id: int, kind: Residual, hidden: Tensor | None, residual: Tensor, step: Step) -> None:
        for place, aux_layer in enumerate(self._aux_layers):
            if aux_layer == layer_id:
                out = step.scratch[self._aux_hidden_states].chunk(len(self._aux_layers), 1)[place]
                kind.aux_hidden_state(hidden, residual, out, step)
