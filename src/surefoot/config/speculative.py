"""The checked form of `--speculative-config`."""

from dataclasses import dataclass

DRAFT_METHODS = ("ngram", "draft_model", "dflash", "dspark")
MAX_DRAFTS = 31
MAX_NGRAM = 64


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str | None  # None leaves it to the model's config.
    model: str | None
    revision: str | None
    num_speculative_tokens: int | None  # None is a block drafter's whole block.
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 8
    quantization: str
    enforce_eager: bool
    attention_backend: str
    enable_adaptive_verification: bool
