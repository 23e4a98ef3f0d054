"""A model from its config to its weights on the device. All that can be refused without the weights comes first."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import torch

from surefoot.backends.attention import attention_backend
from surefoot.backends.heap import reusing_memory
from surefoot.backends.interface import Backend
from surefoot.backends.ops.matmul import Weight
from surefoot.backends.ranks import Ranks
from surefoot.backends.reference import ReferenceOps
from surefoot.checkpoint import Checkpoint, DecoderConfig, Weights
from surefoot.checkpoint.dummy import DummyWeights
from surefoot.checkpoint.safetensors_file import FLOAT_DTYPES
from surefoot.engine.options import QUANTIZATION_BITS
from surefoot.engine.weight_sizes import weight_bytes
from surefoot.layers.adapters import AdapterBank
from surefoot.layers.scope import Scope
from surefoot.models import family_of
from surefoot.models.decoder import Decoder


@dataclass(frozen=True)
class Placement:
    """What a target and its drafter are both built for."""

    backend: Backend
    ranks: Ranks
    positions: int


class WeightSource:
    def __init__(self, checkpoint: Checkpoint, dtype: str, quantization: str = "none") -> None:
        self.checkpoint = checkpoint
        self.name = checkpoint.name
        self.bits = QUANTIZATION_BITS[quantization]
        self._dtype = dtype

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.checkpoint.stored_dtype() if self._dtype == "auto" else getattr(torch, self._dtype)

    @cached_property
    def weight_bytes(self) -> int:
        return weight_bytes(self._shapes(), self.dtype, self.bits)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return self.checkpoint.tensor_shapes()

    @contextmanager
    def scope(self, placement: Placement, attention: str) -> Iterator[Scope]:
        """By its end, every tensor must have been read."""
        with self.checkpoint.weights() as weights, reusing_memory():
            yield self._scope_on(weights, placement, attention)
            weights.finish()

    def _scope_on(self, weights: Weights | DummyWeights, placement: Placement, attention: str) -> Scope:
        backend, kernel = placement.backend, attention_backend(attention, placement.backend.ops)
        return Scope(backend, kernel, weights, self.dtype, placement.positions, self.bits, ranks=placement.ranks)


class ModelSource(WeightSource):
    def __init__(self, checkpoint: Checkpoint, dtype: str, quantization: str = "none") -> None:
        super().__init__(checkpoint, dtype, quantization)
        self._family = family_of(checkpoint)
        self.config: DecoderConfig = self._family.read_config(checkpoint.config)

    def load(self, placement: Placement, attention: str, adapters: AdapterBank | None = None) -> Decoder:
        with self.scope(placement, attention) as scope:
            return self._family.build(replace(scope, adapters=adapters), self.config)


class _Weightless:
    """As much of a backend as it takes to build a model of no memory."""

    device = torch.device("meta")
    ops = ReferenceOps()

    def pack(self, matrix: torch.Tensor, dtype: torch.dtype, bits: int | None) -> Weight:
        return Weight(matrix, *matrix.shape)

    def pack_stack(self, matrices: Iterable[torch.Tensor], count: int, dtype: torch.dtype, bits: int | None) -> Weight:
        return self.pack(list(matrices)[0], dtype, bits)  # noqa: RUF015  (each must be read, to be counted)


class DummySource(ModelSource):
    """Needs only the config, and so takes the dtype from that."""

    @cached_property
    def dtype(self) -> torch.dtype:
        config = self.checkpoint.config.text_model()
        stated = config.text("dtype", config.text("torch_dtype", "bfloat16")) if self._dtype == "auto" else self._dtype
        for dtype in FLOAT_DTYPES.values():
            if str(dtype) == f"torch.{stated}":
                return dtype
        raise config.error(
            "dtype" if "dtype" in config else "torch_dtype", "which is not supported. Give the option dtype."
        )

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        with self.scope(Placement(cast(Backend, _Weightless()), Ranks(), positions=1), "torch") as scope:
            self._family.build(scope, self.config)
        return cast(DummyWeights, scope.weights).shapes_read

    @contextmanager
    def scope(self, placement: Placement, attention: str) -> Iterator[Scope]:
        with reusing_memory():
            yield self._scope_on(DummyWeights(placement.backend.device), placement, attention)
