"""The ops of block drafters."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from surefoot.ops.input_batch import InputBatch, RequestTable
from surefoot.quantization.weight import Weight

EXCLUDED = -1e30  # The logit of a token that cannot be drafted.


@dataclass(frozen=True)
class DraftCursors:
    """For each block whose drafts are being chosen."""

    request_rows: Tensor
    positions: Tensor  # Of the next draft
    previous: Tensor  # The token before it

    def __getitem__(self, blocks: slice) -> "DraftCursors":
        return DraftCursors(self.request_rows[blocks], self.positions[blocks], self.previous[blocks])


@dataclass(frozen=True)
class DraftBlockLayout:
    """Where the drafts of a block drafter's pass come from. The live blocks come first."""

    cursors: DraftCursors  # [requests]
    draft_rows: Tensor  # [requests * drafts]: the token of the pass that predicts each draft
    live_blocks: Tensor  # [slabs]
    live_drafts: Tensor  # [slabs]


class BlockOps(Protocol):
    def draft_block_conv(
        self, inputs: Tensor, dynamic: Tensor, base: Tensor, block_rows: int, out: Tensor, live: Tensor
    ) -> None:
        """Causal within each block. A tap's weight is `base` [taps, width] plus `dynamic` [rows, taps * groups]."""

    def soft_cap(self, logits: Tensor, multiplier: float, cap: float, live: Tensor) -> None:
        """Multiplies in place, and then bounds by cap * tanh(x / cap) unless `cap` is 0."""

    def scatter_logits(self, logits: Tensor, token_ids: Tensor, out: Tensor, live: Tensor) -> None:
        """Puts the logits of a reduced vocabulary at their ids, and excludes the other tokens."""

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
        """Excludes all but the best `top_k`, and adds to those the score of following the previous token."""

    def prepare_draft_blocks(
        self,
        requests: RequestTable,
        step: InputBatch,
        blocks: DraftBlockLayout,
        block_size: int,
        mask_token: int,
        slab_blocks: int,
    ) -> None:
        """Lays out the newest token and masks, for each request that has room for a draft and slots for a block."""

    def extend_drafts(
        self,
        requests: RequestTable,
        cursors: DraftCursors,
        sampled: Tensor,
        confidence_logits: Tensor | None,
        live: Tensor,
    ) -> None:
        """Appends each block's sample as a draft, notes its survival, and moves the cursor on."""

    def share_drafts(self, requests: RequestTable, request_rows: Tensor, budget: Tensor) -> None:
        """Keeps the `budget` drafts with the best survival among all these requests."""
