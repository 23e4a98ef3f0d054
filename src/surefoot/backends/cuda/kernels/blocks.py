"""The kernels that only block drafters call."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.ranking import keep_best, ranks_ahead
from surefoot.backends.cuda.kernels.requests import NO_TOKEN, pad_after, place_tokens, store_slab_counts
from surefoot.backends.cuda.kernels.rowwise import overwrite, row_piece, soft_bound
from surefoot.ops import spec_decode as block_ops

EXCLUDED = tl.constexpr(block_ops.EXCLUDED)
_CANDIDATES = tl.constexpr(16)


@triton.jit
def block_conv(
    inputs,
    inputs_stride,
    dynamic,
    dynamic_stride,
    base,
    base_stride,
    out,
    out_stride,
    live,
    BLOCK_ROWS: tl.constexpr,
    TAPS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        within = mask & (columns < tl.where(row % BLOCK_ROWS >= tap, WIDTH, 0))
        weight = tl.load(base + tap * base_stride + columns, mask=within, other=0.0)
        weight += tl.load(
            dynamic + row * dynamic_stride + tap * GROUPS + columns // (WIDTH // GROUPS), mask=within, other=0.0
        )
        total += weight * tl.load(inputs + (row - tap) * inputs_stride + columns, mask=within, other=0.0)
    tl.store(out + row * out_stride + columns, total, mask=mask)


@triton.jit
def soft_cap(logits, logits_stride, multiplier, live, CAP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    values = tl.load(logits + row * logits_stride + columns, mask=mask, other=0.0) * multiplier
    if CAP > 0:
        values = soft_bound(values, CAP)
    overwrite(logits + row * logits_stride + columns, values, mask)


@triton.jit
def exclude_all(out, out_stride, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    tl.store(out + row * out_stride + columns, EXCLUDED, mask=mask)


@triton.jit
def scatter(logits, logits_stride, token_ids, out, out_stride, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns, mask = row_piece(live, WIDTH, BLOCK)
    values = tl.load(logits + row * logits_stride + columns, mask=mask, other=0.0)
    tl.store(out + row * out_stride + tl.load(token_ids + columns, mask=mask, other=0), values, mask=mask)


@triton.jit
def select(
    logits,
    logits_stride,
    projected,
    projected_stride,
    previous,
    predecessors,
    successors,
    workspace,
    live,
    TOP_K: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live):
        return
    scores, candidates = logits + row * logits_stride, workspace.to(tl.pointer_type(tl.int32)) + row * TOP_K
    keep_best(scores, TOP_K, EXCLUDED, VOCAB, BLOCK)
    found = tl.zeros((), tl.int32)
    for offset in range(0, VOCAB, BLOCK):
        ids = offset + tl.arange(0, BLOCK)
        kept = (tl.load(scores + ids, mask=ids < VOCAB, other=EXCLUDED) > EXCLUDED).to(tl.int32)
        tl.store(candidates + found + tl.cumsum(kept, axis=0) - 1, ids, mask=kept == 1)
        found += tl.sum(kept, axis=0)
    tl.debug_barrier()
    lanes = tl.arange(0, PADDED_RANK)
    query = tl.load(
        predecessors + tl.load(previous + row).to(tl.int64) * RANK + lanes, mask=lanes < RANK, other=0.0
    ).to(tl.float32)
    query *= tl.load(projected + row * projected_stride + lanes, mask=lanes < RANK, other=0.0)
    for first in range(0, found, _CANDIDATES):
        places = first + tl.arange(0, _CANDIDATES)
        tokens = tl.load(candidates + places, mask=places < found, other=0).to(tl.int64)
        codes = tl.load(successors + tokens[:, None] * RANK + lanes[None, :], mask=(lanes < RANK)[None, :], other=0.0)
        overwrite(
            scores + tokens,
            tl.load(scores + tokens) + tl.sum(codes.to(tl.float32) * query[None, :], axis=1),
            places < found,
        )


@triton.jit(do_not_specialize=["entries", "padded_tokens", "slabs"])
def measure_blocks(
    request_rows,
    request_rows_stride,
    slot_limits,
    slot_limits_stride,
    entries,
    num_tokens,
    num_tokens_stride,
    max_len,
    query_starts,
    token_ids,
    positions,
    slots,
    live_tokens,
    padded_tokens,
    live_blocks,
    live_drafts,
    slabs,
    slab_blocks,
    BLOCK_ROWS: tl.constexpr,
    DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program: which requests get a block, where it lies, and the padding."""
    total = tl.zeros((), tl.int32)
    tl.store(query_starts, 0)
    for offset in range(0, entries, BLOCK):
        each = offset + tl.arange(0, BLOCK)
        rows = tl.load(request_rows + each * request_rows_stride, mask=each < entries, other=-1)
        real, own = rows >= 0, rows * num_tokens_stride
        anchor = tl.load(num_tokens + own, mask=real, other=1) - 1
        wants_drafts = anchor + 2 < tl.load(max_len + own, mask=real, other=0)
        has_slots = anchor + BLOCK_ROWS <= tl.load(slot_limits + each * slot_limits_stride, mask=real, other=0)
        gets_block = (wants_drafts & has_slots).to(tl.int32)
        tl.store(query_starts + 1 + each, (total + tl.cumsum(gets_block, axis=0)) * BLOCK_ROWS, mask=each < entries)
        total += tl.sum(gets_block, axis=0)
    pad_after(total * BLOCK_ROWS, token_ids, positions, slots, live_tokens, padded_tokens, BLOCK)
    store_slab_counts(live_blocks, slabs, total, slab_blocks, 1, BLOCK)
    store_slab_counts(live_drafts, slabs, total, slab_blocks, DRAFTS, BLOCK)


@triton.jit
def fill_blocks(
    request_rows,
    request_rows_stride,
    tokens,
    tokens_stride,
    block_table,
    block_table_stride,
    survival,
    survival_stride,
    num_tokens,
    num_tokens_stride,
    num_drafts,
    query_starts,
    token_ids,
    positions,
    slots,
    draft_rows,
    cursor_rows,
    cursor_positions,
    previous,
    mask_token,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    entry, each = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(request_rows + entry * request_rows_stride).to(tl.int64)
    if row < 0:
        return
    tl.store(num_drafts + row * num_tokens_stride, 0)
    tl.store(survival + row * survival_stride + each, 0.0, mask=each < DRAFTS)
    start = tl.load(query_starts + entry)
    if start == tl.load(query_starts + entry + 1):
        return
    block, anchor = start // BLOCK_ROWS, tl.load(num_tokens + row * num_tokens_stride) - 1
    newest, blocks = tl.load(tokens + row * tokens_stride + anchor), block_table + row * block_table_stride
    ids = tl.where(each == 0, newest, mask_token)
    place_tokens(token_ids, positions, slots, start + each, ids, anchor + each, blocks, each < BLOCK_ROWS, BLOCK_SIZE)
    tl.store(draft_rows + block * DRAFTS + each, start + BLOCK_ROWS - DRAFTS + each, mask=each < DRAFTS)
    tl.store(cursor_rows + block, row.to(tl.int32))
    tl.store(cursor_positions + block, anchor + 1)
    tl.store(previous + block, newest)


@triton.jit
def extend_drafts(
    cursor_rows,
    cursor_positions,
    previous,
    sampled,
    confidence_logits,
    confidence_logits_stride,
    live,
    tokens,
    tokens_stride,
    survival,
    survival_stride,
    num_drafts,
    num_drafts_stride,
    max_len,
):
    block = tl.program_id(0)
    if block >= tl.load(live):
        return
    row, position, token = (
        tl.load(cursor_rows + block).to(tl.int64),
        tl.load(cursor_positions + block),
        tl.load(sampled + block),
    )
    draft = tl.load(num_drafts + row * num_drafts_stride)
    extends = (token != NO_TOKEN) & (position + 1 < tl.load(max_len + row * num_drafts_stride))
    chance = tl.load(survival + row * survival_stride + draft - 1, mask=draft > 0, other=1.0)
    if confidence_logits is not None:
        chance = chance / (1.0 + tl.exp(-tl.load(confidence_logits + block * confidence_logits_stride)))
    overwrite(cursor_positions + block, position + 1, extends)
    tl.store(num_drafts + row * num_drafts_stride, draft + 1, mask=extends)
    tl.store(tokens + row * tokens_stride + position, token, mask=extends)
    tl.store(previous + block, token, mask=extends)
    tl.store(survival + row * survival_stride + draft, tl.where(chance >= 0, chance, 0.0), mask=extends)


@triton.jit
def list_survival(
    request_rows,
    request_rows_stride,
    survival,
    survival_stride,
    num_drafts,
    num_drafts_stride,
    workspace,
    MOST_DRAFTS: tl.constexpr,
):
    """Each request's survivals in the batch's order, with -1 for a draft that was not made."""
    row, each = tl.load(request_rows + tl.program_id(0) * request_rows_stride).to(tl.int64), tl.arange(0, MOST_DRAFTS)
    made = tl.load(num_drafts + row * num_drafts_stride, mask=row >= 0, other=0)
    listed = tl.load(survival + row * survival_stride + each, mask=each < made, other=-1.0)
    tl.store(workspace + tl.program_id(0) * MOST_DRAFTS + each, listed)


@triton.jit
def keep_shard(
    request_rows,
    request_rows_stride,
    num_drafts,
    num_drafts_stride,
    workspace,
    budget,
    MOST_DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A draft is kept if fewer than the budget rank ahead of it."""
    row = tl.load(request_rows + tl.program_id(0) * request_rows_stride)
    if row < 0:
        return
    places, listed = tl.program_id(0) * MOST_DRAFTS + tl.arange(0, MOST_DRAFTS), tl.num_programs(0) * MOST_DRAFTS
    own, ahead = tl.load(workspace + places), tl.zeros((MOST_DRAFTS,), tl.int32)
    for offset in range(0, listed, BLOCK):
        others = offset + tl.arange(0, BLOCK)
        chances = tl.load(workspace + others, mask=others < listed, other=-1.0)
        ahead += tl.sum(
            ranks_ahead(chances[None, :], others[None, :], own[:, None], places[:, None]).to(tl.int32), axis=1
        )
    tl.store(
        num_drafts + row * num_drafts_stride, tl.sum(((own >= 0) & (ahead < tl.load(budget))).to(tl.int32), axis=0)
    )
