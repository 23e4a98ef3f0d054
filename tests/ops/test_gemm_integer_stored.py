"""The GEMMs of integers as GGUF, AWQ, GPTQ and compressed-tensors store them."""

import pytest
import torch

from support.gguf_models import Type, random_blocks
from support.kernels import REFERENCE, check_rows, linear
from surefoot.quantization import gguf
from surefoot.quantization.ggml_types import BlockType
from surefoot.quantization.integer import IntegerMatrix

INPUTS = 768  # Two K blocks.
ROW_COUNTS = (2, 3, 5, 7, 13, 20)  # Tiles of unlike heights, decoded in registers and into the cache.
# The bits, the size of a group, the dtype of the scales, and whether there are zero points.
HEADERS = {
    "float32 scales": (8, 32, torch.float32, False),
    "float32 scales and zeros": (8, 32, torch.float32, True),
    "scales and zeros": (4, 32, torch.bfloat16, True),
    "one scale and zero": (4, 128, torch.float16, True),
}
KINDS = [*HEADERS, *(kind.name for kind in gguf.FORMATS if kind is not BlockType.MXFP4)]


def stored_matrix(kind, outputs, inputs):
    if kind not in HEADERS:
        blocks = torch.from_numpy(random_blocks(Type[kind], (outputs, inputs)))
        return gguf.GgufMatrix(blocks, inputs, gguf.FORMATS[BlockType[kind]], BlockType[kind])
    bits, group, dtype, has_zeros = HEADERS[kind]
    codes, groups = torch.randint(256, (outputs, inputs * bits // 8), dtype=torch.uint8), (outputs, inputs // group)
    zeros = torch.randint(2**bits, groups) - 128 * (bits == 8) if has_zeros else None
    return IntegerMatrix.of(codes, inputs, bits, group, (torch.randn(groups) / 2 ** (bits + 3)).to(dtype), zeros)


@pytest.mark.parametrize("kind", KINDS)
def test_matches_the_reference_and_is_batch_invariant(backends, kind):
    matrix = stored_matrix(kind, 35, INPUTS)
    packed, plain = (device.pack(matrix, matrix.format) for device in (backends[0], REFERENCE))

    def compute(device, rows):
        return linear(device, rows, plain if device is REFERENCE else packed)

    check_rows(backends[:1], compute, torch.randn(4, INPUTS), 1e-5, ROW_COUNTS)
