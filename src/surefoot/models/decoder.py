"""The one decoder loop. A family supplies its layers."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from surefoot.backends.buffers import Weight
from surefoot.checkpoint import DecoderConfig
from surefoot.layers.norm import RMSNorm
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step


class DecoderLayer(Protocol):
    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        """Both are [tokens, hidden_size], and their sum is the stream. The result has yet to be added to it."""


class Decoder:
    def __init__(self, scope: Scope, config: DecoderConfig, build_layer: Callable[[Scope], DecoderLayer]) -> None:
        def vocabulary_matrix(name: str) -> Weight:
            return scope.backend.pack(scope.read(name, (config.vocab_size, config.hidden_size)), scope.dtype)

        self.config = config
        self.needs = scope.needs
        self.dtype = scope.dtype
        self.embed_tokens = vocabulary_matrix("model.embed_tokens.weight")
        self.layers: Sequence[DecoderLayer] = [
            build_layer(scope / f"model.layers.{index}") for index in range(config.num_layers)
        ]
        self.norm = RMSNorm(scope / "model.norm", config.hidden_size, config.norm_eps)
        if config.tie_embeddings:
            scope.weights.skip("lm_head.weight")
        self.lm_head = self.embed_tokens if config.tie_embeddings else vocabulary_matrix("lm_head.weight")
        self.output = self.norm.out
        self._residual = scope.scratch("residual", config.hidden_size, summed=True)

    def embed(self, step: Step) -> Tensor:
        embeddings = step.scratch[self._residual]
        step.ops.embed(step.layout.token_ids, self.embed_tokens, embeddings, step.live)
        return embeddings

    def forward(self, embeddings: Tensor, step: Step) -> Tensor:
        """Uses `embeddings` as the residual stream, and returns the final norm of it in the scratch `output`."""
        hidden = None
        for layer in self.layers:
            hidden = layer(hidden, embeddings, step)
        return self.norm(hidden, embeddings, step)
