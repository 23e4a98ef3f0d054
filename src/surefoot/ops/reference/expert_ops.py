"""The ops around a mixture of experts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from surefoot.ops.moe import Routing, ScoringFunc

_SCORES: dict[ScoringFunc, Callable[[Tensor], Tensor]] = {
    ScoringFunc.SOFTMAX: lambda logits: logits.softmax(0),
    ScoringFunc.SIGMOID: Tensor.sigmoid,
    ScoringFunc.SQRT_SOFTPLUS: lambda logits: softplus(logits).sqrt(),
}


class ExpertOps:
    def moe_topk(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, chosen: Tensor, weights: Tensor, live: Tensor
    ) -> None:
        for row in range(int(live)):
            scores = _SCORES[routing.score](logits[row])
            if not routing.preset:
                chosen[row] = _choose(scores, bias, routing, chosen.shape[1])
            best = chosen[row]
            weights[row] = scores[best] / (scores[best].sum() + 1e-20 if routing.renormalize else 1) * routing.scale

    def moe_sum(self, parts: Tensor, weights: Tensor, shared: Tensor | None, out: Tensor, live: Tensor) -> None:
        rows = slice(int(live))
        out[rows] = (parts[rows] * weights[rows, :, None]).sum(1) + (0 if shared is None else shared[rows])


def _choose(scores: Tensor, bias: Tensor | None, routing: Routing, choices: int) -> Tensor:
    experts = len(scores) - routing.always
    ranks = (scores[:experts] + (0 if bias is None else bias)).view(routing.groups, -1)
    group_ranks = ranks.topk(routing.group_best, dim=1).values.sum(1)
    ranks[group_ranks.argsort(descending=True, stable=True)[routing.kept_groups :]] = -math.inf
    best = ranks.flatten().argsort(descending=True, stable=True)[: choices - routing.always]
    return torch.cat([best, torch.arange(experts, len(scores), device=best.device)])
