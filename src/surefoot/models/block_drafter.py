"""The backbone that DFlash, DFlash2 and DSpark share, and the weights of their heads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.backends.ops.attention import AttentionMask
from surefoot.backends.ops.matmul import Weight
from surefoot.checkpoint.block_config import BlockDrafterConfig, LayerMask
from surefoot.errors import CheckpointError
from surefoot.layers.attention import ContextAttention
from surefoot.layers.convolution import Convolved
from surefoot.layers.linear import GatheredLinear
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.norm import RMSNorm
from surefoot.layers.rope import rope_table
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer
from surefoot.layers.vocabulary import Embedding, Head, Vocabulary
from surefoot.models.decoder import Decoder


class BlockLayer:
    def __init__(
        self, scope: Scope, config: BlockDrafterConfig, rope: Tensor, mask: LayerMask, block_rows: int
    ) -> None:
        decoder, width = config.decoder, config.decoder.hidden_size

        def convolved(name: str, sublayer: Sublayer) -> Sublayer:
            return (
                Convolved(scope / name, config.convolution, width, block_rows, sublayer)
                if config.convolution
                else sublayer
            )

        self.input_layernorm = RMSNorm(scope / "input_layernorm", width, decoder.norm_eps)
        self.self_attn = ContextAttention(scope / "self_attn", decoder, rope, AttentionMask(mask.causal, mask.window))
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", width, decoder.norm_eps)
        self._attention = convolved("attention_conv", self.self_attn)
        self._mlp = convolved("mlp_conv", GatedMLP(scope / "mlp", width, decoder.intermediate_size, decoder.mlp_bias))

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        hidden = self._attention(self.input_layernorm(hidden, residual, step), step)
        return self._mlp(self.post_attention_layernorm(hidden, residual, step), step)


@dataclass(frozen=True)
class Selector:
    hidden_projection: Weight
    predecessors: Weight
    successors: Weight
    top_k: int


@dataclass(frozen=True)
class MarkovHead:
    embedding: Weight
    projection: Weight


@dataclass(frozen=True)
class ConfidenceHead:
    projection: Weight
    bias: Tensor


class BlockDrafterModel:
    def __init__(self, scope: Scope, config: BlockDrafterConfig, target: Decoder, num_drafts: int) -> None:
        decoder, width = config.decoder, config.decoder.hidden_size
        self.config = config
        self.needs = scope.needs
        self.dtype = scope.dtype
        self.block_rows = num_drafts + (not config.sample_from_anchor)
        self.fc = GatheredLinear(scope, len(config.tap_ids) * config.target_hidden_size, "fc", width)
        self.hidden_norm = RMSNorm(scope / "hidden_norm", width, decoder.norm_eps)
        # A block may reach past the last position of the context.
        rope = scope.constant(rope_table(decoder.rope, decoder.head_dim, scope.positions + self.block_rows))
        self.layers = [
            BlockLayer(scope / f"layers.{index}", config, rope, mask, self.block_rows)
            for index, mask in enumerate(config.masks)
        ]
        self.norm = RMSNorm(scope / "norm", width, decoder.norm_eps)
        self.embed_tokens = Embedding(
            scope, _own_or(target.embed_tokens.vocabulary, scope, "embed_tokens", decoder.vocab_size, width)
        )
        self.lm_head = Head(scope, _own_or(target.lm_head.vocabulary, scope, "lm_head", config.draft_vocab_size, width))
        self.draft_token_ids = _draft_token_ids(scope, config)
        self.selector = _selector(scope / "candidate_selector", config)
        self.markov_head = _markov_head(scope / "markov_head", config)
        self.confidence_head = _confidence_head(scope / "confidence_head.proj", config)
        self._residual = scope.scratch("residual", width)

    def write_context(self, taps: Tensor, step: Step) -> None:
        """`step` is laid out as the target's was."""
        features = self.hidden_norm(None, self.fc(taps, step), step)
        for layer in self.layers:
            layer.self_attn.write_context(features, step)

    def forward(self, step: Step) -> Tensor:
        residual, hidden = step.scratch[self._residual], None
        self.embed_tokens(residual, step)
        if self.config.embedding_scale != 1:
            step.ops.add(None, residual, self.config.embedding_scale, residual, step.live)
        for layer in self.layers:
            hidden = layer(hidden, residual, step)
        return self.norm(hidden, residual, step)


def _own_or(targets: Vocabulary, scope: Scope, name: str, size: int, width: int) -> Vocabulary:
    fits = targets.shape == (size, width)
    return targets if fits and not scope.has(f"{name}.weight") else Vocabulary(scope, name, size, width)


def _draft_token_ids(scope: Scope, config: BlockDrafterConfig) -> Tensor | None:
    """The target's id for each row of a head with a reduced vocabulary."""
    scope.weights.skip("t2d")
    size, vocab_size = config.draft_vocab_size, config.decoder.vocab_size
    if size == vocab_size and "d2t" not in scope.weights:
        return None
    ids = scope.weights.read_ids("d2t", size) + torch.arange(size)
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise CheckpointError(
            f"The drafter's tensor d2t leads outside the vocabulary of {vocab_size:,} tokens. Download it again."
        )
    return None if torch.equal(ids, torch.arange(vocab_size)) else ids.to(scope.backend.device, torch.int32)


def _selector(scope: Scope, config: BlockDrafterConfig) -> Selector | None:
    if config.selector is None:
        return None
    rank, vocab_size = config.selector.rank, config.decoder.vocab_size
    # Released files have no suffix on the codebooks, and transformers adds one when it saves them.
    suffix = ".weight" if f"{scope.prefix}predecessor_codebook.weight" in scope.weights else ""
    return Selector(
        scope.matrix("hidden_projection.weight", rank, config.decoder.hidden_size, exact=True),
        scope.matrix(f"predecessor_codebook{suffix}", vocab_size, rank, exact=True),
        scope.matrix(f"successor_codebook{suffix}", vocab_size, rank, exact=True),
        config.selector.top_k,
    )


def _markov_head(scope: Scope, config: BlockDrafterConfig) -> MarkovHead | None:
    if not config.markov_rank:
        return None
    return MarkovHead(
        scope.matrix("markov_w1.weight", config.decoder.vocab_size, config.markov_rank),
        scope.matrix("markov_w2.weight", config.draft_vocab_size, config.markov_rank),
    )


def _confidence_head(scope: Scope, config: BlockDrafterConfig) -> ConfidenceHead | None:
    if not config.confidence_head:
        return None
    inputs = config.decoder.hidden_size + config.markov_rank * config.confidence_with_markov
    return ConfidenceHead(scope.matrix("weight", 1, inputs, exact=True), scope.constant(scope.read("bias", (1,))))
