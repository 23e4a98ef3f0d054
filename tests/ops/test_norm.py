import pytest
import torch

from support.kernels import (
    REFERENCE,
    assert_batch_invariant,
    assert_same_bits,
    check_rows,
    every_width,
    in_place,
    run_on_rows,
)


def fused_add_rms_norm(backend, rows, weight, adds):
    """Takes hidden beside residual, and returns the new residual beside the norm."""
    width = len(weight)

    def issue(inputs, out, live):
        out[: len(rows), :width] = rows[:, width:]
        backend.ops.fused_add_rms_norm(
            inputs[:, :width] if adds else None, out[:, :width], weight, 1e-5, out[:, width:], live
        )

    return run_on_rows(backend, issue, rows, 2 * width)


@every_width
@pytest.mark.parametrize("adds", [False, True])
def test_fused_add_rms_norm_matches_the_reference(backend, width, adds):
    # The small rows are those where epsilon counts.
    rows, weight = torch.randn(30, 2 * width) * torch.logspace(-5, 4, 30)[:, None], torch.randn(width)
    actual, expected = (
        fused_add_rms_norm(backend, rows, weight, adds),
        fused_add_rms_norm(REFERENCE, rows, weight, adds),
    )
    assert_same_bits(actual[:, :width], expected[:, :width])
    torch.testing.assert_close(actual[:, width:], expected[:, width:], rtol=1e-6, atol=0)


@every_width
def test_fused_add_rms_norm_is_batch_invariant(backends, width):
    weight = torch.randn(width)
    assert_batch_invariant(
        backends, lambda backend, rows: fused_add_rms_norm(backend, rows, weight, True), torch.randn(20, 2 * width)
    )


@pytest.mark.parametrize("width", [15, 1280])
def test_fused_add_layer_norm(backends, batch_sizes, width):
    weight, bias = torch.randn(2, width)

    def compute(backend, rows):
        """Takes hidden beside residual, and returns the new residual beside the norm."""

        def issue(inputs, out, live):
            out[: len(rows), :width] = rows[:, width:]
            backend.ops.fused_add_layer_norm(
                inputs[:, :width], out[:, :width], weight, bias, 1e-5, out[:, width:], live
            )

        return run_on_rows(backend, issue, rows, 2 * width)

    check_rows(backends, compute, torch.randn(3, 2 * width) + 2, 1e-5, batch_sizes[-2:])


@pytest.mark.parametrize("head_dim", [8, 24, 128])
def test_head_rms_norm(backends, batch_sizes, head_dim):
    weight = torch.randn(head_dim)
    compute = in_place(lambda backend, out, _, live: backend.ops.head_rms_norm(out, weight, 1e-5, live))
    check_rows(backends, compute, torch.randn(9, 3 * head_dim), 2e-6, batch_sizes)
