"""Reads LoRA adapters for the model that is loaded. Any thread may use it."""

from surefoot.checkpoint.lora import LoRAAdapter, read_lora
from surefoot.errors import CheckpointError, RequestError
from surefoot.layers.lora import LoRABank
from surefoot.models.loader import ModelSource


class LoRAReader:
    def __init__(self, base: ModelSource, bank: LoRABank | None) -> None:
        self._base = base
        self._bank = bank

    def read(self, path: str, param: str) -> LoRAAdapter:
        if self._bank is None:
            raise RequestError("Adapters are off. Start the engine with enable_lora.", param)
        base, bank = self._base, self._bank
        try:
            return read_lora(
                path,
                base.checkpoint,
                bank.shapes,
                bank.max_rank,
                base.weights_mapper,
                base.config.tie_word_embeddings,
                base.family.split_gate_up,
            )
        except CheckpointError as error:
            raise RequestError(str(error), param) from None
