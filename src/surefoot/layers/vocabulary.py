"""A matrix with a row for each token: the embeddings, the head, or both at once. Each rank holds a range of rows."""

import torch
from torch import Tensor

from surefoot.backends.ranks import Share
from surefoot.layers.gathering import Gather
from surefoot.layers.linear import Part
from surefoot.layers.scope import Scope
from surefoot.layers.step import Rows, Step


class Vocabulary:
    def __init__(self, scope: Scope, name: str, size: int, width: int, padding: int = 0) -> None:
        self.shape = (size + padding, width)  # As stored.
        self.gather = Gather(scope, scope.ranks.share(size))
        self.part = Part(name, size + padding, self.gather.share.own)
        self.weight = scope.pack_table(self.part.read(scope, "weight", width)).cut_from(size)


class Head:
    def __init__(self, scope: Scope, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        own_shape = (vocabulary.part.width, vocabulary.shape[1])
        self._site = scope.adapter_site(["lm_head"], vocabulary.shape, own_shape, vocabulary.part.cut)

    def __call__(self, hidden: Tensor, logits: Tensor, rows: Rows) -> None:
        own = self.vocabulary.gather.own(logits)
        rows.ops.linear(hidden, self.vocabulary.weight, None, own, rows.live)
        self._site(hidden[:, None], None, own[:, None], rows)
        self.vocabulary.gather(logits, rows)


class Embedding:
    def __init__(self, scope: Scope, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        size, width = vocabulary.shape
        self._site = scope.adapter_site([vocabulary.part.name], (width, size), (width, size))
        self._ranks = scope.ranks
        if scope.ranks.size > 1:
            self._gather = Gather(scope, Share(tuple(range(scope.ranks.size + 1)), scope.ranks.rank).times(width))
            self._ends = torch.tensor(vocabulary.gather.share.bounds[1:-1], device=scope.backend.device).int()
            self._own_ids = scope.scratch("own token ids", 1)
            self._offered = scope.scratch("offered embeddings", scope.ranks.size * width)

    def __call__(self, out: Tensor, step: Step) -> None:
        token_ids = step.layout.token_ids
        if self._ranks.size == 1:
            step.ops.embed(token_ids, self.vocabulary.weight, out, step.live)
        else:
            self._ask_every_rank(token_ids, out, step)
        self._site(None, token_ids[:, None], out[:, None], step)

    def _ask_every_rank(self, token_ids: Tensor, out: Tensor, step: Step) -> None:
        """Each offers the nearest row that it has, and the owner's is taken."""
        own_ids, offered = step.scratch[self._own_ids].view(torch.int32)[:, 0], step.scratch[self._offered]
        share = self.vocabulary.gather.share

        def find_own_rows() -> None:
            own_ids.copy_((token_ids - share.own.start).clamp(0, share.size - 1))

        def take_owners() -> None:
            owners = torch.bucketize(token_ids, self._ends, right=True)
            out.copy_(
                torch.unflatten(offered, 1, (self._ranks.size, -1)).take_along_dim(owners[:, None, None], 1)[:, 0]
            )

        step.breakable("embedding", find_own_rows)
        step.ops.embed(own_ids, self.vocabulary.weight, self._gather.own(offered), step.live)
        self._gather(offered, step)
        step.breakable("embedding", take_owners)
