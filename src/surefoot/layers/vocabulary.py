"""A matrix with a row for each token: the embeddings, the head, or both at once. Each rank holds a range of rows."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from surefoot.checkpoint.weights import EMBEDDINGS, HEAD
from surefoot.distributed.sharding import Shard
from surefoot.layers.linear import Gather, Part
from surefoot.layers.scope import BLOCK_ROWS, Scope
from surefoot.layers.step import Rows, Step
from surefoot.quantization.integer import IntegerFormat
from surefoot.quantization.matrix import Matrix, expanded, with_zero_rows
from surefoot.quantization.shape_only import is_shape_only

_WEIGHTS_AT_ONCE = 1 << 27


class Vocabulary:
    def __init__(
        self, scope: Scope, name: str, size: int, width: int, padding: int = 0, rows: Matrix | None = None
    ) -> None:
        """`rows` are this rank's, if they have been read already. `padding` is negative if fewer rows are stored."""
        self.shape = (size + padding, width)  # As stored.
        self.gather = Gather(scope, scope.ranks.shard(size))
        self.part = Part(name, size + padding, self.gather.shard.own)
        if rows is None and padding >= 0:
            count = _count_blocks(self.part.width, width)
            blocks = _read_blocks(scope, self.part, width, count)
        else:
            count, blocks = 1, iter([_own_rows(scope, name, size, width, padding) if rows is None else rows])
        first, stays = next(blocks), name == HEAD and scope.weights.must_stay_exact(f"{name}.weight")
        blocks = chain([first], blocks)
        if not (stays or isinstance(first, Tensor) or isinstance(first.format, IntegerFormat)):
            blocks, scope = map(expanded, blocks), scope.without_rounding(name)  # `embed` reads neither FP8 nor MXFP4.
        self.weight = scope.pack_table(blocks, count).cut_from(size)


def _count_blocks(rows: int, width: int) -> int:
    """What has been read is in memory beside what is packed, and one table can be half of a model."""
    units = 1 if rows % BLOCK_ROWS else rows // BLOCK_ROWS
    counts = (count for count in range(1, units) if units % count == 0)
    return next((count for count in counts if rows // count * width <= _WEIGHTS_AT_ONCE), units)


def _read_blocks(scope: Scope, part: Part, width: int, count: int) -> Iterator[Matrix]:
    rows = part.width // count
    if not scope.has(f"{part.name}.weight"):  # Dummy weights are drawn whole, whichever rows are asked for.
        whole = part.matrix(scope, width)
        return (whole[start : start + rows] for start in range(0, part.width, rows))
    return (part._replace(kept=slice(start, start + rows)).matrix(scope, width) for start in part.own[::rows])


def _own_rows(scope: Scope, name: str, size: int, width: int, padding: int) -> Matrix:
    """Those that the file lacks are zeros."""
    own, stored = scope.ranks.shard(size).own, size + padding
    rows = scope.read_matrix(f"{name}.weight", (stored, width), own if own.stop <= stored else None)
    return rows if own.stop <= stored else with_zero_rows(rows[own], own.stop - max(own.start, stored))


def tied_vocabularies(scope: Scope, size: int, width: int, padding: int) -> tuple[Vocabulary, Vocabulary]:
    """The embeddings and the head. As in transformers, they are one unless both are stored and they differ."""
    stored = [EMBEDDINGS, HEAD] if scope.has(f"{HEAD}.weight") else [EMBEDDINGS]
    names = dict.fromkeys(map(scope.weights.table, stored))
    table, *heads = (_own_rows(scope, name, size, width, padding) for name in names)
    differs = scope.packer.decide(
        lambda: any(not is_shape_only(head) and not torch.equal(expanded(table), head) for head in map(expanded, heads))
    )
    embeddings = Vocabulary(scope, EMBEDDINGS, size, width, padding, table)
    if any(scope.ranks.exchange(differs)):  # Each rank has seen only its own rows.
        return embeddings, Vocabulary(scope, HEAD, size, width, padding, heads[0] if heads else table)
    if heads:
        scope.weights.leave_uncounted(f"{HEAD}.weight")
    return embeddings, embeddings


class Head:
    def __init__(self, scope: Scope, vocabulary: Vocabulary, soft_cap: float | None = None) -> None:
        self.vocabulary = vocabulary
        self._soft_cap = soft_cap
        scope.needs.token_bytes += vocabulary.weight.matrix_bytes
        own_shape = (vocabulary.part.width, vocabulary.shape[1])
        self._site = scope.lora_site([HEAD], vocabulary.shape, own_shape, vocabulary.part.cut)

    def __call__(self, hidden: Tensor, logits: Tensor, rows: Rows) -> None:
        own = self.vocabulary.gather.own(logits)
        rows.ops.linear(hidden, self.vocabulary.weight, None, own, rows.live)
        self._site(hidden[:, None], None, own[:, None], rows)
        if self._soft_cap:
            rows.ops.soft_cap(own, 1, self._soft_cap, rows.live)
        self.vocabulary.gather(logits, rows)


class Embedding:
    def __init__(self, scope: Scope, vocabulary: Vocabulary, scale: float = 1.0) -> None:
        self.vocabulary = vocabulary
        self._scale = scale
        size, width = vocabulary.shape
        self._site = scope.lora_site([vocabulary.part.name], (width, size), (width, size))
        self._ranks = scope.ranks
        if scope.ranks.size > 1:
            self._gather = Gather(scope, Shard(tuple(range(scope.ranks.size + 1)), scope.ranks.tp_rank).times(width))
            self._ends = torch.tensor(vocabulary.gather.shard.bounds[1:-1], device=scope.backend.device).int()
            self._own_ids = scope.scratch("own token ids", 1)
            self._offered = scope.scratch("offered embeddings", scope.ranks.size * width)

    def __call__(self, out: Tensor, step: Step) -> None:
        token_ids = step.batch.token_ids
        if self._ranks.size == 1:
            step.ops.embed(token_ids, self.vocabulary.weight, out, step.live)
        else:
            self._ask_every_rank(token_ids, out, step)
        self._site(None, token_ids[:, None], out[:, None], step)
        if self._scale != 1:
            step.ops.add(None, out, self._scale, out, step.live)

    def _ask_every_rank(self, token_ids: Tensor, out: Tensor, step: Step) -> None:
        """Each offers the nearest row that it has, and the owner's is taken."""
        own_ids, offered = step.scratch[self._own_ids].view(torch.int32)[:, 0], step.scratch[self._offered]
        shard = self.vocabulary.gather.shard

        def find_own_rows() -> None:
            own_ids.copy_((token_ids - shard.own.start).clamp(0, shard.size - 1))

        def take_owners() -> None:
            owners = torch.bucketize(token_ids, self._ends, right=True)
            out.copy_(
                torch.unflatten(offered, 1, (self._ranks.size, -1)).take_along_dim(owners[:, None, None], 1)[:, 0]
            )

        step.breakable("embedding", find_own_rows)
        step.ops.embed(own_ids, self.vocabulary.weight, self._gather.own(offered), step.live)
        self._gather(offered, step)
        step.breakable("embedding", take_owners)
