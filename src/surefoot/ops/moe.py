"""The ops around a mixture of experts: choosing a row's experts, and summing what `grouped_gemm` made of them."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import softplus


class ScoringFunc(IntEnum):
    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


_SCORING_FUNCS: dict[ScoringFunc, Callable[[Tensor], Tensor]] = {
    ScoringFunc.SOFTMAX: lambda logits: logits.softmax(0),
    ScoringFunc.SIGMOID: Tensor.sigmoid,
    ScoringFunc.SQRT_SOFTPLUS: lambda logits: softplus(logits).sqrt(),
}


class Routing(NamedTuple):
    """How a token chooses its experts."""

    scoring_func: ScoringFunc = ScoringFunc.SOFTMAX
    renormalize: bool = False
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1  # A group ranks by its best score, or by the sum of its best two.
    always: int = 0  # This many experts, the last ones, are every token's last choices. They have no bias.
    preset: bool = False  # Whether the choice is made already, so that only the weights are wanted.


class MoEOps(Protocol):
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
        """Writes each row's experts, the best first, and their weights. `bias` sways only the choice.

        `expert_scales` multiply the weights, after they are renormalized.
        """
        for row in range(int(live)):
            scores = _SCORING_FUNCS[routing.scoring_func](logits[row])
            if not routing.preset:
                chosen[row] = _choose(scores, bias, routing, chosen.shape[1])
            best = chosen[row]
            weights[row] = scores[best] / (scores[best].sum() + 1e-20 if routing.renormalize else 1) * routing.scale
            if expert_scales is not None:
                weights[row] *= expert_scales[best]

    def moe_sum(self, parts: Tensor, weights: Tensor, shared: Tensor | None, out: Tensor, live: Tensor) -> None:
        """`shared` plus each of [rows, parts, width] times its weight, in order."""
        rows = slice(int(live))
        out[rows] = (parts[rows] * weights[rows, :, None]).sum(1) + (0 if shared is None else shared[rows])


def _choose(scores: Tensor, bias: Tensor | None, routing: Routing, choices: int) -> Tensor:
    experts = len(scores) - routing.always
    sort_keys = (scores[:experts] + (0 if bias is None else bias)).view(routing.groups, -1)
    group_keys = sort_keys.topk(routing.group_best, dim=1).values.sum(1)
    sort_keys[group_keys.argsort(descending=True, stable=True)[routing.kept_groups :]] = -math.inf
    best = sort_keys.flatten().argsort(descending=True, stable=True)[: choices - routing.always]
    return torch.cat([best, torch.arange(experts, len(scores), device=best.device)])
