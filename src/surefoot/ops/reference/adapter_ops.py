"""The ops of LoRA adapters."""

from torch import Tensor

from surefoot.ops.input_batch import InputBatch
from surefoot.ops.lora import NO_LORA, LoRARows, LoRAStack
from surefoot.ops.reference.attention_ops import request_spans


class LoRAOps:
    def token_requests(self, step: InputBatch, out: Tensor) -> None:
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
        for row, slot in enumerate(rows.slots[rows.requests[: int(live)]].tolist()):
            for part in range(out.shape[1] * (slot != NO_LORA)):
                index = 0 if chosen is None else int(chosen[row, part])
                matrix = 0 if inputs is None else index
                place = (slot * stack.ranks.shape[1] + matrix, slice(int(stack.ranks[slot, matrix])))
                down, up = stack.down[place].float(), stack.up[place].float()
                shrunk = down[:, index] if inputs is None else down[:, : inputs.shape[2]] @ inputs[row, part]
                out[row, part] += shrunk @ up[:, : out.shape[2]]
