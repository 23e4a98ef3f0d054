"""A model from its config to its weights on the device. All that can be refused without the weights comes first."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from surefoot.backends.attention import attention_backend
from surefoot.backends.interface import Backend
from surefoot.checkpoint import Checkpoint
from surefoot.layers.scope import Scope
from surefoot.models import family_of
from surefoot.models.decoder import Decoder


class WeightSource:
    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        self.checkpoint = checkpoint
        self.name = checkpoint.name
        self._dtype = dtype

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.checkpoint.stored_dtype() if self._dtype == "auto" else getattr(torch, self._dtype)

    @property
    def weight_bytes(self) -> int:
        return self.checkpoint.weight_bytes(self.dtype)

    @contextmanager
    def scope(self, backend: Backend, attention: str, positions: int) -> Iterator[Scope]:
        """By its end, every tensor must have been read."""
        with self.checkpoint.weights() as weights:
            yield Scope(backend, attention_backend(attention, backend.ops), weights, self.dtype, positions)
            weights.finish()


class ModelSource(WeightSource):
    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        super().__init__(checkpoint, dtype)
        self._family = family_of(checkpoint)
        self.config = self._family.read_config(checkpoint.config)

    def load(self, backend: Backend, attention: str, positions: int) -> Decoder:
        with self.scope(backend, attention, positions) as scope:
            return self._family.build(scope, self.config)
