"""The one decoder loop. A family supplies its layers."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from surefoot.checkpoint.weights import EMBEDDINGS, HEAD
from surefoot.layers.config import DecoderConfig
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.moe import MoE
from surefoot.layers.norm import RMSNorm
from surefoot.layers.residual import Residual
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer
from surefoot.layers.vocabulary import Embedding, Head, Vocabulary, tied_vocabularies
from surefoot.ops.needs import Scratch


class DecoderLayer(Protocol):
    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor | None:
        """`Residual` says what these are. The result is the next layer's `hidden`."""


class Decoder:
    def __init__(
        self,
        scope: Scope,
        config: DecoderConfig,
        build_layer: Callable[[Scope, int], DecoderLayer],
        residual: Residual | None = None,
    ) -> None:
        shape = (config.vocab_size, config.hidden_size, config.padding_tokens)
        self.config = config
        self.needs = scope.needs
        self.dtype = scope.dtype
        self.loras = scope.loras
        if config.tie_embeddings:
            table, head = tied_vocabularies(scope, *shape)
        else:
            table, head = Vocabulary(scope, EMBEDDINGS, *shape), Vocabulary(scope, HEAD, *shape)
        self.embed_tokens = Embedding(scope, table)
        self.layers: Sequence[DecoderLayer] = [
            build_layer(scope / f"model.layers.{index}", index) for index in range(config.num_layers)
        ]
        self.norm = RMSNorm(scope / "model.norm", config.hidden_size, config.norm_eps, config.norm_offset)
        self.norm.weight /= config.logit_divisor
        self.lm_head = Head(scope, head)
        self.output = self.norm.out
        self._residual = residual or Residual()
        self._embeddings = scope.scratch("residual", config.hidden_size)
        self._aux_layers: Sequence[int] = ()
        self._taps = Scratch("taps", 0)

    def tap(self, layer_ids: Sequence[int]) -> Scratch:
        """Has every step copy out, side by side, the streams that leave these layers.

        -1 is the embeddings, and the number of layers is what the final norm takes.
        """
        self._aux_layers = layer_ids
        self._taps = Scratch("taps", len(layer_ids) * self.config.hidden_size)
        self.needs.scratch.add(self._taps)
        return self._taps

    def embed(self, step: Step) -> Tensor:
        embeddings = step.scratch[self._embeddings]
        self.embed_tokens(embeddings, step)
        return embeddings

    def forward(self, embeddings: Tensor, step: Step) -> Tensor:
        """Overwrites `embeddings`, and returns the final norm's result in the scratch `output`."""
        hidden, residual = None, self._residual.enter(embeddings, step)
        self._copy_taps(-1, self._residual, hidden, residual, step)
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, residual, step)
            self._copy_taps(index, self._residual, hidden, residual, step)
        hidden, residual = self._residual.leave(hidden, residual, step)
        self._copy_taps(len(self.layers), Residual(), hidden, residual, step)
        return self.norm(hidden, residual, step)

    def _copy_taps(self, layer_id: int, kind: Residual, hidden: Tensor | None, residual: Tensor, step: Step) -> None:
        for place, tapped in enumerate(self._aux_layers):
            if tapped == layer_id:
                kind.tap(hidden, residual, step.scratch[self._taps].chunk(len(self._aux_layers), 1)[place], step)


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
