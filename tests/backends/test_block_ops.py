"""The ops that came with block drafters."""

import random

import pytest
import torch

from support.kernels import (
    REFERENCE,
    assert_row_invariant,
    assert_same_bits,
    assert_same_buffers,
    cloned,
    every_dtype,
    ints,
    padded,
    request_table,
    run_on_rows,
    step_layout,
)
from surefoot.backends.ops.blocks import BlockLayout, DraftCursors
from surefoot.backends.ops.requests import NO_REQUEST, NO_TOKEN
from surefoot.backends.request_rows import RowContents, RowOptions


def check(backends, compute, inputs, tolerance):
    torch.testing.assert_close(compute(backends[1], inputs), compute(REFERENCE, inputs), rtol=0, atol=tolerance)
    assert_row_invariant(backends, compute, inputs)


def in_place(op):
    """For `run_on_rows`: copies the inputs to the output, and has `op(backend, out, rows, live)` change that."""

    def compute(backend, rows, width=None):
        def issue(inputs, out, live):
            out[: len(rows)] = inputs[: len(rows), : out.shape[1]]
            op(backend, out, inputs, live)

        return run_on_rows(backend, issue, rows, width or rows.shape[1])

    return compute


@pytest.mark.parametrize("head_dim", [8, 24, 128])
def test_head_norm(backends, head_dim):
    weight = torch.randn(head_dim)
    compute = in_place(lambda backend, out, _, live: backend.ops.head_norm(out, weight, 1e-5, live))
    check(backends, compute, torch.randn(9, 3 * head_dim), 2e-6)


@pytest.mark.parametrize("both", [False, True])
def test_add(backends, both):
    def compute(backend, rows):
        def issue(inputs, out, live):
            backend.ops.add(inputs[:, :37] if both else None, inputs[:, 37:], 0.3, out, live)

        return run_on_rows(backend, issue, rows, 37)

    check(backends, compute, torch.randn(9, 74), 0)


@pytest.mark.parametrize("cap", [0, 5])
def test_soft_cap(backends, cap):
    compute = in_place(lambda backend, out, _, live: backend.ops.soft_cap(out, 0.5, cap, live))
    check(backends, compute, torch.randn(9, 333) * torch.logspace(-2, 3, 9)[:, None], 3e-6 if cap else 0)


def test_spread(backends):
    ids = torch.randperm(100, dtype=torch.int32)[:37]

    def compute(backend, rows):
        return run_on_rows(backend, lambda inputs, out, live: backend.ops.spread(inputs, ids, out, live), rows, 100)

    check(backends, compute, torch.randn(9, 37), 0)


@every_dtype
@pytest.mark.parametrize("top_k", [1, 16, 70])
def test_select(backends, dtype, top_k):
    codebooks = torch.randn(2, 70, 11)

    def select(backend, logits, inputs, live):
        previous = inputs[:, -1].nan_to_num(1e9).int()
        packed = (backend.pack(codebook, dtype) for codebook in codebooks)
        backend.ops.select(logits, inputs[:, 70:81], previous, *packed, top_k, live)

    rows = torch.cat([torch.randn(9, 70).round(decimals=1), torch.randn(9, 11), torch.randint(70, (9, 1))], dim=1)
    check(backends, lambda backend, picked: in_place(select)(backend, picked, 70), rows, 1e-5)


@pytest.mark.parametrize(("taps", "group_size", "block_rows"), [(2, 16, 8), (3, 5, 4), (4, 21, 2), (1, 1, 1)])
def test_block_conv_keeps_each_block_to_itself(backends, taps, group_size, block_rows):
    width = 3 * group_size
    base = torch.randn(taps, width)

    def compute(backend, blocks):
        def issue(inputs, out, live):
            backend.ops.block_conv(inputs[:, :width], inputs[:, width:], base, block_rows, out, live)

        return run_on_rows(backend, issue, blocks.flatten(0, 1), width).view(len(blocks), block_rows, width)

    check(backends, compute, torch.randn(9, block_rows, width + taps * 3), 4e-6)


def random_table(cpu, generator, num_drafts):
    contents = []
    for _ in range(6):
        tokens = [generator.randrange(50) for _ in range(generator.randrange(1, 40))]
        options = RowOptions(prompt_len=1, max_len=len(tokens) + generator.choice([0, 1, 2, 3, 20]))
        contents.append(RowContents.of(tokens, options))
    table = request_table(cpu, contents, 50, num_drafts=num_drafts)
    table.block_table[:] = torch.randperm(24).view(6, 4)
    return table


@pytest.mark.parametrize("seed", range(30))
def test_blocks_are_laid_out_extended_and_cut_as_the_reference_does(cpu, seed):
    generator = random.Random(seed)
    num_drafts, entries = generator.randrange(1, 6), 7
    block_rows = num_drafts + generator.randrange(2)
    table = random_table(cpu, generator, num_drafts)
    rows = ints(*generator.sample(range(6), 5), NO_REQUEST, NO_REQUEST)
    limits = ints(*(generator.choice([0, 32, 64, 64]) for _ in range(entries)))
    sampled = [ints(*(generator.choice([NO_TOKEN, *range(20)]) for _ in range(entries))) for _ in range(num_drafts)]
    # These give confidences of 0, 1/2 and 1 exactly, with many ties.
    confidences = [
        torch.tensor([generator.choice([-1e9, 0, 0, 1e9, torch.nan]) for _ in range(entries)]) for _ in sampled
    ]
    budget = ints(generator.randrange(8))

    def run(backend):
        requests = cloned(table)
        step = step_layout(entries, entries * block_rows, 6, request_rows=rows, slot_limits=limits)
        cursors = DraftCursors(*torch.zeros(3, entries, dtype=torch.int32))
        blocks = BlockLayout(cursors, torch.zeros(entries * num_drafts, dtype=torch.int32), ints(9, 9), ints(9, 9))
        backend.ops.prepare_blocks(requests, step, blocks, 16, 49, 4)
        backend.synchronize()
        live = ints(int(blocks.live_blocks.sum()))
        for tokens, confidence in zip(sampled, confidences, strict=True):
            backend.ops.extend_drafts(requests, cursors, tokens, confidence if seed % 3 else None, live)
        backend.ops.share_drafts(requests, rows, budget)
        backend.synchronize()
        return requests, step, cursors, torch.cat([blocks.draft_rows, blocks.live_blocks, blocks.live_drafts])

    *found, found_layout = run(cpu)
    *expected, expected_layout = run(REFERENCE)
    for actual, wanted in zip(found, expected, strict=True):
        assert_same_buffers(actual, wanted)
    assert_same_bits(found_layout, expected_layout)
    assert found[0].num_drafts.sum() <= budget


def test_an_id_outside_the_vocabulary_is_an_error(cpu):
    cpu.ops.spread(padded(torch.zeros(1, 2)), ints(0, 9), torch.zeros(4, 9), ints(1))
    with pytest.raises(RuntimeError, match=r"the token id 9 is outside 0\.\.8"):
        cpu.synchronize()
