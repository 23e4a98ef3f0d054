import pytest
import torch

from support.kernels import (
    assert_only_spoilt,
    check_rows,
    run_on_rows,
)
from surefoot.ops.moe import Routing, ScoringFunc

BY_BEST = Routing(scale=16.0, groups=4, kept_groups=2)
BY_BEST_TWO = Routing(ScoringFunc.SIGMOID, renormalize=True, scale=1.8, groups=3, kept_groups=2, group_best=2)


def moe_topk(backend, logits, routing, choices, bias=None, expert_scales=None):
    """Each row's experts, as floats, and then their weights."""

    def issue(inputs, out, live):
        ids = out[:, :choices].view(torch.int32)
        backend.ops.moe_topk(inputs, bias, routing, ids, out[:, choices:], live, expert_scales)

    both = run_on_rows(backend, issue, logits, 2 * choices)
    return torch.cat([both[:, :choices].view(torch.int32).float(), both[:, choices:]], dim=1)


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
def test_moe_topk(backends, batch_sizes, experts, choices, routing, biased):
    # A negative bias, under which an expert of a dropped group would win if it were only set to zero.
    bias = torch.randn(experts - routing.always) - 3 if biased else None

    def compute(device, logits):
        return moe_topk(device, logits, routing, choices, bias)

    check_rows(backends, compute, 2 * torch.randn(4, experts), 1e-6 * routing.scale, batch_sizes)


def test_an_expert_s_scale_changes_its_weight_and_not_the_choice(backend):
    logits, scales, routing = torch.randn(4, 37), 3 * torch.randn(37), Routing(renormalize=True)
    experts, weights = moe_topk(backend, logits, routing, 5).chunk(2, dim=1)
    expected = torch.cat([experts, weights * scales[experts.long()]], dim=1)
    assert torch.equal(moe_topk(backend, logits, routing, 5, expert_scales=scales), expected)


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
    assert moe_topk(backends[0], logits, routing, 3)[0, :3].tolist() == expected


def test_a_preset_choice_is_only_weighed_and_may_name_an_expert_twice(backends):
    logits, chosen, weights = 8 * torch.randn(3, 21), torch.tensor([[20, 0], [7, 7], [3, 5]]).int(), torch.zeros(3, 2)
    routing = Routing(ScoringFunc.SQRT_SOFTPLUS, renormalize=True, preset=True)
    backends[0].ops.moe_topk(logits, None, routing, chosen, weights, torch.tensor([3]).int())
    backends[0].synchronize()
    scores = torch.nn.functional.softplus(logits).sqrt().gather(1, chosen.long())
    assert chosen.tolist() == [[20, 0], [7, 7], [3, 5]]
    torch.testing.assert_close(weights, scores / scores.sum(1, keepdim=True), rtol=2e-6, atol=0)


@pytest.mark.parametrize("routing", [Routing(), BY_BEST_TWO], ids=["softmax", "groups"])
def test_logits_that_are_nan_spoil_only_their_row_and_still_choose_real_experts(backends, routing):
    logits = torch.randn(3, 21)
    clean = moe_topk(backends[0], logits, routing, 3)
    logits[1] = torch.nan
    found = moe_topk(backends[0], logits, routing, 3)
    assert_only_spoilt(found, clean, [1])
    assert set(found[1, :3].tolist()) <= set(range(21))


@pytest.mark.parametrize(("parts", "width", "has_shared"), [(1, 1, False), (3, 33, True), (2, 1100, False)])
def test_moe_sum(backends, batch_sizes, parts, width, has_shared):
    def compute(device, rows):
        def issue(inputs, out, live):
            slices, weights, shared = inputs.split([parts * width, parts, width], dim=1)
            device.ops.moe_sum(slices.unflatten(1, (parts, width)), weights, shared if has_shared else None, out, live)

        return run_on_rows(device, issue, rows, width)

    check_rows(backends, compute, torch.randn(4, parts * width + parts + width), 2e-6, batch_sizes)
