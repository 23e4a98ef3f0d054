"""Random weights of any shape, for `--load-format dummy`: a real model's speed without its files."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor


class DummyWeights:
    """A tensor's values depend only on its name and the kind of device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.shapes_read: dict[str, tuple[int, ...]] = {}

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], rows: slice | None = None) -> Tensor:
        tensor = torch.empty(shape, device=self._device)
        if not tensor.is_meta:
            generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
            # Scaled so that activations stay near 1, and so finite in every dtype.
            bound = (3 / shape[-1]) ** 0.5 if len(shape) > 1 else 1
            tensor.uniform_(-bound, bound, generator=generator)
        self.shapes_read[name] = shape
        return tensor if rows is None else tensor[rows]

    def read_ids(self, name: str, *shape: int) -> Tensor:
        """A vector is zeros. Each row of a table counts up from zero."""
        return torch.arange(shape[-1]).expand(shape) * (len(shape) > 1)

    def rename(self, new_name: Callable[[str], str]) -> None:
        pass

    def skip(self, name: str) -> None:
        pass

    def skip_all(self, prefix: str) -> None:
        pass
