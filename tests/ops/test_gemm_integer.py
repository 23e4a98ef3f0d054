import pytest
import torch

from support.kernels import (
    REFERENCE,
    assert_batch_invariant,
    assert_same_bits,
    every_dtype,
    linear,
    run_on_rows,
)
from surefoot.quantization.integer import GROUP, INT4, INT8
from surefoot.quantization.weight import FLOAT32, Weight

pytestmark = pytest.mark.parametrize("format", [INT8, INT4], ids=["int8", "int4"])
# Inputs end on both sides of a group, a strip and a K block, and outputs on both sides of a panel and a tile of them.
every_shape = pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 1), (15, 31), (17, 65), (64, 576), (130, 609), (35, 2051)]
)


def values(backend, weight):
    def issue(token_ids, out, live):
        backend.ops.embed(token_ids, weight, out, live)

    return run_on_rows(backend, issue, torch.arange(weight.outputs, dtype=torch.int32), weight.inputs)


@every_dtype
def test_weights_are_rounded_as_the_reference_rounds_them(backend, format, dtype):
    matrix = torch.randn(150, 901) * torch.logspace(-38 if dtype == torch.float32 else -7, 4, 150)[:, None]
    matrix[70], matrix[71, 32:64], matrix[72] = 0, 0, torch.tensor([1.0, -1.0]).repeat(451)[:901]
    matrix = matrix.to(dtype)
    assert_same_bits(values(backend, backend.pack(matrix, format)), REFERENCE.pack(matrix, format).dequantize())


def test_rounding_beats_a_scale_taken_from_the_peak(format):
    groups = torch.randn(2000, GROUP)
    scales = groups.abs().amax(1, keepdim=True) / (2 ** (format.bits - 1) - 1)
    plain_error = ((groups / scales).round() * scales - groups).square().sum()
    assert (REFERENCE.pack(groups, format).dequantize() - groups).square().sum() < 0.9 * plain_error


def test_a_range_of_outputs_packs_to_the_same_bits(backends, format):
    matrix, rows = torch.randn(600, 330), torch.randn(5, 330)
    whole = linear(backends[0], rows, backends[0].pack(matrix, format))
    for backend, kept in zip(backends, (slice(7, 8), slice(3, 590), slice(100, 600)), strict=True):
        assert_same_bits(linear(backend, rows, backend.pack(matrix[kept], format)), whole[:, kept])


def test_takes_the_bytes_that_it_is_counted_for(cpu, format):
    assert cpu.pack(torch.randn(128, 576), format).data.nbytes == 128 * format.row_bytes(576)
    assert format.row_bytes(576) * 8 / 576 == format.bits + 0.5


@every_shape
def test_matches_the_reference(backend, format, outputs, inputs):
    matrix, rows, bias = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(43, inputs), torch.randn(outputs)
    rows[0] = 0
    actual, expected = (linear(each, rows, each.pack(matrix, format), bias) for each in (backend, REFERENCE))
    torch.testing.assert_close(actual, expected, rtol=0, atol=4e-7 * (inputs**0.5 + 2))


@every_shape
def test_is_batch_invariant(backends, format, outputs, inputs):
    weight, bias = backends[0].pack(torch.randn(outputs, inputs), format), torch.randn(outputs)
    assert_batch_invariant(backends, lambda backend, rows: linear(backend, rows, weight, bias), torch.randn(20, inputs))


def test_the_largest_sums_do_not_saturate(backend, format):
    signs = torch.stack([torch.ones(64), -torch.ones(64), torch.tensor([1.0] + [-1.0] * 31).repeat(2)])
    actual, expected = (linear(each, signs, each.pack(signs, format)) for each in (backend, REFERENCE))
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


def test_an_outlier_coarsens_only_its_own_group(backend, format):
    matrix, rows = torch.randn(20, 128), torch.randn(3, 128)
    matrix[:, :GROUP] = 0
    weight = backend.pack(matrix, format)
    calm = linear(backend, rows, weight)
    rows[:, 5] = 1e6
    assert_same_bits(linear(backend, rows, weight), calm)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_in_its_own_results_alone(backend, format, poison):
    matrix, rows = torch.randn(70, 259), torch.randn(9, 259)
    clean = linear(backend, rows, backend.pack(matrix, format))
    spoiled = torch.zeros_like(clean, dtype=torch.bool)
    matrix[33, 100], rows[4, 258], spoiled[:, 33], spoiled[4] = poison, poison, True, True
    for each in (REFERENCE, backend):
        result = linear(each, rows, each.pack(matrix, format))
        assert torch.equal(result.isfinite(), ~spoiled)
    assert_same_bits(result[~spoiled], clean[~spoiled])


def test_a_stack_gives_the_bits_of_its_matrices(backends, format):
    matrices, rows, chosen = torch.randn(5, 70, 99), torch.randn(23, 2, 99), torch.randint(5, (23, 2)).int()
    alone = [linear(backends[0], rows.flatten(0, 1), backends[0].pack(matrix, format)) for matrix in matrices]
    expected = torch.stack(alone)[chosen.flatten(), torch.arange(46)].view(23, 2, 70)
    live = torch.tensor([23], dtype=torch.int32)
    for backend in backends:
        out = torch.zeros_like(expected)
        backend.ops.grouped_gemm(rows, backend.pack_stack(matrices, 5, format), chosen, out, live)
        backend.synchronize()
        assert_same_bits(out, expected)
    stack = Weight(torch.stack([REFERENCE.pack(matrix, format).data for matrix in matrices]), 70, 99, format)
    REFERENCE.ops.grouped_gemm(rows, stack, chosen, out := torch.zeros_like(expected), live)
    torch.testing.assert_close(out, expected, rtol=0, atol=4e-5)


def test_bytes_that_are_not_of_their_stated_format_are_refused(cpu, format):
    data = cpu.pack(torch.randn(8, 64), format).data
    other = INT4 if format is INT8 else INT8
    for stated, complaint in ((other, "must have shape"), (FLOAT32, "must have the dtype of its format")):
        with pytest.raises(ValueError, match=complaint):
            linear(cpu, torch.randn(1, 64), Weight(data, 8, 64, stated))
