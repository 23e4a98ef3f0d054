"""Chooses each row's experts, and sums what they give."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from surefoot.backends.cuda.common import overwrite, row_piece, sigmoid, softplus
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.ops.moe import Routing, ScoringFunc

_SIGMOID = tl.constexpr(int(ScoringFunc.SIGMOID))
_SQRT_SOFTPLUS = tl.constexpr(int(ScoringFunc.SQRT_SOFTPLUS))


@triton.jit
def _best(ranks, candidates):
    """Ties go to the lowest index. NaN wins, so that it reaches the row's result and the index is still a real one."""
    ranks = tl.where(candidates, tl.where(ranks == ranks, ranks, float("inf")), float("-inf"))
    winners = candidates & (ranks == tl.max(ranks, axis=0))
    return tl.min(tl.where(winners, tl.arange(0, ranks.shape[0]), ranks.shape[0]), axis=0)


@triton.jit
def _in_best_groups(
    ranks, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr
):
    experts = tl.arange(0, ranks.shape[0])
    groups, group_ranks = experts // (EXPERTS // GROUPS), tl.zeros_like(ranks)
    for group in range(GROUPS):
        members = groups == group
        for _ in tl.static_range(GROUP_BEST):
            best = experts == _best(ranks, members)
            group_ranks += tl.where(groups == group, tl.sum(tl.where(best, ranks, 0.0), axis=0), 0.0)
            members &= ~best
    dropped = experts < EXPERTS
    for _ in range(KEPT_GROUPS):
        dropped &= groups != _best(group_ranks, dropped) // (EXPERTS // GROUPS)
    return (experts < EXPERTS) & ~dropped


@triton.jit
def _weigh_preset(scores, chosen, weights, scales, RENORMALIZE: tl.constexpr, CHOICES: tl.constexpr):
    """A table may name an expert twice."""
    lanes = tl.arange(0, scores.shape[0])
    picked, scale = tl.zeros_like(scores), tl.zeros_like(scores)
    for place in range(CHOICES):
        named = lanes == tl.load(chosen + place)
        picked = tl.where(lanes == place, tl.sum(tl.where(named, scores, 0.0), axis=0), picked)
        scale = tl.where(lanes == place, tl.sum(tl.where(named, scales, 0.0), axis=0), scale)
    if RENORMALIZE:
        picked /= tl.sum(picked, axis=0) + 1e-20
    tl.store(weights + lanes, picked * scale, mask=lanes < CHOICES)


@triton.jit
def moe_topk(
    logits,
    logits_stride,
    bias,
    scale,
    expert_scales,
    chosen,
    chosen_stride,
    weights,
    weights_stride,
    live,
    SCORING_FUNC: tl.constexpr,
    ALWAYS: tl.constexpr,
    PRESET: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row >= tl.load(live):
        return
    candidates = experts < EXPERTS
    scores = tl.load(logits + row * logits_stride + experts, mask=experts < EXPERTS + ALWAYS, other=float("-inf"))
    if SCORING_FUNC == _SIGMOID:
        scores = sigmoid(scores)
    elif SCORING_FUNC == _SQRT_SOFTPLUS:
        scores = tl.sqrt_rn(softplus(scores))
    else:
        scores = tl.exp(scores - tl.max(scores, axis=0))
        scores /= tl.sum(scores, axis=0)
    scales = tl.zeros_like(scores) + scale
    if expert_scales is not None:
        scales *= tl.load(expert_scales + experts, mask=experts < EXPERTS + ALWAYS, other=0.0)
    if PRESET:
        _weigh_preset(
            scores, chosen + row * chosen_stride, weights + row * weights_stride, scales, RENORMALIZE, CHOICES
        )
        return
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + experts, mask=candidates, other=0.0)
    if KEPT_GROUPS < GROUPS:
        candidates = _in_best_groups(ranks, EXPERTS, GROUPS, KEPT_GROUPS, GROUP_BEST)
    places = tl.where(experts < EXPERTS, CHOICES + ALWAYS, CHOICES + experts - EXPERTS)
    for place in range(CHOICES):
        places = tl.where(experts == _best(ranks, candidates & (places >= CHOICES)), place, places)
    taken = places < CHOICES + ALWAYS
    if RENORMALIZE:
        scores /= tl.sum(tl.where(taken, scores, 0.0), axis=0) + 1e-20
    tl.store(chosen + row * chosen_stride + places, experts, mask=taken)
    tl.store(weights + row * weights_stride + places, scores * scales, mask=taken)


@triton.jit
def moe_sum(
    parts,
    parts_stride,
    parts_slice_stride,
    weights,
    weights_stride,
    shared,
    shared_stride,
    out,
    out_stride,
    live,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if shared is not None:
        total = tl.load(shared + row * shared_stride + columns, mask=mask, other=0.0)
    for part in tl.static_range(PARTS):
        values = tl.load(parts + row * parts_stride + part * parts_slice_stride + columns, mask=mask, other=0.0)
        total += values * tl.load(weights + row * weights_stride + part)
    overwrite(out + row * out_stride + columns, total, mask)


class MoEOps(Launcher):
    def moe_topk(
        self,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        chosen: Tensor,
        weights: Tensor,
        live: Tensor,
        expert_scales: Tensor | None = None,
    ) -> None:
        rows, count, choices = len(logits), logits.shape[1] - routing.always, chosen.shape[1] - routing.always
        require_shape("bias", bias, count)
        require_shape("expert_scales", expert_scales, logits.shape[1])
        require_shape("weights", weights, *chosen.shape)
        if count % routing.groups or choices > count // routing.groups * min(routing.kept_groups, routing.groups):
            raise ValueError("routing must keep enough equal groups to choose from")
        tensors = {"logits": logits, "bias": bias, "chosen": chosen, "weights": weights, "live": live}
        tensors["expert_scales"] = expert_scales
        options = {name.upper(): value for name, value in routing._asdict().items()} | {
            "SCORING_FUNC": int(routing.scoring_func)
        }
        sizes = {"EXPERTS": count, "CHOICES": choices, "BLOCK": next_power_of_2(logits.shape[1])}
        self._launch(moe_topk, (rows,), **tensors, **options, **sizes, scale=float(routing.scale), warps=1)

    def moe_sum(self, parts: Tensor, weights: Tensor, shared: Tensor | None, out: Tensor, live: Tensor) -> None:
        require_shape("parts", parts, len(out), weights.shape[1], out.shape[1])
        require_shape("weights", weights, len(out), parts.shape[1])
        require_shape("shared", shared, *out.shape)
        tensors = {"parts": parts, "weights": weights, "shared": shared, "out": out, "live": live}
        self._launch_on_rows(moe_sum, out, **tensors, PARTS=parts.shape[1])
