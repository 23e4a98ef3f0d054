"""The blocks of one group of the KV cache: who holds them, and which full ones can be found again by their hashes."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Memory is committed when a block is first written, so untouched blocks are handed out last.

    Up to `idle_limit` blocks that nobody holds are kept for prefix hits before the oldest is preferred to a new one.
    """

    def __init__(self, size: int, idle_limit: int) -> None:
        self.size = size
        self._idle_limit = idle_limit
        self.clear()

    def clear(self) -> None:
        self._touched = 0
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # The least recently used first.
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - self.used

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_of

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def num_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self, count: int) -> list[int]:
        blocks = [self._take() for _ in range(count)]
        self.hold(blocks)
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # The last first: a block is of no use once one before it has been evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            del self._holders[block]
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def cache_block(self, block: int, block_hash: bytes) -> int:
        """Makes a full, settled block findable. Of two with the same tokens, the first stays, and is returned."""
        if (found := self._block_of.setdefault(block_hash, block)) == block:
            self._hash_of[block] = block_hash
        return found

    def uncache_block(self, block: int) -> None:
        """Call before releasing it, to have it reused at once. Nothing happens while another request holds it too."""
        if self._holders[block] == 1 and block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]

    def check_nothing_held(self) -> None:
        if self._holders or len(self._empty) + len(self._idle) != self._touched:
            raise AssertionError(f"No request is running, yet blocks are held or lost: {sorted(self._holders)}")

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._touched < self.size and len(self._idle) <= self._idle_limit:
            self._touched += 1
            return self._touched - 1
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
