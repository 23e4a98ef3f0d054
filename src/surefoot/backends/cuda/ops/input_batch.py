"""The kernels that lay a step out and advance its requests. All the table's scalar columns share one stride."""

import triton
import triton.language as tl
from torch import Tensor

from surefoot.backends.cuda.common import overwrite
from surefoot.backends.cuda.launch import Launcher
from surefoot.ops import input_batch
from surefoot.ops.input_batch import InputBatch, RequestTable

NO_SLOT = tl.constexpr(input_batch.NO_SLOT)
NO_TOKEN = tl.constexpr(input_batch.NO_TOKEN)
LIST_BLOCK = 256
MOST_SAMPLES = 32  # For one request in one step: its drafts, and one more.


@triton.jit
def place_tokens(token_ids, positions, slots, places, ids, own_positions, blocks, mask, BLOCK_SIZE: tl.constexpr):
    tl.store(token_ids + places, ids, mask=mask)
    tl.store(positions + places, own_positions, mask=mask)
    block = tl.load(blocks + own_positions // BLOCK_SIZE, mask=mask, other=0)
    tl.store(slots + places, block * BLOCK_SIZE + own_positions % BLOCK_SIZE, mask=mask)


@triton.jit
def pad_after(live, token_ids, positions, slots, live_tokens, padded_tokens, BLOCK: tl.constexpr):
    tl.store(live_tokens, live)
    for offset in range(live, padded_tokens, BLOCK):
        places = offset + tl.arange(0, BLOCK)
        tl.store(token_ids + places, 0, mask=places < padded_tokens)
        tl.store(positions + places, 0, mask=places < padded_tokens)
        tl.store(slots + places, NO_SLOT, mask=places < padded_tokens)


@triton.jit
def store_slab_counts(counts, slabs, total, slab_size, scale, BLOCK: tl.constexpr):
    for offset in range(0, slabs, BLOCK):
        each = offset + tl.arange(0, BLOCK)
        tl.store(
            counts + each, tl.minimum(tl.maximum(total - each * slab_size, 0), slab_size) * scale, mask=each < slabs
        )


@triton.jit(do_not_specialize=["entries", "padded_tokens", "slabs"])
def measure_step(
    request_rows,
    request_rows_stride,
    planned_lens,
    planned_lens_stride,
    slot_limits,
    slot_limits_stride,
    entries,
    computed,
    num_tokens,
    num_tokens_stride,
    num_drafts,
    num_looked_up,
    max_len,
    query_starts,
    logit_starts,
    token_ids,
    positions,
    slots,
    live_tokens,
    padded_tokens,
    live_logits,
    slabs,
    slab_rows,
    VERIFY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program: each request's lengths, their running sums, and the padding."""
    total_tokens, total_logits = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    tl.store(query_starts, 0)
    tl.store(logit_starts, 0)
    for offset in range(0, entries, BLOCK):
        each = offset + tl.arange(0, BLOCK)
        rows = tl.load(request_rows + each * request_rows_stride, mask=each < entries, other=-1)
        real, own = rows >= 0, rows * num_tokens_stride
        settled = tl.load(num_tokens + own, mask=real, other=1)
        drafts = tl.load(num_drafts + own, mask=real, other=0)
        if VERIFY:
            drafts += tl.load(num_looked_up + own, mask=real & (drafts == 0), other=0)
        known = settled + drafts
        begin = tl.minimum(tl.load(computed + rows, mask=real, other=0), known - 1)
        overwrite(computed + rows, begin, real)
        end = tl.minimum(known, begin + tl.load(planned_lens + each * planned_lens_stride, mask=real, other=0))
        end = tl.minimum(end, tl.load(slot_limits + each * slot_limits_stride, mask=real, other=0))
        end = tl.minimum(end, tl.load(max_len + own, mask=real, other=0) - 1)
        lengths = tl.maximum(end - begin, 0)
        logits = tl.maximum(end - tl.maximum(begin, (settled if VERIFY else known) - 1), 0)
        tl.store(query_starts + 1 + each, total_tokens + tl.cumsum(lengths, axis=0), mask=each < entries)
        tl.store(logit_starts + 1 + each, total_logits + tl.cumsum(logits, axis=0), mask=each < entries)
        total_tokens += tl.sum(lengths, axis=0)
        total_logits += tl.sum(logits, axis=0)
    pad_after(total_tokens, token_ids, positions, slots, live_tokens, padded_tokens, BLOCK)
    store_slab_counts(live_logits, slabs, total_logits, slab_rows, 1, BLOCK)


@triton.jit
def fill_step(
    request_rows,
    request_rows_stride,
    computed,
    tokens,
    tokens_stride,
    block_table,
    block_table_stride,
    query_starts,
    logit_starts,
    token_ids,
    positions,
    slots,
    logit_tokens,
    logit_requests,
    logit_positions,
    BLOCK_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    entry = tl.program_id(0)
    start, end = tl.load(query_starts + entry), tl.load(query_starts + entry + 1)
    if start == end:
        return
    row = tl.load(request_rows + entry * request_rows_stride)
    begin, history = tl.load(computed + row), tokens + row.to(tl.int64) * tokens_stride
    first_logit, end_logit = tl.load(logit_starts + entry), tl.load(logit_starts + entry + 1)
    for offset in range(start, end, BLOCK):
        places = offset + tl.arange(0, BLOCK)
        own_positions = begin + places - start
        ids = tl.load(history + own_positions, mask=places < end, other=0)
        blocks = block_table + row.to(tl.int64) * block_table_stride
        place_tokens(token_ids, positions, slots, places, ids, own_positions, blocks, places < end, BLOCK_SIZE)
        # The sampled tokens are a request's last.
        logits = end_logit - (end - places)
        is_sampled = (places < end) & (logits >= first_logit)
        tl.store(logit_tokens + logits, places, mask=is_sampled)
        tl.store(logit_requests + logits, row, mask=is_sampled)
        tl.store(logit_positions + logits, own_positions + 1, mask=is_sampled)


@triton.jit
def advance(request_rows, request_rows_stride, computed, query_starts, logit_starts):
    """This program's row, its computed length after the step, its first logit row, and how many it has."""
    entry = tl.program_id(0)
    row, first = tl.load(request_rows + entry * request_rows_stride).to(tl.int64), tl.load(logit_starts + entry)
    advanced = (
        tl.load(computed + row, mask=row >= 0, other=0)
        + tl.load(query_starts + entry + 1)
        - tl.load(query_starts + entry)
    )
    return row, advanced, first, tl.load(logit_starts + entry + 1) - first


@triton.jit
def accept(
    request_rows,
    request_rows_stride,
    computed,
    query_starts,
    logit_starts,
    sampled,
    outcomes,
    outcomes_stride,
    tokens,
    tokens_stride,
    stop_ids,
    stop_ids_stride,
    num_tokens,
    num_tokens_stride,
    num_drafts,
    num_looked_up,
    num_stops,
    max_len,
    MOST_SAMPLES: tl.constexpr,
):
    row, advanced, first, count = advance(request_rows, request_rows_stride, computed, query_starts, logit_starts)
    if row < 0:
        return
    own, each = row * num_tokens_stride, tl.arange(0, MOST_SAMPLES)
    length, limit = tl.load(num_tokens + own), tl.load(max_len + own)
    looked_up = (count > 1) & (tl.load(num_drafts + own) == 0)
    history = tokens + row * tokens_stride + length + each
    samples = tl.load(sampled + first + each, mask=each < count, other=0)
    matches = (each < count - 1) & (samples == tl.load(history, mask=each < count - 1, other=0))
    stops = samples == NO_TOKEN
    for stop in range(tl.load(num_stops + own)):
        stops |= samples == tl.load(stop_ids + row * stop_ids_stride + stop)
    ends = stops | ~matches | (length + each + 1 >= limit)
    emitted = tl.minimum(count, 1 + tl.min(tl.where(ends, each, MOST_SAMPLES), axis=0))
    stopped = tl.max((stops & (each < emitted)).to(tl.int32), axis=0) > 0
    overwrite(history, samples, each < emitted)
    tl.store(computed + row, tl.where(emitted > 0, length + emitted - 1, advanced))
    tl.store(num_tokens + own, length + emitted)
    tl.store(num_drafts + own, 0, mask=emitted > 0)
    tl.store(num_looked_up + own, 0, mask=emitted > 0)
    tl.store(max_len + own, length + emitted, mask=stopped)
    outcome = outcomes + tl.program_id(0) * outcomes_stride
    tl.store(outcome, first)
    tl.store(outcome + 1, emitted)
    tl.store(outcome + 2, tl.maximum(count - 1, 0))
    tl.store(outcome + 3, tl.sum((matches & (each < emitted)).to(tl.int32), axis=0))
    tl.store(outcome + 4, looked_up.to(tl.int32))


class InputBatchOps(Launcher):
    def prepare_inputs(
        self, requests: RequestTable, step: InputBatch, block_size: int, slab_rows: int, verify: bool
    ) -> None:
        entries = len(step.request_rows)
        sizes = {"entries": entries, "padded_tokens": len(step.token_ids), "slabs": len(step.live_logits)}
        self._launch(measure_step, (1,), requests, step, **sizes, slab_rows=slab_rows, VERIFY=verify, BLOCK=LIST_BLOCK)
        self._launch(fill_step, (entries,), requests, step, BLOCK_SIZE=block_size, BLOCK=LIST_BLOCK)

    def accept(self, requests: RequestTable, step: InputBatch, sampled: Tensor, outcomes: Tensor) -> None:
        grid = (len(step.request_rows),)
        self._launch(
            accept, grid, requests, step, sampled=sampled, outcomes=outcomes, MOST_SAMPLES=MOST_SAMPLES, warps=1
        )
