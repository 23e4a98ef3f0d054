import random
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from support.kernels import (
    REFERENCE,
    assert_only_spoilt,
    assert_same_bits,
    attention_step,
    ints,
    run_on_rows,
)
from surefoot.ops.linear_attention import DeltaGates, State, StateMarks, StateSpec


class Convolution:
    def __init__(self, kernel_size, channels, silu):
        self.inputs = self.outputs = channels
        self.spec = StateSpec(1, (kernel_size - 1) * channels, per_token=channels)
        self._weight, self._silu = torch.randn(kernel_size, channels) / 2, silu

    def issue(self, ops, rows, state, step, out):
        ops.causal_conv1d(rows, self._weight, self._silu, state, step, out)


class DeltaRule:
    def __init__(self, key_heads, heads, key_dim, value_dim, per_channel, bound=None):
        decays = key_dim if per_channel else 1
        self._widths = [2 * key_heads * key_dim + heads * value_dim, heads, heads * decays]
        self.inputs, self.outputs = sum(self._widths), heads * value_dim
        self.spec = StateSpec(heads, key_dim * value_dim, per_token=key_dim + value_dim + decays + 1)
        self._key_dim, self._bias, self._rates = key_dim, torch.randn(heads * decays), torch.rand(heads) / 2
        self._bound = bound

    def issue(self, ops, rows, state, step, out):
        qkv, betas, decays = rows.split(self._widths, dim=1)
        gates = DeltaGates(betas, decays, self._bias, self._rates, self._bound)
        ops.gated_delta_rule(qkv, gates, self._key_dim, state, step, out)


class ScheduledRequest(NamedTuple):
    """What one request does in one step."""

    first: int
    rows: Tensor
    num_tokens: int
    right: int  # How many of the rows are the request's own. The rest are drafts that will be rejected.


def in_chunks(rows, size):
    return [
        ScheduledRequest(index * size, chunk, len(rows), len(chunk)) for index, chunk in enumerate(rows.split(size))
    ]


def _drafted(rows, first, drafts, accepted):
    return torch.cat([rows[first : first + 1 + accepted], torch.randn(drafts - accepted, rows.shape[1])])


def verifying(rows, drafts, accepted_each):
    """A target's steps: the newest token and its drafts."""
    steps, first = [], 0
    for accepted in accepted_each:
        steps.append(ScheduledRequest(first, _drafted(rows, first, drafts, accepted), first + 1, 1 + accepted))
        first += 1 + accepted
    return [*steps, ScheduledRequest(first, rows[first:], len(rows), len(rows) - first)]


def drafting(rows, drafts, accepted_each):
    """A draft model's steps: the same tokens one at a time, with the newest of them given twice."""
    steps = []
    for first, together, num_tokens, right in verifying(rows, drafts, accepted_each)[:-1]:
        steps += [
            ScheduledRequest(first + i, together[i : i + 1], num_tokens, int(i < right))
            for i in (0, *range(1 + drafts))
        ]
    return [*steps, verifying(rows, drafts, accepted_each)[-1]]


def play(backend, layer, scripts, drafts=0, lag=0, spoil=None):
    """Runs the requests side by side in a changing order. Returns the outputs of their own tokens, and the slots.

    Slots begin as NaN. Row 0 is in every step with no tokens, and the last slot is a snapshot's.
    """
    table_rows, order = 1 + len(scripts), random.Random(0)
    slots = torch.full((table_rows + 1, layer.spec.parts, layer.spec.part_size(drafts)), torch.nan)
    state = State(slots, StateMarks(*torch.zeros(2, table_rows, dtype=torch.int32)))
    requests, outputs = SimpleNamespace(num_tokens=torch.zeros(table_rows, dtype=torch.int32)), {}
    for index in range(max(map(len, scripts))):
        batch = [(row, script[index]) for row, script in enumerate(scripts, 1) if index < len(script)]
        order.shuffle(batch)
        spans = [(row, range(scheduled.first, scheduled.first + len(scheduled.rows))) for row, scheduled in batch]
        step = attention_step([(0, range(0)), *spans])
        for row, scheduled in batch:
            requests.num_tokens[row] = scheduled.num_tokens
        if spoil:
            spoil(step, state)

        def issue(rows, out, _, step=step):
            backend.ops.mark_state(requests, step, state.marks, lag)
            layer.issue(backend.ops, rows, state, step, out)

        found = run_on_rows(backend, issue, torch.cat([scheduled.rows for _, scheduled in batch]), layer.outputs)
        for (row, scheduled), own in zip(batch, found.split([len(span) for _, span in spans]), strict=True):
            outputs |= {(row, scheduled.first + i): own[i] for i in range(scheduled.right)}
    assert slots[[0, -1]].isnan().all()
    return torch.stack([outputs[place] for place in sorted(outputs)]), slots


SMALL_LAYERS = {
    "conv": lambda: Convolution(4, 70, silu=True),
    "decay per head": lambda: DeltaRule(1, 2, 5, 7, per_channel=False),
    "decay per channel": lambda: DeltaRule(1, 1, 19, 17, per_channel=True),
}
LARGER_LAYERS = {
    "plain conv of size 2": lambda: Convolution(2, 1030, silu=False),
    "shared keys": lambda: DeltaRule(2, 4, 8, 3, per_channel=False),
    "bounded decays": lambda: DeltaRule(2, 2, 19, 3, per_channel=True, bound=-5.0),
    "strips of every width": lambda: DeltaRule(1, 1, 3, 128 + 64 + 32 + 16 + 3, per_channel=False),
    "real, per head": lambda: DeltaRule(1, 1, 128, 128, per_channel=False),
    "real, per channel": lambda: DeltaRule(1, 1, 128, 128, per_channel=True),
}


@pytest.mark.parametrize("kind", SMALL_LAYERS | LARGER_LAYERS)
def test_outputs_and_slots_match_the_reference_and_drafts_change_no_bit(backends, kind):
    layer = (SMALL_LAYERS | LARGER_LAYERS)[kind]()
    rows = torch.randn(4, layer.inputs)
    scripts = [verifying(rows, 2, [1])]
    found = play(backends[-1], layer, scripts, drafts=2)
    torch.testing.assert_close(found, play(REFERENCE, layer, scripts, drafts=2), rtol=0, atol=2e-6, equal_nan=True)
    assert found[0].isfinite().all()
    assert_same_bits(play(backends[0], layer, [in_chunks(rows, 4)])[0], found[0])


@pytest.mark.parametrize("kind", SMALL_LAYERS)
def test_chunks_neighbours_and_rejected_drafts_give_the_bits_of_token_by_token(backends, kind):
    layer = SMALL_LAYERS[kind]()
    long, short = torch.randn(19, layer.inputs), torch.randn(8, layer.inputs)
    alone = torch.cat([play(backends[0], layer, [in_chunks(rows, 1)])[0] for rows in (long, short)])
    for backend in backends:
        target = [in_chunks(long, 17), verifying(short, 2, [2, 0, 1])]
        assert_same_bits(play(backend, layer, target, drafts=2)[0], alone)
        assert_same_bits(play(backend, layer, [drafting(short, 2, [2, 0])], drafts=2, lag=1)[0], alone[19:])


@pytest.mark.parametrize("kind", SMALL_LAYERS)
def test_a_token_that_is_nan_spoils_neither_earlier_tokens_nor_other_requests(backends, kind):
    layer = SMALL_LAYERS[kind]()
    rows = torch.randn(2, 2, layer.inputs)
    clean, _ = play(backends[-1], layer, [in_chunks(own, 2) for own in rows])
    rows[0, 1] = torch.nan
    assert_only_spoilt(play(backends[-1], layer, [in_chunks(own, 2) for own in rows])[0], clean, [1])


@pytest.mark.parametrize(("lag", "settled"), [(0, [9, 6, 4, 7]), (1, [9, 6, 3, 7])])
def test_mark_state(backends, lag, settled):
    """An idle row, a chunk of a prompt, a token with its drafts, and a draft alone."""
    step = attention_step([(3, range(7, 8)), (0, range(0)), (1, range(2, 6)), (2, range(3, 7))])
    for backend in (backends[0], REFERENCE):
        marks = StateMarks(ints(8, 0, 1, 5), ints(9, 2, 3, 7))
        backend.ops.mark_state(SimpleNamespace(num_tokens=ints(20, 30, 4, 7)), step, marks, lag)
        backend.synchronize()
        assert (marks.held.tolist(), marks.settled.tolist()) == ([8, 2, 3, 7], settled)
