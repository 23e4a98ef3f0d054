"""Gives every rank the columns that the others computed."""

from torch import Tensor

from surefoot.distributed.sharding import Share
from surefoot.layers.scope import Scope
from surefoot.layers.step import Rows, Step


class Gather:
    """With one rank it does nothing."""

    def __init__(self, scope: Scope, share: Share) -> None:
        self.share = share
        self._ranks = scope.ranks
        if scope.ranks.support:
            scope.needs.supports.add(scope.ranks.support)

    def own(self, whole: Tensor) -> Tensor:
        return whole[..., self.share.own]

    def __call__(self, whole: Tensor, rows: Rows | Step, own: Tensor | None = None) -> Tensor:
        """This rank's columns are in place already, unless `own` has them."""
        if self._ranks.size > 1:
            part = self.own(whole) if own is None else own
            rows.breakable("all-gather", lambda: self._ranks.all_gather(part, whole, self.share, rows.live))
        return whole
