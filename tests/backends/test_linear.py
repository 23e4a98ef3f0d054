import pytest
import torch

from support.kernels import REFERENCE, assert_row_invariant, assert_same_bits, every_dtype, linear

# Inputs end on both sides of a vector and of a chunk, and outputs on both sides of a panel and of a group of panels.
every_shape = pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 1), (15, 7), (17, 33), (64, 128), (65, 257), (300, 515), (100, 2051), (35, 8193)]
)


def as_multiplied(rows, isa, dtype):
    return rows.bfloat16().float() if (isa, dtype) == ("avx512_bf16", torch.bfloat16) else rows


@every_dtype
@every_shape
@pytest.mark.parametrize("has_bias", [False, True])
def test_matches_the_reference(backend, isa, dtype, outputs, inputs, has_bias):
    matrix, rows = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(43, inputs)
    bias = torch.randn(outputs) if has_bias else None
    expected = linear(REFERENCE, as_multiplied(rows, isa, dtype), REFERENCE.pack(matrix, dtype), bias)
    # Outputs are about 1 in size, and each input adds a rounding to the walk.
    tolerance = 4e-7 * inputs**0.5
    torch.testing.assert_close(
        linear(backend, rows, backend.pack(matrix, dtype), bias), expected, rtol=0, atol=tolerance
    )


@every_dtype
@every_shape
def test_is_row_invariant(backends, dtype, outputs, inputs):
    weight, bias = backends[0].pack(torch.randn(outputs, inputs), dtype), torch.randn(outputs)
    assert_row_invariant(backends, lambda backend, rows: linear(backend, rows, weight, bias), torch.randn(20, inputs))


@every_dtype
def test_rounds_only_what_it_must(backend, isa, dtype):
    rows = torch.randn(7, 301)
    assert_same_bits(linear(backend, rows, backend.pack(torch.eye(301), dtype)), as_multiplied(rows, isa, dtype))


@every_dtype
def test_a_row_that_is_not_finite_spoils_no_other(backend, dtype):
    weight, rows = backend.pack(torch.randn(70, 259), dtype), torch.randn(15, 259)
    clean = linear(backend, rows, weight)
    rows[::2] = torch.nan
    assert_same_bits(linear(backend, rows, weight)[1::2], clean[1::2])


def test_no_live_rows_write_nothing(backend):
    assert linear(backend, torch.empty(0, 9), backend.pack(torch.randn(5, 9), torch.float32)).shape == (0, 5)
