"""The choices that a training run keeps from start to end. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal

Method = Literal["dflash", "dflash2", "dspark"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    method: Method
    num_speculative_tokens: int = 3
    layers: int = 2
    seed: int = 0

    @property
    def block_size(self) -> int:
        """DFlash spends a row on the anchor, where DSpark drafts from that row too."""
        return self.num_speculative_tokens + (self.method != "dspark")

    @property
    def engine_method(self) -> str:
        return "dspark" if self.method == "dspark" else "dflash"
