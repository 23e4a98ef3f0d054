"""The ops of LoRA adapters."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from surefoot.ops.input_batch import InputBatch

NO_LORA = -1


@dataclass(frozen=True)
class LoRAStack:
    """A matmul's LoRA factors, for each slot and then each of its matrices. Widths are rounded up to 16."""

    down: Tensor  # [slots * matrices, most ranks, inputs], in the model's dtype
    up: Tensor  # [slots * matrices, most ranks, outputs]
    ranks: Tensor  # [slots, matrices]; 0 where an adapter leaves the matrix alone


class LoRARows(NamedTuple):
    requests: Tensor  # [rows of the activations]: their rows in the request table
    slots: Tensor  # [rows of the table]: their adapters' slots, or NO_ADAPTER


class LoRAOps(Protocol):
    def token_requests(self, step: InputBatch, out: Tensor) -> None:
        """Writes each live token's row in the request table."""

    def lora(
        self,
        inputs: Tensor | None,
        stack: LoRAStack,
        rows: LoRARows,
        chosen: Tensor | None,
        out: Tensor,
        live: Tensor,
    ) -> None:
        """Adds the update of each row's adapter to what `grouped_gemm` gave. Other rows are not touched.

        Without `chosen` there is one matrix. Without `inputs`, `chosen` has token ids, for which an input is one-hot.
        """
