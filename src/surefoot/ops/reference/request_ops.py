"""The ops that lay a step out and advance its requests."""

from collections.abc import Iterator

import torch
from torch import Tensor

from surefoot.ops.input_batch import NO_REQUEST, NO_SLOT, NO_TOKEN, InputBatch, RequestTable


class RequestOps:
    def prepare_inputs(
        self, requests: RequestTable, step: InputBatch, block_size: int, slab_rows: int, verify: bool
    ) -> None:
        step.token_ids[:], step.positions[:], step.slots[:] = 0, 0, NO_SLOT
        tokens = logits = step.query_starts[0] = step.logit_starts[0] = 0
        for entry, row in enumerate(step.request_rows.tolist()):
            if row != NO_REQUEST:
                settled = int(requests.num_tokens[row])
                known = settled + int(requests.num_drafts[row])
                begin = step.computed[row] = min(int(step.computed[row]), known - 1)
                limits = (begin + step.planned_lens[entry], step.slot_limits[entry], requests.max_len[row] - 1)
                for position in range(begin, min(known, *map(int, limits))):
                    step.token_ids[tokens] = requests.tokens[row, position]
                    step.positions[tokens] = position
                    block = requests.block_table[row, position // block_size]
                    step.slots[tokens] = block * block_size + position % block_size
                    if position + 1 >= (settled if verify else known):
                        step.logit_tokens[logits], step.logit_requests[logits] = tokens, row
                        step.logit_positions[logits] = position + 1
                        logits += 1
                    tokens += 1
            step.query_starts[entry + 1], step.logit_starts[entry + 1] = tokens, logits
        step.live_tokens[0] = tokens
        step.live_logits[:] = (logits - slab_rows * torch.arange(len(step.live_logits))).clamp(0, slab_rows)

    def accept(self, requests: RequestTable, step: InputBatch, sampled: Tensor, outcomes: Tensor) -> None:
        for entry, row, samples in _advance(step, sampled):
            length = int(requests.num_tokens[row])
            drafts = requests.tokens[row, length : length + len(samples) - 1].tolist() if samples else []
            stops = {NO_TOKEN, *requests.stop_ids[row, : requests.num_stops[row]].tolist()}
            emitted = accepted = 0
            for token, draft in zip(samples, [*drafts, None], strict=False):
                requests.tokens[row, length + emitted] = token
                emitted += 1
                accepted += token == draft
                if token in stops:
                    requests.max_len[row] = length + emitted
                if token != draft or length + emitted >= requests.max_len[row]:
                    break
            if emitted:
                requests.num_tokens[row], requests.num_drafts[row] = length + emitted, 0
                step.computed[row] = length + emitted - 1
            outcomes[entry] = torch.tensor([int(step.logit_starts[entry]), emitted, len(drafts), accepted])

    def append_draft(self, requests: RequestTable, step: InputBatch, sampled: Tensor) -> None:
        for _, row, samples in _advance(step, sampled):
            if samples and samples[0] != NO_TOKEN:
                requests.tokens[row, requests.num_tokens[row] + requests.num_drafts[row]] = samples[0]
                requests.num_drafts[row] += 1

    def ngram(self, requests: RequestTable, request_rows: Tensor, shortest: int, longest: int, num_drafts: int) -> None:
        for row in request_rows[request_rows != NO_REQUEST].tolist():
            history = requests.tokens[row, : requests.num_tokens[row]].tolist()
            ends = (
                (end, size)
                for size in range(longest, shortest - 1, -1)
                for end in range(len(history) - 1, size - 1, -1)
                if history[end - size : end] == history[-size:]
            )
            source, matched = next(ends, (0, 0))
            earned = num_drafts if matched == longest else min(num_drafts, 1 + matched)
            count = min(earned, int(requests.max_len[row]) - len(history)) if source else 0
            for index in range(count):
                requests.tokens[row, len(history) + index] = requests.tokens[row, source + index]
            requests.num_drafts[row] = count


def _advance(step: InputBatch, sampled: Tensor) -> Iterator[tuple[int, int, list[int]]]:
    """Counts each request's tokens as computed, and yields its entry, row and samples."""
    for entry, row in enumerate(step.request_rows.tolist()):
        if row != NO_REQUEST:
            step.computed[row] += step.query_starts[entry + 1] - step.query_starts[entry]
            yield entry, row, sampled[step.logit_starts[entry] : step.logit_starts[entry + 1]].tolist()
