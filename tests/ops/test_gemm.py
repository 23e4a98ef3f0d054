from dataclasses import replace

import pytest
import torch

from support.kernels import (
    REFERENCE,
    assert_batch_invariant,
    assert_only_spoilt,
    assert_same_bits,
    check_rows,
    every_dtype,
    linear,
    padded,
    run_on_rows,
)
from surefoot.quantization.integer import INT4
from surefoot.quantization.weight import BFLOAT16, FLOAT32, FLOATS

# Inputs end on both sides of a vector and of a K block, and outputs on both sides of a panel and of a tile of them.
every_shape = pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 1), (15, 7), (17, 33), (64, 128), (65, 257), (300, 515), (100, 2051), (35, 8193)]
)


def as_multiplied(rows, dtype):
    return rows.bfloat16().float() if dtype == torch.bfloat16 else rows


@every_dtype
@every_shape
@pytest.mark.parametrize("has_bias", [False, True])
def test_matches_the_reference(backend, dtype, outputs, inputs, has_bias):
    matrix, rows = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(43, inputs)
    bias = torch.randn(outputs) if has_bias else None
    expected = linear(REFERENCE, as_multiplied(rows, dtype), REFERENCE.pack(matrix, FLOATS[dtype]), bias)
    # Outputs are about 1 in size, and each input adds a rounding to the walk.
    tolerance = 4e-7 * inputs**0.5
    torch.testing.assert_close(
        linear(backend, rows, backend.pack(matrix, FLOATS[dtype]), bias), expected, rtol=0, atol=tolerance
    )


@every_dtype
@every_shape
def test_is_batch_invariant(backends, dtype, outputs, inputs):
    weight, bias = backends[0].pack(torch.randn(outputs, inputs), FLOATS[dtype]), torch.randn(outputs)
    assert_batch_invariant(backends, lambda backend, rows: linear(backend, rows, weight, bias), torch.randn(20, inputs))


@pytest.mark.parametrize("format", [BFLOAT16, INT4], ids=lambda format: format.name)
def test_threads_that_share_packed_activations_change_no_bit(backends, format):
    """Two blocks of rows, and seven units of panels for five threads."""
    stack, rows = backends[0].pack_stack(torch.randn(2, 420, 600), 2, format), torch.randn(101, 600)
    chosen = (torch.arange(101)[:, None] % 3 == 0).int()

    def both(backend):
        with backend.time_ops() as times:
            alone = linear(backend, rows, replace(stack, data=stack.data[1]))
            grouped = grouped_gemm(backend, rows[:, None], stack, chosen)
        return torch.cat([alone, grouped[:, 0]]), [times.ops[op].phases for op in ("linear", "grouped_gemm")]

    (expected, private), (actual, shared) = both(backends[0]), both(backends[-1])
    assert (private, shared) == ([1, 1], [2, 2])
    assert_same_bits(actual, expected)


@every_dtype
def test_rounds_only_what_it_must(backend, dtype):
    rows = torch.randn(7, 301)
    assert_same_bits(linear(backend, rows, backend.pack(torch.eye(301), FLOATS[dtype])), as_multiplied(rows, dtype))


def test_bfloat16_factors_too_small_for_a_normal_sum_count_as_zero(backend):
    """AVX-512's dot product would flush such a sum, and a fused multiply-add would not."""
    least = 2.0**-56
    factors = torch.tensor([[least], [-least], [least * 255 / 256], [2.0**-130], [3.0]])
    kept = factors * (factors.abs() >= least)
    assert torch.equal(linear(backend, factors, backend.pack(factors, BFLOAT16)), kept * kept.T)


def test_a_multiply_add_is_rounded_once(backend):
    """Each product is just off half a unit of the sum before it, by less than a float64 of that sum can hold."""
    matrix = torch.tensor([[1 + 2.0**-23, 1 + 2.0**-23], [-1 - 2.0**-23, 1 + 2.0**-23]])
    rows = torch.tensor([[1, 2.0**-24 - 2.0**-47], [1, 2.0**-47 - 2.0**-24]])
    assert torch.equal(linear(backend, rows, backend.pack(matrix, FLOAT32)), matrix[:, 0].expand(2, 2))


@every_dtype
def test_a_row_that_is_not_finite_spoils_no_other(backend, dtype):
    weight, rows = backend.pack(torch.randn(70, 259), FLOATS[dtype]), torch.randn(15, 259)
    clean = linear(backend, rows, weight)
    rows[::2] = torch.nan
    assert_same_bits(linear(backend, rows, weight)[1::2], clean[1::2])


def test_no_live_rows_write_nothing(backend):
    assert linear(backend, torch.empty(0, 9), backend.pack(torch.randn(5, 9), FLOAT32)).shape == (0, 5)


def grouped_gemm(backend, inputs, stack, chosen, bias=None):
    """`inputs` and `chosen` each have one slice, which is then shared with a stride of 0, or one for each choice."""
    choices = max(inputs.shape[1], chosen.shape[1])

    def issue(rows, out, live):
        slices = rows.expand(-1, choices, -1), out.unflatten(1, (choices, -1))
        backend.ops.grouped_gemm(slices[0], stack, padded(chosen).expand(-1, choices), slices[1], live, bias)

    return run_on_rows(backend, issue, inputs, choices * stack.outputs).unflatten(1, (choices, -1))


@pytest.mark.parametrize(("outputs", "inputs", "slices"), [(1, 1, 3), (8, 1100, 1), (70, 8, 3), (65, 257, 1)], ids=str)
def test_grouped_gemm(backends, batch_sizes, dtype, outputs, inputs, slices):
    """Matrices 0 and 3 are never chosen, and would spoil whatever read them."""
    matrices = torch.randn(5, outputs, inputs) / inputs**0.5
    matrices[[0, 3]] = torch.nan
    stacks = {device: device.pack_stack(matrices, 5, FLOATS[dtype]) for device in (*backends, REFERENCE)}
    chosen = torch.tensor([[1, 4, 2], [4, 4, 2], [2, 2, 2], [4, 1, 4]], dtype=torch.int32)
    # Some kernels round their inputs to the weights' dtype, which these survive.
    rows = torch.randn(4, slices, inputs).to(dtype).float()
    bias = torch.randn(5, outputs) if slices == 1 else None

    def compute(device, picks):
        return grouped_gemm(device, rows[picks], stacks[device], chosen[picks], bias)

    check_rows(backends, compute, torch.arange(4), 2e-5, batch_sizes)


@pytest.mark.parametrize("rows", [2, 40, 70])
def test_rows_may_share_their_choices_and_one_that_is_nan_spoils_no_other(backends, rows):
    matrices, inputs = torch.randn(2, 9, 8), torch.randn(rows, 2, 8)
    stack, chosen = backends[-1].pack_stack(matrices, 2, FLOAT32), torch.tensor([[1, 1]], dtype=torch.int32)

    def issue(picked, out, live):
        backends[-1].ops.grouped_gemm(picked, stack, chosen.expand(len(out), -1), out.unflatten(1, (2, 9)), live)

    clean = run_on_rows(backends[-1], issue, inputs, 18)
    assert_same_bits(clean, grouped_gemm(backends[-1], inputs, stack, chosen.repeat(rows, 1)).flatten(1))
    torch.testing.assert_close(clean, (inputs @ matrices[1].T).flatten(1), rtol=0, atol=1e-5)
    inputs[1, 0, 0] = torch.nan
    assert_only_spoilt(run_on_rows(backends[-1], issue, inputs, 18), clean, [1])
