"""The ops of block drafters."""

import torch
from torch import Tensor

from surefoot.ops.input_batch import NO_REQUEST, NO_SLOT, NO_TOKEN, InputBatch, RequestTable
from surefoot.ops.spec_decode import EXCLUDED, DraftBlockLayout, DraftCursors
from surefoot.quantization.weight import Weight


class BlockOps:
    def draft_block_conv(
        self, inputs: Tensor, dynamic: Tensor, base: Tensor, block_rows: int, out: Tensor, live: Tensor
    ) -> None:
        taps, width = base.shape
        for row in range(int(live)):
            weights = base + dynamic[row].view(taps, -1).repeat_interleave(width * taps // dynamic.shape[1], dim=1)
            out[row] = sum(weights[tap] * inputs[row - tap] for tap in range(min(taps, row % block_rows + 1)))

    def soft_cap(self, logits: Tensor, multiplier: float, cap: float, live: Tensor) -> None:
        scaled = logits[: int(live)] * multiplier
        logits[: int(live)] = cap * (scaled / cap).tanh() if cap else scaled

    def scatter_logits(self, logits: Tensor, token_ids: Tensor, out: Tensor, live: Tensor) -> None:
        out[: int(live)] = EXCLUDED
        out[: int(live), token_ids] = logits[: int(live)]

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
        entries = len(step.request_rows)
        block_rows, num_drafts = len(step.token_ids) // entries, len(blocks.draft_rows) // entries
        step.token_ids[:], step.positions[:], step.slots[:] = 0, 0, NO_SLOT
        count = step.query_starts[0] = 0
        for entry, row in enumerate(step.request_rows.tolist()):
            anchor = int(requests.num_tokens[row]) - 1
            if row != NO_REQUEST:
                requests.num_drafts[row], requests.survival[row] = 0, 0
            if (
                row != NO_REQUEST
                and anchor + 2 < requests.max_len[row]
                and anchor + block_rows <= step.slot_limits[entry]
            ):
                tokens = torch.arange(count * block_rows, (count + 1) * block_rows, dtype=torch.int32)
                step.token_ids[tokens] = mask_token
                step.token_ids[tokens[0]] = blocks.cursors.previous[count] = requests.tokens[row, anchor]
                positions = step.positions[tokens] = tokens - tokens[0] + anchor
                step.slots[tokens] = (
                    requests.block_table[row, positions // block_size] * block_size + positions % block_size
                )
                blocks.draft_rows[count * num_drafts : (count + 1) * num_drafts] = tokens[-num_drafts:]
                blocks.cursors.request_rows[count], blocks.cursors.positions[count] = row, anchor + 1
                count += 1
            step.query_starts[entry + 1] = count * block_rows
        step.live_tokens[0] = count * block_rows
        blocks.live_blocks[:] = (count - slab_blocks * torch.arange(len(blocks.live_blocks))).clamp(0, slab_blocks)
        blocks.live_drafts[:] = blocks.live_blocks * num_drafts

    def extend_drafts(
        self,
        requests: RequestTable,
        cursors: DraftCursors,
        sampled: Tensor,
        confidence_logits: Tensor | None,
        live: Tensor,
    ) -> None:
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
        rows = request_rows[request_rows != NO_REQUEST].tolist()
        drafts = [(row, draft) for row in rows for draft in range(int(requests.num_drafts[row]))]
        for row, _ in sorted(drafts, key=lambda place: -float(requests.survival[place]))[int(budget) :]:
            requests.num_drafts[row] -= 1
