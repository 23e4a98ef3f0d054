"""All that a layer can reach while it runs. No Python value in it varies between the steps that share a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from surefoot.ops import Ops
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.linear_attention import State
from surefoot.ops.lora import AdaptedRows
from surefoot.ops.needs import Breakable, Scratch
from surefoot.ops.paged_attention import KVCache


@dataclass(frozen=True)
class Rows:
    """As much of a step as a matmul needs, for rows that are not its tokens."""

    ops: Ops
    live: Tensor
    breakable: Breakable
    adapted: AdaptedRows | None = None


@dataclass(frozen=True)
class Step:
    ops: Ops
    layout: InputBatch
    block_table: Tensor
    caches: Sequence[KVCache]
    scratch: Mapping[Scratch, Tensor]  # Each is [tokens, width].
    breakable: Breakable
    states: Sequence[State] = ()
    adapted: AdaptedRows | None = None  # None under a key without adapters.

    @property
    def live(self) -> Tensor:
        return self.layout.live_tokens


Sublayer = Callable[[Tensor, Step], Tensor]
