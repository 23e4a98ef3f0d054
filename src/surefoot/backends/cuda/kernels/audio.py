"""Moves the embeddings of audio into their cache slots, and from there into a step."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.rowwise import within


@triton.jit(do_not_specialize=["cache_slots"])
def store_audio(embeddings, embeddings_stride, slots, keys, cache_slots, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    if within(slot, cache_slots):
        values = tl.load(embeddings + row * embeddings_stride + columns, mask=columns < WIDTH, other=0.0)
        tl.store(keys + slot * WIDTH + columns, values.to(keys.dtype.element_ty), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["cache_slots", "table_rows", "audio_token"])
def embed_audio(
    keys,
    cache_slots,
    request_rows,
    request_rows_stride,
    query_starts,
    token_ids,
    positions,
    slots,
    audio_ends,
    audio_ends_stride,
    table_rows,
    audio_token,
    out,
    out_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Axis 0 is a request of the step, and axis 1 a piece of its rows."""
    entry, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(request_rows + entry * request_rows_stride)
    begin, end = tl.load(query_starts + entry).to(tl.int64), tl.load(query_starts + entry + 1)
    if (begin >= end) | ~within(row, table_rows):
        return
    before_end = tl.load(audio_ends + row * audio_ends_stride) - tl.load(positions + begin)
    for token in range(begin, tl.minimum(end, begin + before_end)):
        if tl.load(token_ids + token) == audio_token:
            slot = tl.load(slots + token).to(tl.int64)
            known = columns < tl.where(within(slot, cache_slots), WIDTH, 0)
            values = tl.load(keys + slot * WIDTH + columns, mask=known, other=float("nan"))
            tl.store(out + token * out_stride + columns, values.to(tl.float32), mask=columns < WIDTH)
