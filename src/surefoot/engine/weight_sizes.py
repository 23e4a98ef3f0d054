"""The bytes that a model's weights will take, from names and shapes alone: it is refused before they download."""

import math
import re
from collections.abc import Mapping

import torch

from surefoot.backends.quantization import TABLE_BITS, row_bytes

# These follow what the layers ask of `Scope`.
_TABLE = re.compile(r"(embed_tokens|lm_head|markov_w\d)\.weight$")
_NEVER_QUANTIZED = re.compile(
    r"(\.gate|_gate|conv1d|in_proj_[ab])\.weight$|base_kernel$|^candidate_selector\.|^confidence_head\."
)


def weight_bytes(shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype, bits: int | None) -> int:
    return sum(_tensor_bytes(name, shape, dtype, bits) for name, shape in shapes.items())


def _tensor_bytes(name: str, shape: tuple[int, ...], dtype: torch.dtype, bits: int | None) -> int:
    if bits is None or len(shape) < 2 or _NEVER_QUANTIZED.search(name):
        return math.prod(shape) * dtype.itemsize
    return math.prod(shape[:-1]) * row_bytes(shape[-1], TABLE_BITS if _TABLE.search(name) else bits)
