"""The requests on the device, the layout of a step, and the ops that advance them."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor

NO_REQUEST = -1
NO_SLOT = -1
NO_TOKEN = -1  # Sampled when the logits are not finite.


@dataclass(frozen=True)
class RequestTable:
    """A row for each running request. The device advances it, and the next step is laid out from it."""

    tokens: Tensor  # [rows, max_model_len]: the prompt, the reply so far, then the drafts
    block_table: Tensor  # [rows, blocks]
    num_tokens: Tensor  # [rows], like all that follow unless noted. Drafts are not counted
    num_drafts: Tensor  # A model drafter's
    num_looked_up: Tensor  # The drafts of a lookup, which stand unless a model drafter writes over them
    prompt_len: Tensor
    min_len: Tensor  # No stop id is sampled at a position before this
    max_len: Tensor  # Cut to the length reached when a stop id is sampled
    draft_max_len: Tensor  # What a model drafter is given as `max_len`. With `num_tokens` it makes no draft
    reply_owner: Tensor  # Whose cached replies a lookup may read
    seed_low: Tensor
    seed_high: Tensor
    top_k: Tensor
    num_logprobs: Tensor  # Alternatives; -1 for no logprobs at all
    logprob_flags: Tensor  # `LogprobFlag`s. They do not apply inside the prompt
    logprob_token_ids: Tensor  # [rows, most listed]: the alternatives, if a flag says that they are listed
    temperature: Tensor  # float32, as are the next five
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    num_biases: Tensor
    bias_ids: Tensor  # [rows, most biases]
    bias_values: Tensor  # The same, float32
    num_stops: Tensor
    stop_ids: Tensor  # [rows, most stops]
    bad_words_len: Tensor
    bad_words: Tensor  # [rows, room]: token sequences that a reply must not complete, each backwards and then NO_TOKEN
    survival: Tensor  # [rows, drafts], float32: a block drafter's estimate that each draft will be accepted
    masked: Tensor  # Whether `masks` applies
    masks: Tensor  # [rows, (1 + drafts) * words]: a bit for each allowed token, for each verified position


@dataclass(frozen=True)
class InputBatch:
    """Where each request's tokens lie in a step. The host writes the first three, `prepare_inputs` the rest."""

    request_rows: Tensor  # [requests]; NO_REQUEST for padding
    planned_lens: Tensor  # [requests]: at most this many tokens
    slot_limits: Tensor  # [requests]: positions from here on have no cache block
    computed: Tensor  # [table rows]: positions in this model's cache. It lasts from step to step
    query_starts: Tensor  # [requests + 1]
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]; NO_SLOT for padding
    live_tokens: Tensor  # [1]
    logit_starts: Tensor  # [requests + 1]
    logit_tokens: Tensor  # [logit rows]: the tokens that are sampled from
    logit_requests: Tensor  # [logit rows]: their rows in the table
    logit_positions: Tensor  # [logit rows]: the positions that they predict
    live_logits: Tensor  # [slabs]


class OutcomeColumn(IntEnum):
    """What `accept` writes for each request."""

    FIRST_LOGIT = 0
    EMITTED = 1
    DRAFTED = 2
    ACCEPTED = 3
    LOOKED_UP = 4  # Whether the drafts were a lookup's.


class InputBatchOps(Protocol):
    def prepare_inputs(
        self, requests: RequestTable, step: InputBatch, block_size: int, slab_rows: int, verify: bool
    ) -> None:
        """Lays the step out, padding included.

        Logits are wanted from each request's last token, and with `verify` also from the tokens before its drafts.
        """
        step.token_ids[:], step.positions[:], step.slots[:] = 0, 0, NO_SLOT
        tokens = logits = step.query_starts[0] = step.logit_starts[0] = 0
        for entry, row in enumerate(step.request_rows.tolist()):
            if row != NO_REQUEST:
                settled = int(requests.num_tokens[row])
                known = settled + int(requests.num_drafts[row] or requests.num_looked_up[row] * verify)
                begin = step.computed[row] = min(int(step.computed[row]), known - 1)
                limits = (begin + step.planned_lens[entry], step.slot_limits[entry], requests.max_len[row] - 1)
                for position in range(begin, min(known, *map(int, limits))):
                    step.token_ids[tokens] = requests.tokens[row, position]
                    step.positions[tokens] = position
                    step.slots[tokens] = slots_of(requests, row, position, block_size)
                    if position + 1 >= (settled if verify else known):
                        step.logit_tokens[logits], step.logit_requests[logits] = tokens, row
                        step.logit_positions[logits] = position + 1
                        logits += 1
                    tokens += 1
            step.query_starts[entry + 1], step.logit_starts[entry + 1] = tokens, logits
        step.live_tokens[0] = tokens
        count_by_slab(step.live_logits, logits, slab_rows)

    def accept(self, requests: RequestTable, step: InputBatch, sampled: Tensor, outcomes: Tensor) -> None:
        """Appends each request's samples, going on to the next only while they equal its drafts."""
        for entry, row, samples in advance(step, sampled):
            length = int(requests.num_tokens[row])
            drafts = requests.tokens[row, length : length + len(samples) - 1].tolist() if samples else []
            stops = {NO_TOKEN, *requests.stop_ids[row, : requests.num_stops[row]].tolist()}
            emitted, accepted, looked_up = 0, 0, int(bool(drafts) and requests.num_drafts[row] == 0)
            for token, draft in zip(samples, [*drafts, None], strict=False):
                requests.tokens[row, length + emitted] = token
                emitted += 1
                accepted += token == draft
                if token in stops:
                    requests.max_len[row] = length + emitted
                if token != draft or length + emitted >= requests.max_len[row]:
                    break
            if emitted:
                requests.num_tokens[row] = length + emitted
                requests.num_drafts[row] = requests.num_looked_up[row] = 0
                step.computed[row] = length + emitted - 1
            outcomes[entry] = torch.tensor([int(step.logit_starts[entry]), emitted, len(drafts), accepted, looked_up])


def slots_of(requests: RequestTable, row: int, positions: int | Tensor, block_size: int) -> Tensor:
    return requests.block_table[row, positions // block_size] * block_size + positions % block_size


def count_by_slab(live: Tensor, count: int, slab_size: int) -> None:
    """Spreads `count` live rows over slabs of `slab_size`, from the first on."""
    live[:] = (count - slab_size * torch.arange(len(live))).clamp(0, slab_size)


def request_spans(step: InputBatch) -> Iterator[tuple[int, range]]:
    """The row and the tokens of each request that has any."""
    starts = step.query_starts.tolist()
    for row, start, end in zip(step.request_rows.tolist(), starts, starts[1:], strict=False):
        if start < end:
            yield row, range(start, end)


def advance(step: InputBatch, sampled: Tensor) -> Iterator[tuple[int, int, list[int]]]:
    """Counts each request's tokens as computed, and yields its entry, row and samples."""
    for entry, row in enumerate(step.request_rows.tolist()):
        if row != NO_REQUEST:
            step.computed[row] += step.query_starts[entry + 1] - step.query_starts[entry]
            yield entry, row, sampled[step.logit_starts[entry] : step.logit_starts[entry + 1]].tolist()
