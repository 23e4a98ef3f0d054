"""What a layer is built from: the tensors under its name, and a place to declare its needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from surefoot.backends.attention import AttentionBackend
from surefoot.backends.interface import Backend
from surefoot.backends.needs import Needs, Scratch
from surefoot.backends.ops.attention import PagedCacheSpec
from surefoot.backends.ops.matmul import Weight
from surefoot.backends.ops.state import StateSpec
from surefoot.backends.quantization import TABLE_BITS
from surefoot.backends.ranks import Ranks
from surefoot.checkpoint import Weights
from surefoot.checkpoint.dummy import DummyWeights
from surefoot.layers.adapters import AdapterBank, AdapterSite, Cut, Shape, uncut


@dataclass(frozen=True)
class Scope:
    backend: Backend
    attention: AttentionBackend
    weights: Weights | DummyWeights
    dtype: torch.dtype
    positions: int  # How many the model will be asked for.
    bits: int | None = None  # Of quantized matrices.
    needs: Needs = field(default_factory=Needs)
    prefix: str = ""
    ranks: Ranks = field(default_factory=Ranks)
    adapters: AdapterBank | None = None

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def read(self, name: str, shape: tuple[int, ...], rows: slice | None = None) -> Tensor:
        return self.weights.read(self.prefix + name, shape, rows)

    def matrix(self, name: str, outputs: int, inputs: int, exact: bool = False) -> Weight:
        return self.pack_table(self.read(name, (outputs, inputs)), exact)

    def pack_table(self, matrix: Tensor, exact: bool = False) -> Weight:
        """An embedding table or a head."""
        return replace(self, bits=self.bits and TABLE_BITS).pack(matrix, exact)

    def pack(self, matrix: Tensor, exact: bool = False) -> Weight:
        """An `exact` matrix is never quantized: it is small, and much depends on it."""
        return self.backend.pack(matrix, self.dtype, None if exact else self.bits)

    def stack(self, matrices: Iterable[Tensor], count: int, exact: bool = False) -> Weight:
        return self.backend.pack_stack(matrices, count, self.dtype, None if exact else self.bits)

    def adapter_site(self, modules: Sequence[str], shape: Shape, own_shape: Shape, cut: Cut = uncut) -> AdapterSite:
        if self.adapters is None:
            return AdapterSite()
        return self.adapters.add_site([self.prefix + module for module in modules], shape, own_shape, cut)

    def constant(self, values: Tensor) -> Tensor:
        """Small tensors stay in float32."""
        return values.to(self.backend.device, torch.float32)

    def scratch(self, name: str, width: int) -> Scratch:
        self.needs.scratch.add(scratch := Scratch(name, width))
        return scratch

    def cache(self, spec: PagedCacheSpec) -> int:
        """Returns the cache's index in `Step.caches`."""
        self.needs.caches.append(spec)
        return len(self.needs.caches) - 1

    def state(self, spec: StateSpec) -> int:
        """Returns the state's index in `Step.states`."""
        self.needs.states.append(spec)
        return len(self.needs.states) - 1
