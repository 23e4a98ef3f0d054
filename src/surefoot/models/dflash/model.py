"""What every block drafter has around its layers: the target's hidden states before them, and the heads after."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from surefoot.layers.linear import GatheredLinear
from surefoot.layers.norm import RMSNorm
from surefoot.layers.residual import Residual
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.layers.vocabulary import Embedding, Head
from surefoot.models.decoder import Decoder, DecoderLayer
from surefoot.models.dflash.config import BlockDrafterConfig
from surefoot.models.drafters import ContextWriter, draft_token_ids, own_or
from surefoot.quantization.weight import Weight


@dataclass(frozen=True)
class Backbone:
    attentions: Sequence[ContextWriter]
    layers: Sequence[DecoderLayer]
    residual: Residual
    raw_confidence: bool = False  # Whether the confidence head comes before the final norm, and has no bias.


BackboneBuilder = Callable[[Scope, BlockDrafterConfig, int], Backbone]  # The last is the rows of a draft block.


class BlockStates(NamedTuple):
    for_head: Tensor
    for_confidence: Tensor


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
    bias: Tensor | None


class BlockDrafterModel:
    def __init__(
        self,
        scope: Scope,
        config: BlockDrafterConfig,
        build_backbone: BackboneBuilder,
        target: Decoder,
        num_drafts: int,
    ) -> None:
        decoder, width = config.decoder, config.decoder.hidden_size
        self.config = config
        self.needs = scope.needs
        self.dtype = scope.dtype
        self.draft_block_size = num_drafts + (not config.sample_from_anchor)
        self.backbone = build_backbone(scope, config, self.draft_block_size)
        self.fc = GatheredLinear(scope, len(config.aux_layers) * config.target_hidden_size, "fc", width)
        self.hidden_norm = RMSNorm(scope / "hidden_norm", width, decoder.rms_norm_eps)
        self.norm = RMSNorm(scope / "norm", width, decoder.rms_norm_eps)
        embeddings = own_or(target.embed_tokens.vocabulary, scope, "embed_tokens", decoder.vocab_size, width)
        self.embed_tokens = Embedding(scope, embeddings, config.embedding_scale)
        self.lm_head = Head(scope, own_or(target.lm_head.vocabulary, scope, "lm_head", config.draft_vocab_size, width))
        self.draft_token_ids = draft_token_ids(scope, config.draft_vocab_size, decoder.vocab_size)
        self.selector = _selector(scope / "candidate_selector", config)
        self.markov_head = _markov_head(scope / "markov_head", config)
        self.confidence_head = _confidence_head(
            scope / "confidence_head.proj", config, not self.backbone.raw_confidence
        )
        self._embeddings = scope.scratch("residual", width)

    def write_context(self, aux_hidden_states: Tensor, step: Step) -> None:
        """`step` is laid out as the target's was."""
        features = self.hidden_norm(None, self.fc(aux_hidden_states, step), step)
        for attention in self.backbone.attentions:
            attention.write_context(features, step)

    def forward(self, step: Step) -> BlockStates:
        backbone, embeddings = self.backbone, step.scratch[self._embeddings]
        self.embed_tokens(embeddings, step)
        hidden, residual = None, backbone.residual.enter(embeddings, step)
        for layer in backbone.layers:
            hidden = layer(hidden, residual, step)
        hidden, residual = backbone.residual.leave(hidden, residual, step)
        normed = self.norm(hidden, residual, step)
        return BlockStates(normed, residual if backbone.raw_confidence else normed)


def _selector(scope: Scope, config: BlockDrafterConfig) -> Selector | None:
    if config.selector is None:
        return None
    rank, vocab_size = config.selector.rank, config.decoder.vocab_size
    # Released files have no suffix on the codebooks, and transformers adds one when it saves them.
    suffix = ".weight" if scope.has("predecessor_codebook.weight") else ""
    return Selector(
        scope.matrix("hidden_projection.weight", rank, config.decoder.hidden_size, exact=True),
        scope.matrix(f"predecessor_codebook{suffix}", vocab_size, rank, exact=True),
        scope.matrix(f"successor_codebook{suffix}", vocab_size, rank, exact=True),
        config.selector.top_k,
    )


def _markov_head(scope: Scope, config: BlockDrafterConfig) -> MarkovHead | None:
    if not config.markov_rank:
        return None
    embedding = scope.matrix("markov_w1.weight", config.decoder.vocab_size, config.markov_rank)
    projection = scope.matrix("markov_w2.weight", config.draft_vocab_size, config.markov_rank)
    scope.needs.token_bytes += projection.matrix_bytes
    return MarkovHead(embedding, projection)


def _confidence_head(scope: Scope, config: BlockDrafterConfig, biased: bool) -> ConfidenceHead | None:
    if not config.confidence_head:
        return None
    inputs = config.decoder.hidden_size + config.markov_rank * config.confidence_with_markov
    bias = scope.constant(scope.read("bias", (1,))) if biased else None
    return ConfidenceHead(scope.matrix("weight", 1, inputs, exact=True), bias)
