"""What a layer is built from: the tensors under its name, and a place to declare its needs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from torch import Tensor

from surefoot.backends.interface import AttentionBackend, Backend
from surefoot.checkpoint.dummy import DummyWeights
from surefoot.checkpoint.packer import Packer
from surefoot.checkpoint.quant_methods.method import ACTIVATION_SCALES
from surefoot.checkpoint.safetensors_file import DTYPES
from surefoot.checkpoint.weights import Weights
from surefoot.distributed.sharding import Ranks
from surefoot.errors import CheckpointError
from surefoot.layers.lora import Cut, LoRABank, LoRASite, Shape, uncut
from surefoot.layers.step import common_dtype
from surefoot.ops.linear_attention import StateSpec
from surefoot.ops.needs import Needs, Scratch
from surefoot.ops.paged_attention import KVCacheSpec
from surefoot.quantization.integer import INT8, IntegerFormat
from surefoot.quantization.matrix import Matrix, QuantizedMatrix, expanded
from surefoot.quantization.weight import FLOATS, Weight, WeightFormat

# No backend pads so many outputs, so a stack of such matrices is laid out as the one that has all their rows.
BLOCK_ROWS = 64


@dataclass(frozen=True)
class Scope:
    backend: Backend
    attention: AttentionBackend
    weights: Weights | DummyWeights
    dtype: torch.dtype
    positions: int  # How many the model will be asked for.
    quantization: IntegerFormat | None = None  # What matrices are rounded to at load.
    needs: Needs = field(default_factory=Needs)
    prefix: str = ""
    ranks: Ranks = field(default_factory=Ranks)
    loras: LoRABank | None = None
    packer: Packer = field(default_factory=Packer)
    rope_tables: dict[object, Tensor] = field(default_factory=dict)  # Those made so far. A drafter has its target's.
    keeps_floats: bool = False  # Whether a matrix of floats keeps its own dtype, rather than taking `dtype`.

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def at_least_int8(self) -> "Scope":
        """For matrices that 4 bits would harm too much."""
        return replace(self, quantization=self.quantization and INT8)

    def without_rounding(self, *modules: str) -> "Scope":
        """For packing their matrices as floats. Only float32 holds the values of a quantized one."""
        if any(self.weights.must_stay_exact(f"{self.prefix}{module}.weight") for module in modules):
            return replace(self, dtype=torch.float32, quantization=None)
        return self

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def read(self, name: str, shape: tuple[int, ...], rows: slice | None = None) -> Tensor:
        """As floats, however it is stored."""
        return self.weights.read(self.prefix + name, shape, rows)

    def read_matrix(
        self, name: str, shape: tuple[int, ...], rows: slice | None = None, index: int | None = None
    ) -> Matrix:
        """Only for `pack` and `stack`, as it may be shape-only. A quantized one stays as it is.

        `index` picks one matrix of a stack.
        """
        return self.packer.source(self.weights, self.prefix + name).read_matrix(self.prefix + name, shape, rows, index)

    def read_ids(self, name: str, *shape: int) -> Tensor:
        """Whole numbers, as int64."""
        return self.weights.read_ids(self.prefix + name, *shape)

    def only_checksum(self) -> None:
        """Keeps none of the tensors under this name, but has them count in the digest of the weights."""
        if isinstance(weights := self.packer.source(self.weights, self.prefix), Weights):
            for name, place in weights.places.items():
                counts = place.header.dtype in DTYPES and not name.endswith(ACTIVATION_SCALES)
                if counts and name.startswith(self.prefix):
                    weights.read_piece(name, None)
        self.weights.skip_all(self.prefix)

    def matrix(self, name: str, outputs: int, inputs: int, exact: bool = False) -> Weight:
        return self.at_least_int8().pack(self.read(name, (outputs, inputs)), exact)

    def pack_table(self, blocks: Iterable[Matrix], count: int) -> Weight:
        """An embedding table or a head, whose errors go straight into the logits.

        Its rows come in `count` equal blocks. If there are several, each has a multiple of `BLOCK_ROWS`.
        """
        if count == 1:
            return self.at_least_int8().pack(next(iter(blocks)))
        stack = self.at_least_int8().stack(blocks, count)
        return replace(stack, data=stack.data.flatten(0, 1), outputs=count * stack.outputs)

    def pack(self, matrix: Matrix, exact: bool = False) -> Weight:
        """An `exact` matrix is never quantized: it is small, and much depends on it."""
        return self.packer.pack(self.backend, *self._held(matrix, exact))

    def stack(self, matrices: Iterable[Matrix], count: int, exact: bool = False) -> Weight:
        held = (self._held(matrix, exact) for matrix in matrices)
        first, format = next(held)
        return self.packer.pack_stack(self.backend, chain([first], self._all_in(format, held)), count, format)

    def lora_site(self, modules: Sequence[str], shape: Shape, own_shape: Shape, cut: Cut = uncut) -> LoRASite:
        if self.loras is None:
            return LoRASite()
        return self.loras.add_site([self.prefix + module for module in modules], shape, own_shape, cut)

    def constant(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A small tensor, which is neither packed nor rounded to the model's dtype.

        Keep what this gives, or a view of it. An update of the weights would not reach a tensor computed from it.
        """
        return self.packer.constant(self.table(values, dtype))

    def table(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The same for one that follows from the config alone, and that an update of the weights leaves."""
        return values.to(self.backend.device, dtype)

    def scalar(self, name: str) -> float:
        """A stored number that is an argument of a kernel."""
        return self.packer.scalars.setdefault(self.prefix + name, float(self.read(name, (1,))))

    def input_dtype(self, weights: Iterable[Weight]) -> torch.dtype:
        """For the inputs of GEMMs with these weights. A LoRA would read them too, and rounds nothing."""
        return torch.float32 if self.loras else common_dtype(weight.input_dtype for weight in weights)

    def scratch(self, name: str, width: int, dtype: torch.dtype = torch.float32) -> Scratch:
        self.needs.scratch.add(scratch := Scratch(name, width, dtype))
        return scratch

    def cache(self, spec: KVCacheSpec, may_be_fp8: bool = False) -> int:
        """Returns the cache's index in `Step.kv_caches`."""
        if may_be_fp8:
            self.needs.fp8_candidates[len(self.needs.kv_caches)] = None
        self.needs.kv_caches.append(spec)
        return len(self.needs.kv_caches) - 1

    def state(self, spec: StateSpec) -> int:
        """Returns the state's index in `Step.states`."""
        self.needs.states.append(spec)
        return len(self.needs.states) - 1

    def _held(self, matrix: Matrix, exact: bool) -> tuple[Matrix, WeightFormat]:
        """The one place where a format is chosen. What is stored quantized is rounded again only to fewer bits."""
        own = matrix.dtype if isinstance(matrix, Tensor) else torch.float32
        floats = FLOATS[own if self.keeps_floats else self.dtype]
        if exact:
            return expanded(matrix), floats
        format = self.quantization or floats
        if isinstance(matrix, QuantizedMatrix) and matrix.format.bits <= format.bits:
            return matrix, matrix.format.for_model(self.dtype)
        return expanded(matrix), format

    def _all_in(self, format: WeightFormat, held: Iterable[tuple[Matrix, WeightFormat]]) -> Iterator[Matrix]:
        for matrix, own in held:
            if own != format:
                raise CheckpointError(
                    f"The experts or heads of {self.prefix.rstrip('.')} are stored in different formats, and one "
                    "matmul reads them all. Use a checkpoint that quantizes all of them or none."
                )
            yield matrix
