"""Launches the kernels of LoRA adapters."""

from torch import Tensor
from triton import cdiv

from surefoot.backends.cuda.kernels import lora
from surefoot.backends.cuda.launch import Launcher
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.lora import LoRARows, LoRAStack

_BLOCK = 512


class LoRAOps(Launcher):
    def token_requests(self, step: InputBatch, out: Tensor) -> None:
        self._launch(lora.token_requests, (len(step.request_rows),), step, out=out, BLOCK=_BLOCK)

    def lora(
        self,
        inputs: Tensor | None,
        stack: LoRAStack,
        rows: LoRARows,
        chosen: Tensor | None,
        out: Tensor,
        live: Tensor,
    ) -> None:
        (_, parts, outputs), (_, max_rank, padded_inputs) = out.shape, stack.down.shape
        shared = {
            **rows._asdict(),
            "shrunk": self._room_for(len(out) * parts * max_rank, "An adapter's rank"),
            **{"chosen": chosen, "live": live, "BLOCK": _BLOCK},
            **{"PARTS": parts, "MATRICES": stack.ranks.shape[1], "MAX_RANK": max_rank},
        }
        self._launch(
            lora.shrink,
            (len(out) * parts, max_rank),
            stack,
            inputs=inputs,
            input_part_step=0 if inputs is None else inputs.stride(1),
            INPUTS=0 if inputs is None else inputs.shape[2],
            PADDED_INPUTS=padded_inputs,
            **shared,
        )
        self._launch(
            lora.expand,
            (len(out) * parts, cdiv(outputs, _BLOCK)),
            stack,
            out=out,
            out_part_step=out.stride(1),
            OUTPUTS=outputs,
            PADDED_OUTPUTS=stack.up.shape[2],
            **shared,
        )
