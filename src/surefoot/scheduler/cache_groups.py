"""The layers of a model, in groups that keep the same part of a request: every token, or one recurrent state."""

import itertools
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from surefoot.runner.io import NewBlocks, StateCopy
from surefoot.scheduler.block_pool import BlockPool


@dataclass
class CacheUpdates:
    """What the device must do to its caches around the next step."""

    new_blocks: list[NewBlocks] = field(default_factory=list)
    restores: list[StateCopy] = field(default_factory=list)
    saves: list[StateCopy] = field(default_factory=list)


class CacheGroup(ABC):
    """A request goes by its row in the request table, a `hit` is its blocks' hashes, and lengths are in blocks."""

    @abstractmethod
    def clear(self) -> None:
        """Forgets every request and every prefix."""

    @abstractmethod
    def longest_hit(self, hashes: Sequence[bytes], limit: int) -> int:
        """The longest prefix, up to `limit`, from whose end these layers could go on."""

    @abstractmethod
    def admit(self, row: int, hit: Sequence[bytes], length: int, updates: CacheUpdates) -> None: ...


class PagedGroup(CacheGroup):
    """One that takes blocks from the pool, which all such groups share."""

    @abstractmethod
    def num_blocks_to_admit(self, hit: Sequence[bytes], length: int) -> int:
        """How many of the pool's free blocks that takes. Those of the hit count if nobody holds them."""

    @abstractmethod
    def num_blocks_to_grow(self, row: int, length: int) -> int: ...

    @abstractmethod
    def grow(self, row: int, length: int, updates: CacheUpdates) -> None: ...

    @abstractmethod
    def cache_blocks(self, row: int, hashes: Sequence[bytes], start: int, stop: int) -> None:
        """These blocks are full and settled: no draft that is rejected can take the request back into them."""

    @abstractmethod
    def free(self, row: int) -> None: ...


class FullAttentionGroup(PagedGroup):
    """Holds a block for every position of a request.

    A drafter's KV cache and the embeddings of multimodal features lie in the same blocks.
    """

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self.clear()

    def clear(self) -> None:
        self.blocks: dict[int, list[int]] = {}  # By row.
        self._drafted: set[int] = set()  # The full blocks that the drafter, which may lag, has filled too.

    def longest_hit(self, hashes: Sequence[bytes], limit: int) -> int:
        return len(self._pool.find_prefix(hashes[:limit]))

    def longest_drafter_hit(self, hit: Sequence[bytes]) -> int:
        return len(list(itertools.takewhile(self._drafted.__contains__, self._pool.find_prefix(hit))))

    def num_blocks_to_admit(self, hit: Sequence[bytes], length: int) -> int:
        return length - len(hit) + self._pool.num_idle(self._pool.find_prefix(hit))

    def admit(self, row: int, hit: Sequence[bytes], length: int, updates: CacheUpdates) -> None:
        self._pool.hold(shared := self._pool.find_prefix(hit))
        self.blocks[row] = shared + self._allocate(length - len(hit))
        updates.new_blocks.append(NewBlocks(row, 0, np.array(self.blocks[row], np.int32)))

    def num_blocks_to_grow(self, row: int, length: int) -> int:
        return max(0, length - len(self.blocks[row]))

    def grow(self, row: int, length: int, updates: CacheUpdates) -> None:
        if blocks := self._allocate(self.num_blocks_to_grow(row, length)):
            updates.new_blocks.append(NewBlocks(row, len(self.blocks[row]), np.array(blocks, np.int32)))
            self.blocks[row] += blocks

    def cache_blocks(self, row: int, hashes: Sequence[bytes], start: int, stop: int) -> None:
        for index in range(start, stop):
            self._pool.cache_block(self.blocks[row][index], hashes[index])

    def mark_drafted(self, row: int, start: int, stop: int) -> None:
        self._drafted.update(self.blocks[row][start:stop])

    def free(self, row: int) -> None:
        self._pool.release(self.blocks.pop(row))

    def _allocate(self, count: int) -> list[int]:
        self._drafted.difference_update(blocks := self._pool.allocate(count))
        return blocks


class RecurrentStateGroup(CacheGroup):
    """A request's state lies in its row and takes no block. It cannot be cut back, so a prefix hit needs a snapshot.

    The least recently used snapshot gives way.
    """

    def __init__(self, slots: range) -> None:
        self._slots = slots
        self.clear()

    def clear(self) -> None:
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # By the hash of the block that ends the prefix.

    def longest_hit(self, hashes: Sequence[bytes], limit: int) -> int:
        return next((count for count in range(limit, 0, -1) if hashes[count - 1] in self._slot_of), 0)

    def admit(self, row: int, hit: Sequence[bytes], length: int, updates: CacheUpdates) -> None:
        if hit:
            updates.restores.append(StateCopy(row, self._use(hit[-1])))

    def save(self, row: int, block_hash: bytes) -> StateCopy:
        """The snapshot can be found from now on, so the copy must be queued before any request is admitted."""
        if block_hash not in self._slot_of:
            full = len(self._slot_of) == len(self._slots)
            slot = self._slot_of.popitem(last=False)[1] if full else self._slots[len(self._slot_of)]
            self._slot_of[block_hash] = slot
        return StateCopy(self._use(block_hash), row)

    def _use(self, block_hash: bytes) -> int:
        self._slot_of.move_to_end(block_hash)
        return self._slot_of[block_hash]
