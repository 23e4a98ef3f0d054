"""Reads LoRA adapters for one engine. Any thread may use it; a request then carries its adapter with it."""

import os
from dataclasses import dataclass

from surefoot.checkpoint.lora import Adapter, read_adapter
from surefoot.errors import CheckpointError, RequestError
from surefoot.layers.lora import AdapterBank
from surefoot.models.loader import ModelSource


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter, as in vLLM. Only the files at `lora_path`, a folder or a hub name, tell one from another."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


class AdapterReader:
    def __init__(self, base: ModelSource, bank: AdapterBank | None) -> None:
        self._base = base
        self._bank = bank

    def read(self, path: object, param: str) -> Adapter:
        if self._bank is None:
            raise RequestError("Adapters are off. Start the engine with enable_lora.", param)
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
            raise RequestError("An adapter's path must be a folder or a hub name.", param)
        base, bank = self._base, self._bank
        try:
            return read_adapter(
                os.fspath(path), base.checkpoint, bank.shapes, bank.max_rank, base.names, base.config.tie_embeddings
            )
        except CheckpointError as error:
            raise RequestError(str(error), param) from None
