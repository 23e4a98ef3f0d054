"""What a layer is built from: the tensors under its name, and a place to declare its needs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from torch import Tensor

from surefoot.backends.interface import AttentionBackend, Backend
from surefoot.checkpoint.dummy import DummyWeights
from surefoot.checkpoint.weights import Weights
from surefoot.distributed.sharding import Ranks
from surefoot.errors import CheckpointError
from surefoot.layers.lora import Cut, LoRABank, LoRASite, Shape, uncut
from surefoot.ops.linear_attention import StateSpec
from surefoot.ops.needs import Needs, Scratch
from surefoot.ops.paged_attention import KVCacheSpec
from surefoot.quantization.block_scaled import Matrix, ScaledMatrix, expanded, format_of
from surefoot.quantization.integer import TABLE_BITS
from surefoot.quantization.weight import Weight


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
    loras: LoRABank | None = None

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def read(self, name: str, shape: tuple[int, ...], rows: slice | None = None) -> Tensor:
        """As floats, however it is stored."""
        return self.weights.read(self.prefix + name, shape, rows)

    def read_matrix(
        self, name: str, shape: tuple[int, ...], rows: slice | None = None, index: int | None = None
    ) -> Matrix:
        """FP8 and MXFP4 stay as they are, for `pack` and `stack`. `index` picks one matrix of a stack."""
        return self.weights.read_matrix(self.prefix + name, shape, rows, index)

    def matrix(self, name: str, outputs: int, inputs: int, exact: bool = False) -> Weight:
        return self.pack_table(self.read(name, (outputs, inputs)), exact)

    def pack_table(self, matrix: Tensor, exact: bool = False) -> Weight:
        """An embedding table or a head."""
        return replace(self, bits=self.bits and TABLE_BITS).pack(matrix, exact)

    def pack(self, matrix: Matrix, exact: bool = False) -> Weight:
        """An `exact` matrix is never quantized: it is small, and much depends on it."""
        matrix = self._as_held(matrix, exact)
        return self.backend.pack(matrix, self.dtype, self._bits_for(matrix, exact))

    def stack(self, matrices: Iterable[Matrix], count: int, exact: bool = False) -> Weight:
        held = (self._as_held(matrix, exact) for matrix in matrices)
        first = next(held)
        return self.backend.pack_stack(self._alike(first, held), count, self.dtype, self._bits_for(first, exact))

    def lora_site(self, modules: Sequence[str], shape: Shape, own_shape: Shape, cut: Cut = uncut) -> LoRASite:
        if self.loras is None:
            return LoRASite()
        return self.loras.add_site([self.prefix + module for module in modules], shape, own_shape, cut)

    def constant(self, values: Tensor) -> Tensor:
        """Small tensors stay in float32."""
        return values.to(self.backend.device, torch.float32)

    def scratch(self, name: str, width: int) -> Scratch:
        self.needs.scratch.add(scratch := Scratch(name, width))
        return scratch

    def cache(self, spec: KVCacheSpec) -> int:
        """Returns the cache's index in `Step.caches`."""
        self.needs.caches.append(spec)
        return len(self.needs.caches) - 1

    def state(self, spec: StateSpec) -> int:
        """Returns the state's index in `Step.states`."""
        self.needs.states.append(spec)
        return len(self.needs.states) - 1

    def _as_held(self, matrix: Matrix, exact: bool) -> Matrix:
        """A scaled matrix is quantized again only to fewer bits."""
        format = format_of(matrix)
        return expanded(matrix) if exact or (format and self.bits and self.bits < format.bits) else matrix

    def _bits_for(self, matrix: Matrix, exact: bool) -> int | None:
        return None if exact or isinstance(matrix, ScaledMatrix) else self.bits

    def _alike(self, first: Matrix, others: Iterable[Matrix]) -> Iterator[Matrix]:
        for matrix in chain([first], others):
            if format_of(matrix) != format_of(first):
                raise CheckpointError(
                    f"The experts or heads of {self.prefix.rstrip('.')} are stored in different formats, and one "
                    "matmul reads them all. Use a checkpoint that quantizes all of them or none."
                )
            yield matrix
