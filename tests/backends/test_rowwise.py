import pytest
import torch

from support.kernels import REFERENCE, assert_row_invariant, assert_same_bits, every_dtype, run_on_rows

every_width = pytest.mark.parametrize("width", [1, 15, 16, 33, 577, 4099])


def embed(backend, token_ids, table):
    return run_on_rows(
        backend, lambda ids, out, live: backend.ops.embed(ids, table, out, live), token_ids, table.inputs
    )


def gather(backend, indices, source):
    return run_on_rows(backend, lambda *operands: backend.ops.gather(source, *operands), indices, source.shape[1])


def gated_silu(backend, gate_up):
    def issue(inputs, out, live):
        backend.ops.silu_and_mul(inputs, None, out, live)

    return run_on_rows(backend, issue, gate_up, gate_up.shape[1] // 2)


def add_norm(backend, rows, weight, adds):
    """Takes hidden beside residual, and returns the new residual beside the norm."""
    width = len(weight)

    def issue(inputs, out, live):
        out[: len(rows), :width] = rows[:, width:]
        backend.ops.fused_add_rms_norm(
            inputs[:, :width] if adds else None, out[:, :width], weight, 1e-5, out[:, width:], live
        )

    return run_on_rows(backend, issue, rows, 2 * width)


@every_dtype
@every_width
def test_embed_equals_the_reference(backends, dtype, width):
    matrix, token_ids = torch.randn(131, width), torch.randperm(131, dtype=torch.int32)
    expected = embed(REFERENCE, token_ids, REFERENCE.pack(matrix, dtype))
    for backend in backends:
        assert_same_bits(embed(backend, token_ids, backend.pack(matrix, dtype)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_embed_widens_every_number(backend, dtype):
    numbers = torch.arange(1 << 16).to(torch.int16).view(dtype).view(64, -1)
    numbers[numbers.isnan()] = 0
    assert_same_bits(embed(backend, torch.arange(64, dtype=torch.int32), backend.pack(numbers, dtype)), numbers.float())


@every_width
def test_gather_equals_the_reference(backends, width):
    source, indices = torch.randn(50, width), torch.randint(50, (200,), dtype=torch.int32)
    for backend in backends:
        assert_same_bits(gather(backend, indices, source), gather(REFERENCE, indices, source))


@every_width
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm_matches_the_reference(backend, width, adds):
    # The small rows are those where epsilon counts.
    rows, weight = torch.randn(30, 2 * width) * torch.logspace(-5, 4, 30)[:, None], torch.randn(width)
    actual, expected = add_norm(backend, rows, weight, adds), add_norm(REFERENCE, rows, weight, adds)
    assert_same_bits(actual[:, :width], expected[:, :width])
    torch.testing.assert_close(actual[:, width:], expected[:, width:], rtol=1e-6, atol=0)


@every_width
def test_add_norm_is_row_invariant(backends, width):
    weight = torch.randn(width)
    assert_row_invariant(
        backends, lambda backend, rows: add_norm(backend, rows, weight, True), torch.randn(20, 2 * width)
    )


@every_width
def test_gated_silu_matches_the_reference(backend, width):
    # The large rows overflow a plain exponential.
    gate_up = torch.randn(30, 2 * width) * torch.logspace(-3, 2, 30)[:, None]
    torch.testing.assert_close(gated_silu(backend, gate_up), gated_silu(REFERENCE, gate_up), rtol=1e-6, atol=1e-30)


@every_width
def test_gated_silu_is_row_invariant(backends, width):
    assert_row_invariant(backends, gated_silu, torch.randn(20, 2 * width))
