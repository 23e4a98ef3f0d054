"""Which LoRA each of the device's slots holds. A LoRA is known by its content, never by its name."""

from collections import Counter, OrderedDict

from surefoot.checkpoint.lora import LoRAAdapter
from surefoot.ops.lora import NO_LORA
from surefoot.runner.io import LoRALoad


class LoRASlots:
    def __init__(self, count: int) -> None:
        self._count = count
        self.clear()

    def clear(self) -> None:
        self._slot_of: OrderedDict[str, int] = OrderedDict()  # The least recently used first.
        self._holders = Counter[str]()

    def has_room_for(self, lora: LoRAAdapter | None) -> bool:
        return lora is None or lora.digest in self._holders or len(self._holders) < self._count

    def hold(self, lora: LoRAAdapter | None, loads: list[LoRALoad]) -> int:
        """Returns its slot, and adds to `loads` if it is not there yet."""
        if lora is None:
            return NO_LORA
        if lora.digest not in self._slot_of:
            slot = len(self._slot_of)
            if slot == self._count:
                slot = self._slot_of.pop(next(digest for digest in self._slot_of if digest not in self._holders))
            self._slot_of[lora.digest] = slot
            loads.append(LoRALoad(slot, lora.factors))
        self._slot_of.move_to_end(lora.digest)
        self._holders[lora.digest] += 1
        return self._slot_of[lora.digest]

    def release(self, lora: LoRAAdapter | None) -> None:
        if lora is not None:
            self._holders -= Counter([lora.digest])
