import random

import pytest
import torch
from ops.test_input_batch import BLOCK_SIZE, SLAB_ROWS, STATES, random_samples, random_state, run_both

from support.kernels import (
    REFERENCE,
    assert_same_bits,
    assert_same_buffers,
    check_rows,
    cloned,
    in_place,
    ints,
    request_table,
    run_on_rows,
    step_layout,
)
from surefoot.backends.request_table import RowContents, RowOptions
from surefoot.ops.input_batch import NO_REQUEST, NO_TOKEN
from surefoot.ops.spec_decode import ChainLinks, DraftBlockLayout, DraftCursors
from surefoot.quantization.weight import FLOATS


def test_append_draft_equals_the_reference(cpu):
    rng, appended = random.Random(2), 0
    for _ in range(STATES):
        (table, step), sampled = random_state(cpu, rng), random_samples(rng)
        REFERENCE.ops.prepare_inputs(table, step, BLOCK_SIZE, SLAB_ROWS, verify=False)
        before = table.num_drafts.sum()
        run_both(cpu, lambda ops, *state, sampled=sampled: ops.append_draft(*state, sampled), table, step)
        appended += table.num_drafts.sum() - before
    assert appended > STATES / 2


def test_a_chain_is_laid_out_as_the_reference_does(cpu, states=STATES // 4):
    """After a step of the target: its context, a draft, and then a pass that finds no context left to write."""
    rng, context_lens, drafts = random.Random(4), set(), 0
    for _ in range(states):
        (table, target), (_, step) = random_state(cpu, rng), random_state(cpu, rng)
        REFERENCE.ops.prepare_inputs(table, target, BLOCK_SIZE, SLAB_ROWS, verify=True)
        step.computed[:], step.request_rows[:-1] = target.computed, target.request_rows[:-1]
        step.request_rows[-1] = NO_REQUEST
        REFERENCE.ops.accept(table, target, random_samples(rng), torch.zeros(len(step.request_rows), 5).int())
        links = ChainLinks(*(torch.full_like(like, 99) for like in (step.computed, step.computed, step.slots)))
        lengths = []
        for followed in (target, None, target):

            def prepare(ops, table, step, followed=followed, links=links):
                ops.prepare_chain(table, step, followed, own := cloned(links), BLOCK_SIZE, SLAB_ROWS)
                return own

            links, expected = run_both(cpu, prepare, table, step)
            assert_same_buffers(links, expected)
            assert step.token_ids.min() >= 0
            lengths.append(step.query_starts.diff().tolist())
        assert not any(lengths[2])
        context_lens.update(lengths[0])
        drafts += sum(lengths[1])
    assert {0, 1, 2} < context_lens
    assert drafts > states / 3


def test_scatter_columns(backends, batch_sizes):
    ids = torch.randperm(100, dtype=torch.int32)[:37]

    def compute(backend, rows):
        return run_on_rows(
            backend, lambda inputs, out, live: backend.ops.scatter_columns(inputs, ids, out, live), rows, 100
        )

    check_rows(backends, compute, torch.randn(9, 37), 0, batch_sizes)


@pytest.mark.parametrize("top_k", [1, 16, 70])
def test_select_candidates(backends, batch_sizes, dtype, top_k):
    codebooks = torch.randn(2, 70, 11)

    def select(backend, logits, inputs, live):
        previous = inputs[:, -1].nan_to_num(1e9).int()
        packed = (backend.pack(codebook, FLOATS[dtype]) for codebook in codebooks)
        backend.ops.select_candidates(logits, inputs[:, 70:81], previous, *packed, top_k, live)

    rows = torch.cat([torch.randn(9, 70).round(decimals=1), torch.randn(9, 11), torch.randint(70, (9, 1))], dim=1)
    check_rows(backends, lambda backend, picked: in_place(select)(backend, picked, 70), rows, 1e-5, batch_sizes)


@pytest.mark.parametrize(("kernel_size", "group_size", "draft_block"), [(2, 16, 8), (3, 5, 4), (4, 21, 2), (1, 1, 1)])
def test_draft_block_conv_keeps_each_block_to_itself(backends, batch_sizes, kernel_size, group_size, draft_block):
    width = 3 * group_size
    base = torch.randn(kernel_size, width)

    def compute(backend, blocks):
        def issue(inputs, out, live):
            backend.ops.draft_block_conv(inputs[:, :width], inputs[:, width:], base, draft_block, out, live)

        return run_on_rows(backend, issue, blocks.flatten(0, 1), width).view(len(blocks), draft_block, width)

    check_rows(backends, compute, torch.randn(9, draft_block, width + kernel_size * 3), 4e-6, batch_sizes)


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
    draft_block = num_drafts + generator.randrange(2)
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
        step = step_layout(entries, entries * draft_block, 6, request_rows=rows, slot_limits=limits)
        cursors = DraftCursors(*torch.zeros(3, entries, dtype=torch.int32))
        blocks = DraftBlockLayout(cursors, torch.zeros(entries * num_drafts, dtype=torch.int32), ints(9, 9), ints(9, 9))
        backend.ops.prepare_draft_blocks(requests, step, blocks, 16, 49, 4)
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
