"""Remembers the adapters that were read last, for as long as their files stay the same. Any thread may use it."""

import os
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from surefoot.checkpoint.lora import LoRAAdapter, read_lora
from surefoot.errors import CheckpointError, RequestError
from surefoot.layers.lora import LoRABank
from surefoot.models.loader import ModelSource

MOST_REMEMBERED = 16
# Some file systems keep times this coarsely, so a file may change again within it and look the same.
_SETTLING_NANOSECONDS = 2 * 10**9


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter, as in vLLM. Only the files at `lora_path`, a folder or a hub name, tell one from another."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


class LoRAReader:
    def __init__(self, base: ModelSource, bank: LoRABank | None) -> None:
        self._base = base
        self._bank = bank

    def read(self, path: object, param: str) -> LoRAAdapter:
        if self._bank is None:
            raise RequestError("Adapters are off. Start the engine with enable_lora.", param)
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
            raise RequestError("An adapter's path must be a folder or a hub name.", param)
        base, bank = self._base, self._bank
        try:
            return read_lora(
                os.fspath(path),
                base.checkpoint,
                bank.shapes,
                bank.max_rank,
                base.weights_mapper,
                base.config.tie_word_embeddings,
            )
        except CheckpointError as error:
            raise RequestError(str(error), param) from None


class KnownLoRAs:
    def __init__(self, reader: LoRAReader) -> None:
        self._reader = reader
        self._remembered = lru_cache(MOST_REMEMBERED)(lambda path, param, _stamps: reader.read(path, param))

    def read(self, path: object, param: str) -> LoRAAdapter:
        if not isinstance(path, str | os.PathLike) or (stamps := _stamps(path)) is None:
            return self._reader.read(path, param)
        return self._remembered(os.fspath(path), param, stamps)


def _stamps(path: str | os.PathLike[str]) -> frozenset[tuple[int, ...]] | None:
    """None if they cannot vouch for the files. A hub name has none, as its cached snapshot does not change."""
    try:
        folder = Path(path).expanduser()
        if not folder.exists():
            return frozenset()
        found = [file.stat() for file in folder.glob("adapter_*")]
    except (OSError, ValueError, TypeError, RuntimeError):
        return None
    if not found or any(time.time_ns() - each.st_ctime_ns < _SETTLING_NANOSECONDS for each in found):
        return None
    return frozenset((each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found)
