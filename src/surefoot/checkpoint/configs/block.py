"""What a block drafter's config.json says, whichever of the published formats it is in."""

from dataclasses import dataclass
from typing import Literal

from surefoot.checkpoint.configs.decoder import DecoderConfig


@dataclass(frozen=True)
class LayerMask:
    causal: bool
    window: int | None  # A query sees the keys less than this far from it.


@dataclass(frozen=True)
class ConvolutionConfig:
    kernel_size: int
    group_size: int


@dataclass(frozen=True)
class SelectorConfig:
    rank: int
    top_k: int


@dataclass(frozen=True, kw_only=True)
class BlockDrafterConfig:
    method: Literal["dflash", "dspark"]  # DFlash2 is a dflash with a convolution and a selector.
    decoder: DecoderConfig  # The drafter's own layers. Its vocabulary is the target's.
    masks: tuple[LayerMask, ...]  # One for each layer.
    target_hidden_size: int
    num_target_layers: int | None  # None if the config does not say.
    aux_layers: tuple[int, ...]  # The stream that leaves each of these layers of the target; -1 is its embeddings.
    block_size: int  # The rows that it was trained on.
    mask_token_id: int
    sample_from_anchor: bool  # Whether a row predicts the next token, rather than the one at its own position.
    draft_vocab_size: int  # The rows of its head. If fewer than the vocabulary, the tensor d2t maps them.
    embedding_scale: float = 1.0
    logit_multiplier: float = 1.0
    logit_cap: float | None = None
    convolution: ConvolutionConfig | None = None
    selector: SelectorConfig | None = None
    markov_rank: int = 0
    confidence_head: bool = False
    confidence_with_markov: bool = False

    @property
    def most_drafts(self) -> int:
        return self.block_size - (not self.sample_from_anchor)
