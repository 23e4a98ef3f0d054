"""LoRA: adds to each row the update of its request's adapter."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from surefoot.ops.input_batch import InputBatch, request_spans

NO_LORA = -1


@dataclass(frozen=True)
class LoRAStack:
    """A matmul's LoRA factors, for each slot and then each of its matrices. Widths are rounded up to 16."""

    lora_a: Tensor  # [slots * matrices, max_lora_rank, inputs], in the model's dtype
    lora_b: Tensor  # [slots * matrices, max_lora_rank, outputs]
    lora_ranks: Tensor  # [slots, matrices]; 0 where an adapter leaves the matrix alone


class LoRARows(NamedTuple):
    requests: Tensor  # [rows of the activations]: their rows in the request table
    slots: Tensor  # [rows of the table]: their adapters' slots, or NO_LORA


class LoRAOps(Protocol):
    def token_requests(self, step: InputBatch, out: Tensor) -> None:
        """Writes each live token's row in the request table."""
        for row, tokens in request_spans(step):
            out[tokens.start : tokens.stop] = row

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
        for row, slot in enumerate(rows.slots[rows.requests[: int(live)]].tolist()):
            for part in range(out.shape[1] * (slot != NO_LORA)):
                index = 0 if chosen is None else int(chosen[row, part])
                matrix = 0 if inputs is None else index
                place = (slot * stack.lora_ranks.shape[1] + matrix, slice(int(stack.lora_ranks[slot, matrix])))
                lora_a, lora_b = stack.lora_a[place].float(), stack.lora_b[place].float()
                shrunk = lora_a[:, index] if inputs is None else lora_a[:, : inputs.shape[2]] @ inputs[row, part]
                out[row, part] += shrunk @ lora_b[:, : out.shape[2]]
