"""Which adapter each of the device's slots holds. An adapter is known by its content, never by its name."""

from collections import Counter, OrderedDict

from surefoot.checkpoint.lora import Adapter
from surefoot.ops.lora import NO_ADAPTER
from surefoot.runner.io import AdapterLoad


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self._count = count
        self.clear()

    def clear(self) -> None:
        self._slot_of: OrderedDict[str, int] = OrderedDict()  # The least recently used first.
        self._holders = Counter[str]()

    def has_room_for(self, adapter: Adapter | None) -> bool:
        return adapter is None or adapter.digest in self._holders or len(self._holders) < self._count

    def hold(self, adapter: Adapter | None, loads: list[AdapterLoad]) -> int:
        """Returns its slot, and adds to `loads` if it is not there yet."""
        if adapter is None:
            return NO_ADAPTER
        if adapter.digest not in self._slot_of:
            slot = len(self._slot_of)
            if slot == self._count:
                slot = self._slot_of.pop(next(digest for digest in self._slot_of if digest not in self._holders))
            self._slot_of[adapter.digest] = slot
            loads.append(AdapterLoad(slot, adapter.factors))
        self._slot_of.move_to_end(adapter.digest)
        self._holders[adapter.digest] += 1
        return self._slot_of[adapter.digest]

    def release(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            self._holders -= Counter([adapter.digest])
