import pytest
import torch

from support.kernels import check_rows, run_on_rows
from surefoot.ops.hyper_connections import HyperGates

SHAPES = pytest.mark.parametrize(("count", "width"), [(1, 8), (3, 33), (4, 1100)])


@SHAPES
def test_weigh_residuals(backends, batch_sizes, count, width):
    probe = 2 * torch.randn(width) / width**0.5

    def compute(device, rows):
        def issue(residuals, out, live):
            device.ops.weigh_residuals(residuals, probe, 1e-5, out, live)

        return run_on_rows(device, issue, rows, count)

    check_rows(backends, compute, 3 * torch.randn(4, count, width), 2e-6, batch_sizes)


@SHAPES
@pytest.mark.parametrize("writes", [False, True])
def test_hyper_gates(backends, batch_sizes, count, width, writes):
    size = count * (2 + count) if writes else count
    gates = HyperGates(torch.randn(size), torch.randn(size), 1e-5, 1e-3, 3)

    def compute(device, rows):
        def issue(inputs, out, live):
            device.ops.add(None, inputs[:, :size], 1, out, live)
            device.ops.hyper_gates(inputs[:, size:].unflatten(1, (count, width)), gates, out, live)

        return run_on_rows(device, issue, rows, size)

    check_rows(backends, compute, 3 * torch.randn(4, size + count * width), 2e-6, batch_sizes)


@SHAPES
def test_hyper_write(backends, batch_sizes, count, width):
    sizes = [width, count * (2 + count), count * width]

    def compute(device, rows):
        def issue(inputs, out, live):
            hidden, weights, residuals = inputs.split(sizes, dim=1)
            device.ops.add(None, residuals, 1, out, live)
            device.ops.hyper_write(hidden, weights, out.unflatten(1, (count, width)), live)

        return run_on_rows(device, issue, rows, count * width)

    check_rows(backends, compute, torch.randn(4, sum(sizes)), 3e-6, batch_sizes)
