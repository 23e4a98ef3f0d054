"""The GEMMs of FP8 and MXFP4 weights. tests/gpu/test_scaled_kernels.py has Triton's."""

from dataclasses import replace

import pytest
import torch

from support.kernels import REFERENCE, assert_batch_invariant, assert_same_bits, ints, linear
from support.scaled_weights import E2M1, to_fp8, to_mxfp4
from surefoot.quantization.block_scaled import FP8, MXFP4, ScaledMatrix
from surefoot.quantization.weight import FormatId

both_formats = pytest.mark.parametrize("format", [FP8[128], MXFP4], ids=["fp8", "mxfp4"])
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


def random_matrix(outputs, inputs, format):
    """And its values. Neighbouring groups have unlike scales."""
    gains = (
        torch.rand(outputs, format.groups(inputs)).mul(-4).exp2().repeat_interleave(format.group_size, 1)[:, :inputs]
    )
    matrix = torch.randn(outputs, inputs) * gains / inputs**0.5
    codes, scales, values = to_fp8(matrix, (1, format.group_size)) if format.bits == 8 else to_mxfp4(matrix)
    return ScaledMatrix(codes.view(torch.uint8), inputs, format, scales), values


def every_code(format):
    """And their values. Each code is in every place of a line, and under several scales."""
    places, powers = torch.arange(256)[:, None] + 17 * torch.arange(8), torch.arange(256)[:, None] % 41 - 30
    if format.bits == 8:
        codes = torch.where(places % 128 == 127, 0, places % 256).to(torch.uint8)
        return ScaledMatrix(codes, 8, format, 3 * 2.0**powers), codes.view(
            torch.float8_e4m3fn
        ).float() * 3 * 2.0**powers
    nibbles = (places % 16).to(torch.uint8)
    matrix = ScaledMatrix(nibbles[:, ::2] | nibbles[:, 1::2] << 4, 8, format, (powers + 127).to(torch.uint8))
    return matrix, torch.cat([E2M1, -E2M1])[places % 16] * 2.0**powers


@both_formats
@both_dtypes
def test_every_code_is_expanded_exactly(backend, format, dtype):
    matrix, values = every_code(format)
    assert torch.equal(matrix.float(), values)
    weight = backend.pack(matrix, format.for_model(dtype))
    assert torch.equal(linear(backend, torch.eye(8), weight), values.T)
    assert torch.equal(torch.cat([linear(backend, row[None], weight) for row in torch.eye(8)]), values.T)


@both_dtypes
@pytest.mark.parametrize(
    ("format", "outputs", "inputs"),
    [(FP8[128], 1, 1), (FP8[128], 130, 609), (FP8[32], 17, 161), (FP8[64], 35, 256), (MXFP4, 70, 419)],
    ids=lambda each: getattr(each, "name", each),
)
def test_matches_the_expanded_matrix_and_is_batch_invariant(backends, dtype, format, outputs, inputs):
    (matrix, values), bias = random_matrix(outputs, inputs, format), torch.randn(outputs)
    rows, weight = torch.randn(9, inputs).to(dtype).float(), backends[0].pack(matrix, format.for_model(dtype))
    for device, own in ((backends[-1], weight), (REFERENCE, REFERENCE.pack(matrix, format.for_model(dtype)))):
        torch.testing.assert_close(linear(device, rows, own, bias), rows @ values.T + bias, rtol=0, atol=3e-6)
    assert_batch_invariant(backends, lambda device, some: linear(device, some, weight, bias), torch.randn(9, inputs))


@both_formats
def test_a_stack_and_a_range_of_outputs_give_the_bits_of_the_whole_matrix(backends, format):
    (matrix, _), rows = random_matrix(3 * 70, 300, format), torch.randn(9, 2, 300)
    chosen = ints(0, 2, *[1] * 15, 2).view(9, 2)
    whole = linear(backends[0], rows.flatten(0, 1), backends[0].pack(matrix, format.for_model(torch.bfloat16))).view(
        18, 3, 70
    )
    for backend in backends:
        stack = backend.pack_stack(
            (matrix[first : first + 70] for first in (0, 70, 140)), 3, format.for_model(torch.bfloat16)
        )
        backend.ops.grouped_gemm(rows, stack, chosen, out := torch.zeros(9, 2, 70), ints(9))
        backend.synchronize()
        assert_same_bits(out.flatten(0, 1), whole[torch.arange(18), chosen.flatten()])


@both_formats
def test_what_is_not_finite_shows_in_its_own_results_alone(backend, format):
    (matrix, _), rows = random_matrix(20, 200, format), torch.randn(5, 200)
    spoiled = torch.zeros(5, 20, dtype=torch.bool)
    rows[4, 199], spoiled[4], spoiled[:, [3, 17]] = torch.nan, True, True
    if format.bits == 8:
        matrix.codes[3, 150], matrix.codes[17, 0] = 0x7F, 0xFF
    else:
        matrix.scales[3, 5] = matrix.scales[17, 0] = 0xFF
    assert torch.equal(
        linear(backend, rows, backend.pack(matrix, format.for_model(torch.bfloat16))).isfinite(), ~spoiled
    )


@pytest.mark.parametrize(("format", "bits"), [(FP8[128], 8.25), (MXFP4, 4.25)])
def test_takes_the_bytes_that_it_is_counted_for(cpu, format, bits):
    assert cpu.pack(
        random_matrix(64, 384, format)[0], format.for_model(torch.float32)
    ).data.nbytes == 64 * format.row_bytes(384)
    assert format.row_bytes(384) * 8 / 384 == bits


def test_bytes_that_are_not_of_their_stated_format_are_refused(cpu):
    weight = cpu.pack(random_matrix(8, 128, FP8[128])[0], FP8[128])
    unknown = [(replace(MXFP4, id=id), "a format that the kernels know") for id in (-1, len(FormatId))]
    for stated, complaint in ((MXFP4, "shape"), (FP8[32], "shape"), *unknown):
        with pytest.raises(ValueError, match=complaint):
            linear(cpu, torch.randn(1, 128), replace(weight, format=stated))
    with pytest.raises(ValueError, match="table must not be FP8"):
        cpu.ops.embed(ints(0), weight, torch.zeros(1, 128), ints(1))


def test_floats_are_not_rounded_to_a_scaled_format(cpu):
    for backend in (cpu, REFERENCE):
        with pytest.raises(ValueError, match=r"[Nn]othing is rounded to"):
            backend.pack(torch.randn(8, 128), FP8[128])
