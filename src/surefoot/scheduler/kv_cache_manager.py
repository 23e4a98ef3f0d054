"""Copies of recurrent state at the ends of prefixes. State cannot be cut back, so a prefix hit needs one."""

from collections import OrderedDict
from collections.abc import Sequence


class Snapshots:
    """Which slot holds the state after which block. The least recently used gives way."""

    def __init__(self, slots: range) -> None:
        self._slots = slots
        self.clear()

    def clear(self) -> None:
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()

    def longest(self, hashes: Sequence[bytes]) -> int:
        """How many of these blocks a snapshot covers."""
        return next((count for count in range(len(hashes), 0, -1) if hashes[count - 1] in self._slot_of), 0)

    def use(self, block_hash: bytes) -> int:
        self._slot_of.move_to_end(block_hash)
        return self._slot_of[block_hash]

    def claim(self, block_hash: bytes) -> int:
        """The slot to write this snapshot into. It can be found from now on, so the write must be queued next."""
        if block_hash not in self._slot_of:
            full = len(self._slot_of) == len(self._slots)
            slot = self._slot_of.popitem(last=False)[1] if full else self._slots[len(self._slot_of)]
            self._slot_of[block_hash] = slot
        return self.use(block_hash)
