"""The ops that lay out a block drafter's rows, and turn its samples into drafts."""

import random

import pytest
import torch

from support.kernels import (
    REFERENCE,
    assert_same_bits,
    assert_same_buffers,
    cloned,
    ints,
    padded,
    request_table,
    step_layout,
)
from surefoot.backends.request_table import RowContents, RowOptions
from surefoot.ops.input_batch import NO_REQUEST, NO_TOKEN
from surefoot.ops.spec_decode import DraftBlockLayout, DraftCursors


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


def test_an_id_outside_the_vocabulary_is_an_error(cpu):
    cpu.ops.scatter_logits(padded(torch.zeros(1, 2)), ints(0, 9), torch.zeros(4, 9), ints(1))
    with pytest.raises(RuntimeError, match=r"the token id 9 is outside 0\.\.8"):
        cpu.synchronize()
