"""Launches the kernels of block drafters."""

from torch import Tensor
from triton import next_power_of_2

from surefoot.backends.cuda.kernels import blocks as kernels
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.backends.cuda.request_ops import LIST_BLOCK, MOST_SAMPLES, vocabulary_block
from surefoot.ops.input_batch import InputBatch, RequestTable
from surefoot.ops.spec_decode import DraftBlockLayout, DraftCursors
from surefoot.quantization.weight import Weight


class BlockOps(Launcher):
    def draft_block_conv(
        self, inputs: Tensor, dynamic: Tensor, base: Tensor, block_rows: int, out: Tensor, live: Tensor
    ) -> None:
        require_shape("inputs", inputs, len(out), base.shape[1])
        tensors = {"inputs": inputs, "dynamic": dynamic, "base": base, "out": out, "live": live}
        sizes = {"BLOCK_ROWS": block_rows, "TAPS": len(base), "GROUPS": dynamic.shape[1] // len(base)}
        self._launch_on_rows(kernels.block_conv, out, **tensors, **sizes)

    def soft_cap(self, logits: Tensor, multiplier: float, cap: float, live: Tensor) -> None:
        self._launch_on_rows(
            kernels.soft_cap, logits, logits=logits, multiplier=float(multiplier), live=live, CAP=float(cap)
        )

    def scatter_logits(self, logits: Tensor, token_ids: Tensor, out: Tensor, live: Tensor) -> None:
        require_shape("logits", logits, len(out), len(token_ids))
        self._launch_on_rows(kernels.exclude_all, out, out=out, live=live)
        self._launch_on_rows(kernels.scatter, logits, logits=logits, token_ids=token_ids, out=out, live=live)

    def select_candidates(
        self,
        logits: Tensor,
        projected: Tensor,
        previous: Tensor,
        predecessors: Weight,
        successors: Weight,
        top_k: int,
        live: Tensor,
    ) -> None:
        require_shape("projected", projected, len(logits), successors.inputs)
        self._launch(
            kernels.select,
            (len(logits),),
            logits=logits,
            projected=projected,
            previous=previous,
            predecessors=predecessors.data,
            successors=successors.data,
            workspace=self._room_for(len(logits) * top_k, "A slab of candidates"),
            live=live,
            TOP_K=top_k,
            RANK=successors.inputs,
            PADDED_RANK=next_power_of_2(successors.inputs),
            **vocabulary_block(logits.shape[1]),
        )

    def prepare_draft_blocks(
        self,
        requests: RequestTable,
        step: InputBatch,
        blocks: DraftBlockLayout,
        block_size: int,
        mask_token: int,
        slab_blocks: int,
    ) -> None:
        entries = len(step.request_rows)
        shape = {"BLOCK_ROWS": len(step.token_ids) // entries, "DRAFTS": len(blocks.draft_rows) // entries}
        sizes = {"entries": entries, "padded_tokens": len(step.token_ids), "slabs": len(blocks.live_blocks)}
        groups = (requests, step, blocks)
        self._launch(kernels.measure_blocks, (1,), *groups, **shape, **sizes, slab_blocks=slab_blocks, BLOCK=LIST_BLOCK)
        self._launch(
            kernels.fill_blocks,
            (entries,),
            *groups,
            **shape,
            **_named(blocks.cursors),
            mask_token=mask_token,
            BLOCK_SIZE=block_size,
            BLOCK=MOST_SAMPLES,
            warps=1,
        )

    def extend_drafts(
        self,
        requests: RequestTable,
        cursors: DraftCursors,
        sampled: Tensor,
        confidence_logits: Tensor | None,
        live: Tensor,
    ) -> None:
        tensors = {"sampled": sampled, "confidence_logits": confidence_logits, "live": live}
        self._launch(kernels.extend_drafts, (len(sampled),), requests, **_named(cursors), **tensors, warps=1)

    def share_drafts(self, requests: RequestTable, request_rows: Tensor, budget: Tensor) -> None:
        workspace = self._room_for(len(request_rows) * MOST_SAMPLES, "The list of drafts")
        shared = {"request_rows": request_rows, "workspace": workspace, "MOST_DRAFTS": MOST_SAMPLES}
        self._launch(kernels.list_survival, (len(request_rows),), requests, **shared, warps=1)
        self._launch(kernels.keep_shard, (len(request_rows),), requests, **shared, budget=budget, BLOCK=LIST_BLOCK)


def _named(cursors: DraftCursors) -> dict[str, Tensor]:
    """Two of the cursors' fields have the names of a step's."""
    return {"cursor_rows": cursors.request_rows, "cursor_positions": cursors.positions, "previous": cursors.previous}
