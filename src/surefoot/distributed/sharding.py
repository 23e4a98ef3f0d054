"""The processes that share one model's weights. Nothing is ever summed across them, so N give the bits of one."""

from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from surefoot.errors import ConfigError, EngineError
from surefoot.ops.needs import CaptureSupport

_ALIGNMENT = 16


class Shard(NamedTuple):
    """A width cut into a range for each rank."""

    bounds: tuple[int, ...]
    tp_rank: int

    @property
    def own(self) -> slice:
        return slice(self.bounds[self.tp_rank], self.bounds[self.tp_rank + 1])

    @property
    def size(self) -> int:
        return self.bounds[self.tp_rank + 1] - self.bounds[self.tp_rank]

    @property
    def total(self) -> int:
        return self.bounds[-1]

    def times(self, factor: int) -> "Shard":
        return Shard(tuple(bound * factor for bound in self.bounds), self.tp_rank)


class HeadShard(NamedTuple):
    heads: Shard
    shared: slice  # Those heads' key heads, which other ranks may hold too.

    def shared_columns(self, head_dim: int) -> slice:
        return slice(self.shared.start * head_dim, self.shared.stop * head_dim)


class Ranks:
    """One process alone. `RankGroup` is several."""

    tp_rank = 0
    size = 1
    local_size = 1  # The ranks of each node.
    support: CaptureSupport | None = None  # Of the all-gather.
    lost: EngineError | None = None  # Set, perhaps by another thread, once the ranks cannot go on.

    @staticmethod
    def require_heads(heads: int, ranks: int) -> None:
        if heads < ranks:
            raise ConfigError(
                f"tensor_parallel_size is {ranks}, but a layer has only {heads} heads. Give that or less."
            )

    def shard(self, width: int) -> Shard:
        if width < self.size:
            raise ConfigError(f"A layer of {width} outputs cannot be cut among {self.size} ranks. Use fewer.")
        unit = _ALIGNMENT if width >= _ALIGNMENT * self.size else 1
        return Shard(tuple(min(width, unit * bound) for bound in _cuts(-(-width // unit), self.size)), self.tp_rank)

    def shard_heads(self, heads: int, key_heads: int) -> HeadShard:
        """A rank gets whole key heads with all their heads or, where those are too few, a part of one's."""
        self.require_heads(heads, self.size)
        group = heads // key_heads
        if key_heads >= self.size:
            shard = Shard(_cuts(key_heads, self.size), self.tp_rank).times(group)
        else:
            sizes = [size for ranks in _sizes(self.size, key_heads) for size in _sizes(group, ranks)]
            shard = Shard((0, *accumulate(sizes)), self.tp_rank)
        return HeadShard(shard, slice(shard.own.start // group, -(-shard.own.stop // group)))

    def all_gather(self, own: Tensor, whole: Tensor, shard: Shard, live: Tensor) -> None:
        """Puts each rank's `own` into its range of the last axis of `whole`, of which it may be a view."""
        raise NotImplementedError

    def exchange(self, value: Any) -> list[Any]:
        """Each rank's JSON value. Every rank must call this at the same point."""
        return [value]

    def reports(self, own: dict[str, Any]) -> list[Any]:
        """With several ranks: `own`, which is rank 0's, and the report of each worker's last heartbeat."""
        return []

    def close(self) -> None:
        pass


def _cuts(total: int, parts: int) -> tuple[int, ...]:
    return tuple(total * part // parts for part in range(parts + 1))


def _sizes(total: int, parts: int) -> list[int]:
    cuts = _cuts(total, parts)
    return [cuts[part + 1] - cuts[part] for part in range(parts)]
