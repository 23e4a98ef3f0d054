"""The Triton kernels on the integers of AWQ, GPTQ and compressed-tensors."""

import pytest
import torch
from ops.test_embedding import embed

from support.kernels import REFERENCE, assert_same_bits, ints, linear
from surefoot.quantization.integer import IntegerMatrix

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(
    ("bits", "group", "dtype", "has_zeros"),
    [
        (4, 32, torch.float16, False),
        (4, 32, torch.bfloat16, True),
        (4, 128, torch.float16, True),
        (8, 32, torch.float32, False),
        (8, 32, torch.float32, True),
        (8, 0, torch.bfloat16, True),
    ],
)
def test_every_kind_of_header(backend, bits, group, dtype, has_zeros):
    codes, groups = torch.randint(256, (10, 160 * bits // 8), dtype=torch.uint8), (10, -(-160 // (group or 160)))
    zeros = torch.randint(2**bits, groups) - 128 * (bits == 8) if has_zeros else None
    matrix = IntegerMatrix.of(codes, 160, bits, group, (torch.randn(groups) / 2**bits).to(dtype), zeros)
    weight, rows = backend.pack(matrix, matrix.format), torch.randn(3, 160)
    assert torch.equal(embed(backend, ints(9, 0), weight), matrix.float()[[9, 0]])
    products = linear(backend, rows, weight)
    torch.testing.assert_close(products, linear(REFERENCE, rows, weight), rtol=0, atol=1e-4)

    stack, out = backend.pack_stack([matrix[:5], matrix[5:]], 2, matrix.format), torch.zeros(1, 2, 5)
    backend.ops.grouped_gemm(rows[2].expand(1, 2, -1), stack, ints(0, 1)[None], out, ints(1))
    assert_same_bits(out.flatten(), products[2])
