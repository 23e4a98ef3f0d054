"""A pytest plugin that swaps in the extension built with sanitizers, and gives it buffers whose ends they can see."""

import importlib.util
import os
import sys
from pathlib import Path

import torch

NAME = "surefoot.backends.cpu._native"

(library,) = Path(os.environ["SUREFOOT_SANITIZED_BUILD"]).glob("_native*.so")
spec = importlib.util.spec_from_file_location(NAME, library)
sys.modules[NAME] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[NAME])

from surefoot.backends.cpu import backend, layouts, memory  # noqa: E402

assert backend._native.__file__ == str(library.absolute())


def heap_zeros(shape, dtype):
    """Mapped memory has no red zones."""
    return torch.zeros(tuple(shape), dtype=dtype)


backend.lazy_zeros = layouts.lazy_zeros = heap_zeros
memory.WeightArena.zeros = staticmethod(heap_zeros)
