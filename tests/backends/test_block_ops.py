"""The row-wise ops that came with block drafters."""

import pytest
import torch

from support.kernels import (
    check_rows,
    run_on_rows,
)


def in_place(op):
    """For `run_on_rows`: copies the inputs to the output, and has `op(backend, out, rows, live)` change that."""

    def compute(backend, rows, width=None):
        def issue(inputs, out, live):
            out[: len(rows)] = inputs[: len(rows), : out.shape[1]]
            op(backend, out, inputs, live)

        return run_on_rows(backend, issue, rows, width or rows.shape[1])

    return compute


@pytest.mark.parametrize("head_dim", [8, 24, 128])
def test_head_norm(backends, batch_sizes, head_dim):
    weight = torch.randn(head_dim)
    compute = in_place(lambda backend, out, _, live: backend.ops.head_rms_norm(out, weight, 1e-5, live))
    check_rows(backends, compute, torch.randn(9, 3 * head_dim), 2e-6, batch_sizes)


@pytest.mark.parametrize("both", [False, True])
def test_add(backends, batch_sizes, both):
    def compute(backend, rows):
        def issue(inputs, out, live):
            backend.ops.add(inputs[:, :37] if both else None, inputs[:, 37:], 0.3, out, live)

        return run_on_rows(backend, issue, rows, 37)

    check_rows(backends, compute, torch.randn(9, 74), 0, batch_sizes)


@pytest.mark.parametrize("cap", [0, 5])
def test_soft_cap(backends, batch_sizes, cap):
    compute = in_place(lambda backend, out, _, live: backend.ops.soft_cap(out, 0.5, cap, live))
    check_rows(
        backends, compute, torch.randn(9, 333) * torch.logspace(-2, 3, 9)[:, None], 3e-6 if cap else 0, batch_sizes
    )


def test_spread(backends, batch_sizes):
    ids = torch.randperm(100, dtype=torch.int32)[:37]

    def compute(backend, rows):
        return run_on_rows(
            backend, lambda inputs, out, live: backend.ops.scatter_logits(inputs, ids, out, live), rows, 100
        )

    check_rows(backends, compute, torch.randn(9, 37), 0, batch_sizes)


@pytest.mark.parametrize("top_k", [1, 16, 70])
def test_select(backends, batch_sizes, dtype, top_k):
    codebooks = torch.randn(2, 70, 11)

    def select(backend, logits, inputs, live):
        previous = inputs[:, -1].nan_to_num(1e9).int()
        packed = (backend.pack(codebook, dtype) for codebook in codebooks)
        backend.ops.select_candidates(logits, inputs[:, 70:81], previous, *packed, top_k, live)

    rows = torch.cat([torch.randn(9, 70).round(decimals=1), torch.randn(9, 11), torch.randint(70, (9, 1))], dim=1)
    check_rows(backends, lambda backend, picked: in_place(select)(backend, picked, 70), rows, 1e-5, batch_sizes)


@pytest.mark.parametrize(("taps", "group_size", "block_rows"), [(2, 16, 8), (3, 5, 4), (4, 21, 2), (1, 1, 1)])
def test_block_conv_keeps_each_block_to_itself(backends, batch_sizes, taps, group_size, block_rows):
    width = 3 * group_size
    base = torch.randn(taps, width)

    def compute(backend, blocks):
        def issue(inputs, out, live):
            backend.ops.draft_block_conv(inputs[:, :width], inputs[:, width:], base, block_rows, out, live)

        return run_on_rows(backend, issue, blocks.flatten(0, 1), width).view(len(blocks), block_rows, width)

    check_rows(backends, compute, torch.randn(9, block_rows, width + taps * 3), 4e-6, batch_sizes)
