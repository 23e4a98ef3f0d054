"""Launches the kernels that read and advance the request table."""

from torch import Tensor
from triton import next_power_of_2

from surefoot.backends.cuda.kernels import requests as kernels
from surefoot.backends.cuda.kernels.sample import sample
from surefoot.backends.cuda.launch import Launcher
from surefoot.ops.input_batch import InputBatch, RequestTable, Samples

LIST_BLOCK = 256
MOST_SAMPLES = 32  # For one request in one step: its drafts, and one more.


def vocabulary_block(size: int) -> dict[str, int]:
    """How one program goes over a row of logits."""
    block = min(4096, max(64, next_power_of_2(size)))
    return {"VOCAB": size, "BLOCK": block, "warps": 16 if block == 4096 else 4}


class RequestOps(Launcher):
    def prepare_inputs(
        self, requests: RequestTable, step: InputBatch, block_size: int, slab_rows: int, verify: bool
    ) -> None:
        entries = len(step.request_rows)
        sizes = {"entries": entries, "padded_tokens": len(step.token_ids), "slabs": len(step.live_logits)}
        self._launch(
            kernels.measure_step, (1,), requests, step, **sizes, slab_rows=slab_rows, VERIFY=verify, BLOCK=LIST_BLOCK
        )
        self._launch(kernels.fill_step, (entries,), requests, step, BLOCK_SIZE=block_size, BLOCK=LIST_BLOCK)

    def sample(
        self,
        logits: Tensor,
        requests: RequestTable,
        logit_requests: Tensor,
        logit_positions: Tensor,
        samples: Samples,
        live: Tensor,
    ) -> None:
        reports = samples.logprobs.shape[1] > 0
        self._launch(
            sample,
            (len(logits),),
            requests,
            logits=logits,
            logit_requests=logit_requests,
            logit_positions=logit_positions,
            live=live,
            workspace=self._room_for(2 * logits.numel(), "A slab of logits"),
            sampled=samples.token_ids,
            logprobs=samples.logprobs if reports else None,
            logprob_ids=samples.logprob_ids if reports else None,
            **vocabulary_block(logits.shape[1]),
        )

    def accept(self, requests: RequestTable, step: InputBatch, sampled: Tensor, outcomes: Tensor) -> None:
        grid = (len(step.request_rows),)
        self._launch(
            kernels.accept, grid, requests, step, sampled=sampled, outcomes=outcomes, MOST_SAMPLES=MOST_SAMPLES, warps=1
        )

    def append_draft(self, requests: RequestTable, step: InputBatch, sampled: Tensor) -> None:
        self._launch(kernels.append_draft, (len(step.request_rows),), requests, step, sampled=sampled, warps=1)

    def ngram(self, requests: RequestTable, request_rows: Tensor, shortest: int, longest: int, num_drafts: int) -> None:
        lengths = {"SHORTEST": shortest, "LONGEST": longest, "DRAFTS": num_drafts}
        self._launch(
            kernels.ngram, (len(request_rows),), requests, request_rows=request_rows, **lengths, BLOCK=4 * LIST_BLOCK
        )
