"""The ops of a mixture of experts, and the gate. They run on Triton too."""

import pytest
import torch
from backends.test_block_ops import in_place

from support.kernels import (
    REFERENCE,
    assert_only_spoilt,
    assert_same_bits,
    check_rows,
    padded,
    run_on_rows,
)
from surefoot.ops.activation import Bounds
from surefoot.ops.moe import Routing, ScoringFunc

BY_BEST = Routing(scale=16.0, groups=4, kept_groups=2)
BY_BEST_TWO = Routing(ScoringFunc.SIGMOID, renormalize=True, scale=1.8, groups=3, kept_groups=2, group_best=2)


def route(backend, logits, routing, choices, bias=None):
    """Each row's experts, as floats, and then their weights."""

    def issue(inputs, out, live):
        ids = out[:, :choices].view(torch.int32)
        backend.ops.moe_topk(inputs, bias, routing, ids, out[:, choices:], live)

    both = run_on_rows(backend, issue, logits, 2 * choices)
    return torch.cat([both[:, :choices].view(torch.int32).float(), both[:, choices:]], dim=1)


def grouped_linear(backend, inputs, stack, chosen):
    """`inputs` and `chosen` each have one slice, which is then shared with a stride of 0, or one for each choice."""
    choices = max(inputs.shape[1], chosen.shape[1])

    def issue(rows, out, live):
        slices = rows.expand(-1, choices, -1), out.unflatten(1, (choices, -1))
        backend.ops.grouped_gemm(slices[0], stack, padded(chosen).expand(-1, choices), slices[1], live)

    return run_on_rows(backend, issue, inputs, choices * stack.outputs).unflatten(1, (choices, -1))


@pytest.mark.parametrize(
    ("width", "gates", "silu"), [(1, 1, True), (33, 33, False), (33, 1, False), (1100, 1100, True)]
)
def test_gate(backends, batch_sizes, width, gates, silu):
    multiply = in_place(lambda device, out, rows, live: device.ops.gate(out, rows[:, width:], silu, live))
    rows = torch.randn(4, width + gates)
    rows[:2, -1] = torch.tensor([-1e4, 0 if silu else 1e4])
    check_rows(backends, lambda device, picked: multiply(device, picked, width), rows, 2e-6, batch_sizes)


@pytest.mark.parametrize(
    ("experts", "choices", "routing", "biased"),
    [
        (1, 1, Routing(), False),
        (37, 5, Routing(renormalize=True), False),
        (256, 3, Routing(ScoringFunc.SIGMOID), True),
        (40, 3, Routing(ScoringFunc.SQRT_SOFTPLUS, True, 1.5), True),
        (18, 5, Routing(ScoringFunc.SIGMOID, True, always=2), True),
        (20, 3, BY_BEST, False),
        (21, 4, BY_BEST_TWO, True),
    ],
)
def test_route(backends, batch_sizes, experts, choices, routing, biased):
    # A negative bias, under which an expert of a dropped group would win if it were only set to zero.
    bias = torch.randn(experts - routing.always) - 3 if biased else None

    def compute(device, logits):
        return route(device, logits, routing, choices, bias)

    check_rows(backends, compute, 2 * torch.randn(4, experts), 1e-6 * routing.scale, batch_sizes)


@pytest.mark.parametrize(
    ("routing", "raised", "expected"),
    [
        (Routing(), [], [0, 1, 2]),
        (Routing(ScoringFunc.SIGMOID), [35, 17], [17, 35, 0]),
        (BY_BEST, [35, 20, 10], [10, 20, 9]),
        (BY_BEST_TWO, [35, 30, 13, 5], [5, 30, 35]),
    ],
)
def test_ties_go_to_the_lowest_expert_and_group(backends, routing, raised, expected):
    logits = torch.zeros(1, 36)
    logits[0, raised] = 1
    assert route(backends[0], logits, routing, 3)[0, :3].tolist() == expected


def test_a_preset_choice_is_only_weighed_and_may_name_an_expert_twice(backends):
    logits, chosen, weights = 8 * torch.randn(3, 21), torch.tensor([[20, 0], [7, 7], [3, 5]]).int(), torch.zeros(3, 2)
    routing = Routing(ScoringFunc.SQRT_SOFTPLUS, renormalize=True, preset=True)
    backends[0].ops.moe_topk(logits, None, routing, chosen, weights, torch.tensor([3]).int())
    backends[0].synchronize()
    scores = torch.nn.functional.softplus(logits).sqrt().gather(1, chosen.long())
    assert chosen.tolist() == [[20, 0], [7, 7], [3, 5]]
    torch.testing.assert_close(weights, scores / scores.sum(1, keepdim=True), rtol=2e-6, atol=0)


@pytest.mark.parametrize("bounds", [Bounds(2.0, 1.5), Bounds(4.0, 25.0, soft=True)], ids=["clamped", "soft"])
def test_bounded_swiglu(backends, batch_sizes, bounds):
    def compute(device, rows):
        return run_on_rows(
            device, lambda inputs, out, live: device.ops.silu_and_mul(inputs, bounds, out, live), rows, 33
        )

    rows = 3 * torch.randn(4, 66)
    rows[:2, :2], rows[0, 33], rows[1, 33] = torch.tensor([[1e4], [-1e4]]), -1e4, 1e4
    check_rows(backends, compute, rows, 3e-5, batch_sizes)
    clean, rows[0, 5], rows[2, 40] = compute(backends[0], rows), torch.nan, torch.nan
    assert_only_spoilt(compute(backends[0], rows), clean, [0, 2])


@pytest.mark.parametrize("routing", [Routing(), BY_BEST_TWO], ids=["softmax", "groups"])
def test_logits_that_are_nan_spoil_only_their_row_and_still_choose_real_experts(backends, routing):
    logits = torch.randn(3, 21)
    clean = route(backends[0], logits, routing, 3)
    logits[1] = torch.nan
    found = route(backends[0], logits, routing, 3)
    assert_only_spoilt(found, clean, [1])
    assert set(found[1, :3].tolist()) <= set(range(21))


@pytest.mark.parametrize(("outputs", "inputs", "slices"), [(1, 1, 3), (8, 1100, 1), (70, 8, 3), (65, 257, 1)], ids=str)
def test_grouped_linear(backends, batch_sizes, dtype, outputs, inputs, slices):
    """Matrices 0 and 3 are never chosen, and would spoil whatever read them."""
    matrices = torch.randn(5, outputs, inputs) / inputs**0.5
    matrices[[0, 3]] = torch.nan
    stacks = {device: device.pack_stack(matrices, 5, dtype) for device in (*backends, REFERENCE)}
    chosen = torch.tensor([[1, 4, 2], [4, 4, 2], [2, 2, 2], [4, 1, 4]], dtype=torch.int32)
    # Some kernels round their inputs to the weights' dtype, which these survive.
    rows = torch.randn(4, slices, inputs).to(dtype).float()

    def compute(device, picks):
        return grouped_linear(device, rows[picks], stacks[device], chosen[picks])

    check_rows(backends, compute, torch.arange(4), 2e-5, batch_sizes)


@pytest.mark.parametrize("rows", [2, 40, 70])
def test_rows_may_share_their_choices_and_one_that_is_nan_spoils_no_other(backends, rows):
    matrices, inputs = torch.randn(2, 9, 8), torch.randn(rows, 2, 8)
    stack, chosen = backends[-1].pack_stack(matrices, 2, torch.float32), torch.tensor([[1, 1]], dtype=torch.int32)

    def issue(picked, out, live):
        backends[-1].ops.grouped_gemm(picked, stack, chosen.expand(len(out), -1), out.unflatten(1, (2, 9)), live)

    clean = run_on_rows(backends[-1], issue, inputs, 18)
    assert_same_bits(clean, grouped_linear(backends[-1], inputs, stack, chosen.repeat(rows, 1)).flatten(1))
    torch.testing.assert_close(clean, (inputs @ matrices[1].T).flatten(1), rtol=0, atol=1e-5)
    inputs[1, 0, 0] = torch.nan
    assert_only_spoilt(run_on_rows(backends[-1], issue, inputs, 18), clean, [1])


@pytest.mark.parametrize(("parts", "width", "has_shared"), [(1, 1, False), (3, 33, True), (2, 1100, False)])
def test_mix(backends, batch_sizes, parts, width, has_shared):
    def compute(device, rows):
        def issue(inputs, out, live):
            slices, weights, shared = inputs.split([parts * width, parts, width], dim=1)
            device.ops.moe_sum(slices.unflatten(1, (parts, width)), weights, shared if has_shared else None, out, live)

        return run_on_rows(device, issue, rows, width)

    check_rows(backends, compute, torch.randn(4, parts * width + parts + width), 2e-6, batch_sizes)
