"""All that a layer can reach while it runs. No Python value in it varies between the steps that share a graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.ops import Ops
from surefoot.ops.image_positions import ImageSpans
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.linear_attention import State
from surefoot.ops.lora import LoRARows
from surefoot.ops.needs import Breakable, Scratch
from surefoot.ops.paged_attention import KVCache


@dataclass(frozen=True)
class Rows:
    """As much of a step as a matmul needs, for rows that are not its tokens."""

    ops: Ops
    live: Tensor
    breakable: Breakable
    lora_rows: LoRARows | None = None


class KVCacheView(NamedTuple):
    """One KV cache, and where the step's requests lie in it. Caches of different groups have different blocks."""

    cache: KVCache
    block_table: Tensor
    batch: InputBatch  # The step's, with this cache's slots.


class FeatureRows(NamedTuple):
    """Where each request's multimodal features lie."""

    ends: Tensor  # The position after its last.
    images: ImageSpans


@dataclass(frozen=True)
class Step:
    ops: Ops
    batch: InputBatch
    kv_caches: Sequence[KVCacheView]
    scratch: Mapping[Scratch, Tensor]  # Each is [tokens, width].
    breakable: Breakable
    states: Sequence[State] = ()
    lora_rows: LoRARows | None = None  # None under a key without LoRAs.
    features: FeatureRows | None = None  # None in an encoder.

    @property
    def live(self) -> Tensor:
        return self.batch.live_tokens


Sublayer = Callable[[Tensor, Step], Tensor]


def input_dtype_of(*readers: object) -> torch.dtype:
    """In which to write what these layers read. Some say, as `input_dtype`, that they would only round it for GEMMs."""
    return common_dtype(getattr(reader, "input_dtype", torch.float32) for reader in readers if reader is not None)


def common_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    first, *others = set(dtypes)
    return torch.float32 if others else first
