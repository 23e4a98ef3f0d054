"""A model's layers, in groups that keep the same part of a request: every token, a window, or a recurrent state."""

import itertools
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from surefoot.graphs.limits import WINDOW_MARGIN, Capacity
from surefoot.runner.io import NewBlocks, StateCopy
from surefoot.scheduler.block_pool import BlockPool
from surefoot.scheduler.stats import WindowStats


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
    """One that holds blocks. Groups differ in the bytes of a block, so each has a pool of its own."""

    pool: BlockPool

    @abstractmethod
    def num_blocks_to_admit(self, hit: Sequence[bytes], length: int) -> int:
        """How many of the pool's free blocks that takes. Those of the hit count if nobody holds them."""

    @abstractmethod
    def reach(self, row: int) -> int:
        """The length that it could grow to now."""

    @abstractmethod
    def grow(self, row: int, length: int, updates: CacheUpdates) -> None: ...

    @abstractmethod
    def cache_blocks(self, row: int, hashes: Sequence[bytes], start: int, stop: int) -> None:
        """These blocks are full and settled: no draft that is rejected can take the request back into them."""

    @abstractmethod
    def free(self, row: int) -> None: ...


class FullAttentionGroup(PagedGroup):
    """Holds a block for every position of a request.

    The embeddings of multimodal features lie in the same blocks, as do a drafter's layers unless they release theirs.
    """

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.clear()

    def clear(self) -> None:
        self.pool.clear()
        self.blocks: dict[int, list[int]] = {}  # By row.
        self._drafted: set[int] = set()  # The full blocks that the drafter, which may lag, has filled too.

    def longest_hit(self, hashes: Sequence[bytes], limit: int) -> int:
        return len(self.pool.find_prefix(hashes[:limit]))

    def longest_drafter_hit(self, hit: Sequence[bytes]) -> int:
        return len(list(itertools.takewhile(self._drafted.__contains__, self.pool.find_prefix(hit))))

    def num_blocks_to_admit(self, hit: Sequence[bytes], length: int) -> int:
        return length - len(hit) + self.pool.num_idle(self.pool.find_prefix(hit))

    def admit(self, row: int, hit: Sequence[bytes], length: int, updates: CacheUpdates) -> None:
        self.pool.hold(shared := self.pool.find_prefix(hit))
        self.blocks[row] = shared + self._allocate(length - len(hit))
        updates.new_blocks.append(NewBlocks(row, 0, np.array(self.blocks[row], np.int32)))

    def reach(self, row: int) -> int:
        return len(self.blocks[row]) + self.pool.free

    def grow(self, row: int, length: int, updates: CacheUpdates) -> None:
        if blocks := self._allocate(length - len(self.blocks[row])):
            updates.new_blocks.append(NewBlocks(row, len(self.blocks[row]), np.array(blocks, np.int32)))
            self.blocks[row] += blocks

    def cache_blocks(self, row: int, hashes: Sequence[bytes], start: int, stop: int) -> None:
        for index in range(start, stop):
            self.pool.cache_block(self.blocks[row][index], hashes[index])

    def mark_drafted(self, row: int, start: int, stop: int) -> None:
        self._drafted.update(self.blocks[row][start:stop])

    def free(self, row: int) -> None:
        self.pool.release(self.blocks.pop(row))

    def _allocate(self, count: int) -> list[int]:
        self._drafted.difference_update(blocks := self.pool.allocate(count))
        return blocks


@dataclass
class _Window:
    """A request's blocks in the sliding-window group. All numbers are places in its block table."""

    first: int
    blocks: list[int]
    num_cached: int  # Those before this are full and settled, and have `hashes`.
    hashes: Sequence[bytes]
    wanted: Sequence[range] = ()  # Those that later prompts are likely to start from.

    @property
    def stop(self) -> int:
        return self.first + len(self.blocks)


class SlidingWindowGroup(PagedGroup):
    """Holds the blocks that a request's next token can see, and those ahead of it.

    A hit needs only the window before its end. So a block that the window has passed is reused at once, unless it lies
    where a hit is expected: otherwise old blocks would fill the memory that releasing them has freed.
    """

    def __init__(self, pool: BlockPool, capacity: Capacity) -> None:
        self.pool = pool
        self.num_released = 0  # By requests that went on running.
        self._capacity = capacity
        self._block_size = capacity.block_size
        self.clear()

    def clear(self) -> None:
        self.pool.clear()
        self._windows: dict[int, _Window] = {}  # By row.
        self._kept: set[int] = set()  # The blocks that stay in the prefix cache once they are released.

    def longest_hit(self, hashes: Sequence[bytes], limit: int) -> int:
        index = length = limit
        while index > self._first_before(length):
            index -= 1
            if hashes[index] not in self.pool:
                length = index
        return length

    def num_blocks_to_admit(self, hit: Sequence[bytes], length: int) -> int:
        return self._first_length(len(hit), length) - len(hit) + self.pool.num_idle(self._find(hit))

    def admit(self, row: int, hit: Sequence[bytes], length: int, updates: CacheUpdates) -> None:
        self.pool.hold(shared := self._find(hit))
        blocks = shared + self._allocate(self._first_length(len(hit), length) - len(hit))
        self._windows[row] = window = _Window(len(hit) - len(shared), blocks, len(hit), hit)
        updates.new_blocks.append(NewBlocks(row, window.first, np.array(blocks, np.int32), windowed=True))

    def expect_hits(self, row: int, lengths: Iterable[int]) -> None:
        margin = self._capacity.blocks_for(WINDOW_MARGIN)
        self._windows[row].wanted = [range(self._first_before(length - margin), length) for length in lengths]

    def length(self, row: int) -> int:
        return self._windows[row].stop

    def reach(self, row: int) -> int:
        return self._windows[row].stop + self.pool.free

    def grow(self, row: int, length: int, updates: CacheUpdates) -> None:
        window = self._windows[row]
        if blocks := self._allocate(length - window.stop):
            updates.new_blocks.append(NewBlocks(row, window.stop, np.array(blocks, np.int32), windowed=True))
            window.blocks += blocks

    def cache_blocks(self, row: int, hashes: Sequence[bytes], start: int, stop: int) -> None:
        window = self._windows[row]
        window.hashes, window.num_cached = hashes, stop
        for index in range(start, stop):
            self.pool.cache_block(window.blocks[index - window.first], hashes[index])

    def num_blocks_before(self, row: int, position: int) -> int:
        """Of those that it holds, how many a query at `position` cannot see."""
        return self._capacity.first_window_block(position) - self._windows[row].first

    def release_before(self, row: int, position: int) -> None:
        """No step that is planned from now on may begin before `position`."""
        if (count := self.num_blocks_before(row, position)) <= 0:
            return
        window = self._windows[row]
        for index, block in enumerate(window.blocks[:count], window.first):
            if any(index in wanted for wanted in window.wanted):
                self._keep(window, index)
            elif block not in self._kept:
                self.pool.uncache_block(block)
            self.pool.release((block,))  # The first is evicted first, as a hit at the window's end can do without it.
        del window.blocks[:count]
        window.first += count
        self.num_released += count

    def free(self, row: int) -> None:
        """Its last window is kept, for the conversation's next turn or for itself after a preemption."""
        window = self._windows.pop(row)
        for index in range(window.first, window.num_cached):
            self._keep(window, index)
        self.pool.release(window.blocks)

    def stats(self) -> WindowStats:
        return WindowStats(self._capacity.sliding_window, self.pool.used, self.pool.size, self.num_released)

    def _first_before(self, length: int) -> int:
        return self._capacity.first_window_block(length * self._block_size)

    def _first_length(self, hit: int, length: int) -> int:
        """A long prompt starts with room for a window and a chunk. It gets the rest as it releases those."""
        ahead = self._capacity.blocks_for(self._capacity.sliding_window + self._capacity.max_num_batched_tokens)
        return min(length, hit + ahead, self._first_before(hit) + self.pool.size)

    def _find(self, hit: Sequence[bytes]) -> list[int]:
        return self.pool.find_prefix(hit[self._first_before(len(hit)) :])

    def _keep(self, window: _Window, index: int) -> None:
        # Offered again, as another request's block with the same tokens may have come first and gone since.
        if index < window.num_cached:
            self._kept.add(self.pool.cache_block(window.blocks[index - window.first], window.hashes[index]))

    def _allocate(self, count: int) -> list[int]:
        self._kept.difference_update(blocks := self.pool.allocate(count))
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
