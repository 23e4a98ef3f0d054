"""What a layer asks for: scratch, KV cache and state, and how far it can be captured."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.ops.linear_attention import StateSpec
from surefoot.ops.paged_attention import KVCacheSpec

# Runs the named work of a layer that not every graph can hold. In a piecewise graph it becomes a break, so the work
# must write into buffers and return nothing.
Breakable = Callable[[str, Callable[[], object]], None]


class Support(IntEnum):
    NEVER = 0
    SINGLE_TOKEN_DECODE = 1
    UNIFORM_BATCH = 2  # Every request has the same number of tokens.
    ALWAYS = 3


class CaptureSupport(NamedTuple):
    """Ordered by level, so `min` finds a model's weakest layer."""

    level: Support
    layer: str


class Scratch(NamedTuple):
    """A buffer with a row for each token. Layers that declare the same one share it."""

    name: str
    width: int
    dtype: torch.dtype = torch.float32


@dataclass
class Needs:
    scratch: set[Scratch] = field(default_factory=set)
    kv_caches: list[KVCacheSpec] = field(default_factory=list)
    # By index, the KV caches whose kernels could take FP8, each with the bias that its keys have on this rank.
    fp8_candidates: dict[int, Tensor | None] = field(default_factory=dict)
    fp8_caches: set[int] = field(default_factory=set)  # Those that start-up has chosen.
    states: list[StateSpec] = field(default_factory=list)
    supports: set[CaptureSupport] = field(default_factory=set)
    rope_bytes: int = 0  # Taken already. They grow with the context, so the count of the weights leaves them out.
    unsplit_tokens: int = 0  # If the tokens of a feature see each other, the most that one has.
    token_bytes: int = 0  # Of the matrices that one token is multiplied by: no embeddings, and only the chosen experts.
