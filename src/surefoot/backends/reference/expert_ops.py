"""The ops around a mixture of experts."""

import math

from torch import Tensor

from surefoot.backends.ops.experts import Routing


class ExpertOps:
    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, chosen: Tensor, weights: Tensor, live: Tensor
    ) -> None:
        for row in range(int(live)):
            scores = logits[row].sigmoid() if routing.sigmoid else logits[row].softmax(0)
            ranks = (scores + (0 if bias is None else bias)).view(routing.groups, -1)
            group_ranks = ranks.topk(routing.group_best, dim=1).values.sum(1)
            ranks[group_ranks.argsort(descending=True, stable=True)[routing.kept_groups :]] = -math.inf
            best = chosen[row] = ranks.flatten().argsort(descending=True, stable=True)[: chosen.shape[1]]
            weights[row] = scores[best] / (scores[best].sum() + 1e-20 if routing.renormalize else 1) * routing.scale

    def mix(self, parts: Tensor, weights: Tensor, shared: Tensor | None, out: Tensor, live: Tensor) -> None:
        rows = slice(int(live))
        out[rows] = (parts[rows] * weights[rows, :, None]).sum(1) + (0 if shared is None else shared[rows])
