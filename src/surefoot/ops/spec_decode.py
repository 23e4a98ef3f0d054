"""The ops of drafters: a draft model, chains, and those that draft a whole block in one pass."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from surefoot.ops.input_batch import (
    NO_REQUEST,
    NO_SLOT,
    NO_TOKEN,
    InputBatch,
    RequestTable,
    advance,
    count_by_slab,
    slots_of,
)
from surefoot.quantization.weight import Weight

EXCLUDED = -1e30  # The logit of a token that cannot be drafted.


@dataclass(frozen=True)
class ChainLinks:
    """How each layout of a chain drafter follows from the one before."""

    next_positions: Tensor  # [table rows]: of the request's next draft pass
    state_rows: Tensor  # [table rows]: its last token in the layout before, whose hidden state that pass takes
    sources: Tensor  # [tokens]: the row of hidden states that each token takes


@dataclass(frozen=True)
class DraftCursors:
    """For each draft block whose drafts are being chosen."""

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


class SpecDecodeOps(Protocol):
    def append_draft(self, requests: RequestTable, step: InputBatch, sampled: Tensor) -> None:
        """Appends each request's sample as a draft."""
        for _, row, samples in advance(step, sampled):
            if samples and samples[0] != NO_TOKEN:
                requests.tokens[row, requests.num_tokens[row] + requests.num_drafts[row]] = samples[0]
                requests.num_drafts[row] += 1

    def prepare_chain(
        self,
        requests: RequestTable,
        step: InputBatch,
        target: InputBatch | None,
        links: ChainLinks,
        block_size: int,
        slab_rows: int,
    ) -> None:
        """Lays out a chain drafter's tokens. Each joins a position's hidden state with the id at the next position.

        With `target`, they are its context: what the target has computed and kept in its step, unless `step.computed`
        counts that already. Without, each request gets one, with logits, if its newest id follows its next position.
        """
        step.token_ids[:], step.positions[:], step.slots[:] = 0, 0, NO_SLOT
        tokens = step.query_starts[0] = step.logit_starts[0] = 0
        for entry, row in enumerate(step.request_rows.tolist()):
            positions, source = range(0), 0
            if row != NO_REQUEST and target is None:
                position, source = int(links.next_positions[row]), int(links.state_rows[row])
                known = int(requests.num_tokens[row] + requests.num_drafts[row])
                if position + 2 == known < requests.max_len[row] - 1 and position < step.slot_limits[entry]:
                    positions = range(position, position + 1)
                    step.logit_tokens[tokens], step.logit_requests[tokens] = tokens, row
                    step.logit_positions[tokens] = known
            elif row != NO_REQUEST and target is not None and target.request_rows[entry] == row:
                source, end = target.query_starts[entry : entry + 2].tolist()
                if source < end and step.computed[row] < target.computed[row]:
                    positions = range(int(target.positions[source]), int(target.computed[row]))[: end - source]
                if positions:
                    step.computed[row], links.next_positions[row] = positions.stop, positions[-1]
            for offset, position in enumerate(positions):
                # A failed request ends in NO_TOKEN.
                step.token_ids[tokens] = max(0, int(requests.tokens[row, position + 1]))
                step.positions[tokens], links.sources[tokens] = position, source + offset
                step.slots[tokens], links.state_rows[row] = slots_of(requests, row, position, block_size), tokens
                tokens += 1
            step.query_starts[entry + 1], step.logit_starts[entry + 1] = tokens, tokens * (target is None)
        step.live_tokens[0] = tokens
        count_by_slab(step.live_logits, tokens * (target is None), slab_rows)

    def draft_block_conv(
        self, inputs: Tensor, dynamic: Tensor, base: Tensor, draft_block: int, out: Tensor, live: Tensor
    ) -> None:
        """A convolution that is causal within each draft block, of `draft_block` tokens.

        A row's weights are `base` [kernel_size, width] plus its own of `dynamic` [rows, kernel_size * groups].
        """
        kernel_size, width = base.shape
        for row in range(int(live)):
            weights = base + dynamic[row].view(kernel_size, -1).repeat_interleave(
                width * kernel_size // dynamic.shape[1], dim=1
            )
            out[row] = sum(
                weights[back] * inputs[row - back] for back in range(min(kernel_size, row % draft_block + 1))
            )

    def scatter_columns(self, inputs: Tensor, places: Tensor, out: Tensor, live: Tensor) -> None:
        """Puts column i at `places[i]`. The rest get EXCLUDED, as the tokens outside a reduced vocabulary must."""
        out[: int(live)] = EXCLUDED
        out[: int(live), places] = inputs[: int(live)]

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
        for row in range(int(live)):
            candidates = logits[row].argsort(descending=True, stable=True)[:top_k]
            query = predecessors.data[previous[row]].float() * projected[row]
            scores = logits[row, candidates] + successors.data[candidates].float() @ query
            logits[row] = EXCLUDED
            logits[row, candidates] = scores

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
        entries = len(step.request_rows)
        draft_block, num_drafts = len(step.token_ids) // entries, len(blocks.draft_rows) // entries
        step.token_ids[:], step.positions[:], step.slots[:] = 0, 0, NO_SLOT
        count = step.query_starts[0] = 0
        for entry, row in enumerate(step.request_rows.tolist()):
            anchor = int(requests.num_tokens[row]) - 1
            if row != NO_REQUEST:
                requests.num_drafts[row], requests.survival[row] = 0, 0
            if (
                row != NO_REQUEST
                and anchor + 2 < requests.max_len[row]
                and anchor + draft_block <= step.slot_limits[entry]
            ):
                tokens = torch.arange(count * draft_block, (count + 1) * draft_block, dtype=torch.int32)
                step.token_ids[tokens] = mask_token
                step.token_ids[tokens[0]] = blocks.cursors.previous[count] = requests.tokens[row, anchor]
                positions = step.positions[tokens] = tokens - tokens[0] + anchor
                step.slots[tokens] = slots_of(requests, row, positions, block_size)
                blocks.draft_rows[count * num_drafts : (count + 1) * num_drafts] = tokens[-num_drafts:]
                blocks.cursors.request_rows[count], blocks.cursors.positions[count] = row, anchor + 1
                count += 1
            step.query_starts[entry + 1] = count * draft_block
        step.live_tokens[0] = count * draft_block
        count_by_slab(blocks.live_blocks, count, slab_blocks)
        blocks.live_drafts[:] = blocks.live_blocks * num_drafts

    def extend_drafts(
        self,
        requests: RequestTable,
        cursors: DraftCursors,
        sampled: Tensor,
        confidence_logits: Tensor | None,
        live: Tensor,
    ) -> None:
        """Appends each block's sample as a draft, notes its survival, and moves the cursor on."""
        for block, row in enumerate(cursors.request_rows[: int(live)].tolist()):
            if sampled[block] == NO_TOKEN or cursors.positions[block] + 1 >= requests.max_len[row]:
                continue
            requests.tokens[row, cursors.positions[block]] = cursors.previous[block] = sampled[block]
            draft = int(requests.num_drafts[row])
            confidence = 1 if confidence_logits is None else confidence_logits[block].sigmoid().nan_to_num(0)
            requests.survival[row, draft] = confidence * (requests.survival[row, draft - 1] if draft else 1)
            cursors.positions[block] += 1
            requests.num_drafts[row] += 1

    def share_drafts(self, requests: RequestTable, request_rows: Tensor, budget: Tensor) -> None:
        """Keeps the `budget` drafts with the best survival among all these requests."""
        rows = request_rows[request_rows != NO_REQUEST].tolist()
        drafts = [(row, draft) for row in rows for draft in range(int(requests.num_drafts[row]))]
        for row, _ in sorted(drafts, key=lambda place: -float(requests.survival[place]))[int(budget) :]:
            requests.num_drafts[row] -= 1
