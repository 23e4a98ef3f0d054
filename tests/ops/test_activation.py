import pytest
import torch

from support.kernels import (
    REFERENCE,
    assert_batch_invariant,
    assert_only_spoilt,
    assert_same_bits,
    check_rows,
    every_width,
    in_place,
    run_on_rows,
)
from surefoot.ops.activation import GELU_TANH, SILU, ActFn, Activation


def silu_and_mul(backend, gate_up, parts=1):
    def issue(inputs, out, live):
        backend.ops.act_and_mul(inputs, SILU, out, live, parts)

    return run_on_rows(backend, issue, gate_up, gate_up.shape[1] // 2)


@every_width
def test_silu_and_mul_matches_the_reference(backend, width):
    # The large rows overflow a plain exponential.
    gate_up = torch.randn(30, 2 * width) * torch.logspace(-3, 2, 30)[:, None]
    torch.testing.assert_close(silu_and_mul(backend, gate_up), silu_and_mul(REFERENCE, gate_up), rtol=1e-6, atol=1e-30)


@every_width
def test_silu_and_mul_is_batch_invariant(backends, width):
    assert_batch_invariant(backends, silu_and_mul, torch.randn(20, 2 * width))


def test_each_part_of_a_row_is_activated_as_a_row_is(backend):
    gate_up = torch.randn(2, 3 * 66)
    for device in (backend, REFERENCE):
        torch.testing.assert_close(
            silu_and_mul(device, gate_up, 3).reshape(6, 33), silu_and_mul(REFERENCE, gate_up.view(6, 66))
        )
    assert_same_bits(silu_and_mul(backend, gate_up, 3).reshape(6, 33), silu_and_mul(backend, gate_up.view(6, 66)))
    with pytest.raises(ValueError, match="parts must divide the width of out"):
        silu_and_mul(backend, gate_up, 2)


@pytest.mark.parametrize(
    "activation",
    [
        Activation(ActFn.SILU, 2.0, 1.5),
        Activation(ActFn.SITU, 4.0, 25.0),
        GELU_TANH,
        Activation(ActFn.SWIGLU_OAI, 3.0, 2.0, 1.702),
    ],
    ids=lambda activation: activation.function.name,
)
def test_other_gated_activations(backends, batch_sizes, activation):
    def compute(device, rows):
        return run_on_rows(
            device, lambda inputs, out, live: device.ops.act_and_mul(inputs, activation, out, live), rows, 33
        )

    rows = 3 * torch.randn(4, 66)
    rows[:2, :2], rows[0, 33], rows[1, 33] = torch.tensor([[1e4], [-1e4]]), -1e4, 1e4
    check_rows(backends, compute, rows, 3e-5, batch_sizes)
    clean, rows[0, 5], rows[2, 40] = compute(backends[0], rows), torch.nan, torch.nan
    assert_only_spoilt(compute(backends[0], rows), clean, [0, 2])


@pytest.mark.parametrize(
    ("width", "gates", "silu"), [(1, 1, True), (33, 33, False), (33, 1, False), (1100, 1100, True)]
)
def test_gate(backends, batch_sizes, width, gates, silu):
    multiply = in_place(lambda device, out, rows, live: device.ops.gate(out, rows[:, width:], silu, live))
    rows = torch.randn(4, width + gates)
    rows[:2, -1] = torch.tensor([-1e4, 0 if silu else 1e4])
    check_rows(backends, lambda device, picked: multiply(device, picked, width), rows, 2e-6, batch_sizes)


@pytest.mark.parametrize("tanh", [False, True])
def test_gelu(backends, batch_sizes, tanh):
    def compute(backend, rows):
        def issue(_inputs, out, live):
            out[: len(rows)] = rows
            backend.ops.gelu(out, live, tanh)

        return run_on_rows(backend, issue, rows, rows.shape[1])

    values = torch.cat([torch.linspace(-7, 7, 3001), torch.tensor([-1e30, -300, 0, 300, 1e30])])
    check_rows(backends, compute, values.view(3, -1), 2e-6, batch_sizes[-2:])
    assert compute(backends[0], torch.full((1, 3), torch.nan)).isnan().all()


@pytest.mark.parametrize("cap", [0, 5])
def test_soft_cap(backends, batch_sizes, cap):
    compute = in_place(lambda backend, out, _, live: backend.ops.soft_cap(out, 0.5, cap, live))
    check_rows(
        backends, compute, torch.randn(9, 333) * torch.logspace(-2, 3, 9)[:, None], 3e-6 if cap else 0, batch_sizes
    )


@pytest.mark.parametrize("both", [False, True])
def test_add(backends, batch_sizes, both):
    def compute(backend, rows):
        def issue(inputs, out, live):
            backend.ops.add(inputs[:, :37] if both else None, inputs[:, 37:], 0.3, out, live)

        return run_on_rows(backend, issue, rows, 37)

    check_rows(backends, compute, torch.randn(9, 74), 0, batch_sizes)
