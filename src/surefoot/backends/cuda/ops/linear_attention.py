"""The kernels that carry state from token to token. Axis 0 of the grid is a request of the step.

A slot is laid out as csrc/ops/linear_attention.h says. A request with a wild row or wild marks gets NaN, and no slot
is touched for it.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.common import overwrite, sigmoid, silu, within
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.ops.input_batch import InputBatch, RequestTable
from surefoot.ops.linear_attention import DeltaGates, State, StateMarks

# Narrow strips, so that one request has enough programs to fill the GPU.
_CONV_STRIP = 64
_DELTA_STRIP = 16
_CONV_TOKENS = 16


@triton.jit
def _stretch(request_rows, request_rows_stride, query_starts, positions, table_rows):
    """The request's row, its first token, the range of its positions, and whether those can be used."""
    entry = tl.program_id(0)
    row, token = tl.load(request_rows + entry * request_rows_stride), tl.load(query_starts + entry)
    count = tl.load(query_starts + entry + 1) - token
    first = tl.load(positions + token, mask=count > 0, other=0)
    known = within(row, table_rows) & (first >= 0)
    return tl.where(known, row, 0).to(tl.int64), token.to(tl.int64), first, first + count, known


@triton.jit(do_not_specialize=["table_rows", "lag"])
def mark_state(
    request_rows,
    request_rows_stride,
    query_starts,
    positions,
    table_rows,
    num_tokens,
    num_tokens_stride,
    held,
    held_stride,
    settled,
    settled_stride,
    lag,
):
    row, _, first, end, known = _stretch(request_rows, request_rows_stride, query_starts, positions, table_rows)
    if known & (first < end):
        before = tl.load(settled + row * settled_stride)
        after = tl.maximum(before, tl.minimum(end, tl.load(num_tokens + row * num_tokens_stride) - lag))
        tl.store(held + row * held_stride, before)
        overwrite(settled + row * settled_stride, after, None)


@triton.jit(do_not_specialize=["table_rows"])
def causal_conv1d(
    inputs,
    inputs_stride,
    weight,
    weight_stride,
    state,
    state_stride,
    request_rows,
    request_rows_stride,
    query_starts,
    positions,
    table_rows,
    out,
    out_stride,
    KERNEL_SIZE: tl.constexpr,
    SILU: tl.constexpr,
    RING: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    STRIP: tl.constexpr,
):
    """Axis 1 is a strip of channels."""
    row, token, first, end, known = _stretch(request_rows, request_rows_stride, query_starts, positions, table_rows)
    channels = (tl.program_id(1) * STRIP + tl.arange(0, STRIP))[None, :]
    real, ring = channels < CHANNELS, state + row * state_stride + channels
    for start in range(first, end, TILE_TOKENS):
        own = (start + tl.arange(0, TILE_TOKENS))[:, None]
        mask = (own < end) & real
        total = tl.zeros((TILE_TOKENS, STRIP), tl.float32) + tl.where(known, 0.0, float("nan"))
        for index in tl.static_range(KERNEL_SIZE):
            seen = own - (KERNEL_SIZE - 1 - index)
            fresh = inputs + (token + seen - first) * inputs_stride + channels
            values = tl.load(fresh, mask=mask & (seen >= first), other=0.0)
            kept = tl.load(ring + seen % RING * CHANNELS, mask=mask & within(seen, first), other=0.0)
            weights = tl.load(weight + index * weight_stride + channels, mask=real, other=0.0)
            total += weights * tl.where(seen >= first, values, kept)
        if SILU:
            total = silu(total)
        tl.store(out + (token + own - first) * out_stride + channels, total, mask=mask)
    if known:
        for start in range(tl.maximum(first, end - RING), end, TILE_TOKENS):
            latest = (start + tl.arange(0, TILE_TOKENS))[:, None]
            written = (latest < end) & real
            rows = tl.load(inputs + (token + latest - first) * inputs_stride + channels, mask=written, other=0.0)
            overwrite(ring + latest % RING * CHANNELS, rows, written)


@triton.jit
def _marks(held, held_stride, settled, settled_stride, row, first, end, known, RING: tl.constexpr):
    before, after = tl.load(held + row * held_stride), tl.load(settled + row * settled_stride)
    known &= (before >= 0) & within(first - before, RING + 1) & within(end - after, RING + 1)
    return tl.where(known, before, first), after, known


@triton.jit
def _unit_vector(pointers, mask):
    values = tl.load(pointers, mask=mask, other=0.0)
    return values / tl.sqrt_rn(tl.sum(values * values, axis=0) + 1e-6)


@triton.jit
def _softplus(values):
    """The quotient makes up for what rounding 1 + small loses, which would be all of a slow decay."""
    small = tl.exp(-tl.abs(values))
    rounded = 1.0 + small
    return tl.where(values > 0, values, 0.0) + tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))


@triton.jit
def _staged_ring(staged, RING: tl.constexpr, UPDATE: tl.constexpr):
    return staged + (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * (RING * UPDATE)


@triton.jit(
    do_not_specialize=[
        *("qkv_stride", "beta_logits_stride", "decay_logits_stride", "out_stride"),
        *("state_stride", "state_slice_stride", "staged", "table_rows"),
    ]
)
def gated_delta_rule(
    qkv,
    qkv_stride,
    beta_logits,
    beta_logits_stride,
    decay_logits,
    decay_logits_stride,
    decay_bias,
    decay_rates,
    decay_bound,
    state,
    state_stride,
    state_slice_stride,
    held,
    held_stride,
    settled,
    settled_stride,
    request_rows,
    request_rows_stride,
    query_starts,
    positions,
    table_rows,
    staged,
    out,
    out_stride,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    UPDATE: tl.constexpr,
    RING: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    DECAY_BLOCK: tl.constexpr,
    STRIP: tl.constexpr,
):
    """Axis 1 is a head, and axis 2 a strip of its matrix's columns, which stays in registers.

    Replayed and new tokens go through one loop, so that they are summed in one order. Other strips may still be
    replaying from the ring, so unsettled updates go to `staged`, and `keep_updates` moves them.
    """
    row, token, first, end, known = _stretch(request_rows, request_rows_stride, query_starts, positions, table_rows)
    if first >= end:
        return
    start, settled_end, known = _marks(held, held_stride, settled, settled_stride, row, first, end, known, RING)
    head = tl.program_id(1)
    key_head = head // (tl.num_programs(1) // KEY_HEADS)
    lanes, decay_lanes = tl.arange(0, KEY_BLOCK), tl.arange(0, DECAY_BLOCK)
    columns = tl.program_id(2) * STRIP + tl.arange(0, STRIP)
    lane_mask, decay_mask, column_mask = lanes < KEY_DIM, decay_lanes < DECAYS, columns < VALUE_DIM
    stored = state + row * state_stride + head * state_slice_stride
    cells, cell_mask = stored + lanes[:, None] * VALUE_DIM + columns[None, :], lane_mask[:, None] & column_mask[None, :]
    matrix = tl.where(start == 0, 0.0, tl.load(cells, mask=cell_mask, other=0.0)) + tl.where(known, 0.0, float("nan"))
    rate, bias = (
        tl.load(decay_rates + head),
        tl.load(decay_bias + head * DECAYS + decay_lanes, mask=decay_mask, other=0.0),
    )

    for position in range(start, end):
        # A replayed token has no inputs in this step. What is read for it is replaced, and it has no output.
        own = token + tl.maximum(position - first, 0)
        heads = qkv + own * qkv_stride
        query = _unit_vector(heads + key_head * KEY_DIM + lanes, lane_mask) * KEY_DIM**-0.5
        key = _unit_vector(heads + (KEY_HEADS + key_head) * KEY_DIM + lanes, lane_mask)
        value = tl.load(heads + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, mask=column_mask, other=0.0)
        logits = tl.load(decay_logits + own * decay_logits_stride + head * DECAYS + decay_lanes, decay_mask, other=0.0)
        if decay_bound is None:
            decays = tl.exp(-rate * _softplus(logits + bias))
        else:
            decays = tl.exp(decay_bound * sigmoid(rate * (logits + bias)))
        beta = sigmoid(tl.load(beta_logits + own * beta_logits_stride + head))
        if RING > 0:
            if position < first:
                kept = stored + KEY_DIM * VALUE_DIM + position % RING * UPDATE
                key = tl.load(kept + lanes, mask=lane_mask, other=0.0)
                value = tl.load(kept + KEY_DIM + columns, mask=column_mask, other=0.0)
                decays = tl.load(kept + KEY_DIM + VALUE_DIM + decay_lanes, mask=decay_mask, other=0.0)
                beta = tl.load(kept + UPDATE - 1)
            elif known & (position >= settled_end):
                update = _staged_ring(staged, RING, UPDATE) + position % RING * UPDATE
                tl.store(update + KEY_DIM + columns, value, mask=column_mask)
                if tl.program_id(2) == 0:
                    tl.store(update + lanes, key, mask=lane_mask)
                    tl.store(update + KEY_DIM + VALUE_DIM + decay_lanes, decays, mask=decay_mask)
                    tl.store(update + UPDATE - 1, beta)
        matrix *= decays[:, None]
        matrix += key[:, None] * ((value - tl.sum(key[:, None] * matrix, axis=0)) * beta)[None, :]
        if position >= first:
            recalled = tl.sum(query[:, None] * matrix, axis=0)
            tl.store(out + own * out_stride + head * VALUE_DIM + columns, recalled, mask=column_mask)
        if known & (position + 1 == settled_end):
            overwrite(cells, matrix, cell_mask)


@triton.jit(do_not_specialize=["table_rows"])
def keep_updates(
    staged,
    state,
    state_stride,
    state_slice_stride,
    held,
    held_stride,
    settled,
    settled_stride,
    request_rows,
    request_rows_stride,
    query_starts,
    positions,
    table_rows,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    UPDATE: tl.constexpr,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Axis 1 is a head."""
    row, _, first, end, known = _stretch(request_rows, request_rows_stride, query_starts, positions, table_rows)
    _, settled_end, known = _marks(held, held_stride, settled, settled_stride, row, first, end, known, RING)
    ring = state + row * state_stride + tl.program_id(1) * state_slice_stride + KEY_DIM * VALUE_DIM
    lanes = tl.arange(0, BLOCK)
    for position in range(tl.where(known, tl.maximum(first, settled_end), end), end):
        cells = position % RING * UPDATE + lanes
        update = tl.load(_staged_ring(staged, RING, UPDATE) + cells, mask=lanes < UPDATE, other=0.0)
        tl.store(ring + cells, update, mask=lanes < UPDATE)


class LinearAttentionOps(Launcher):
    def mark_state(self, requests: RequestTable, step: InputBatch, marks: StateMarks, lag: int) -> None:
        given = {**marks._asdict(), "table_rows": len(marks.held), "lag": lag}
        self._launch(mark_state, (len(step.request_rows),), requests, step, **given, warps=1)

    def causal_conv1d(
        self, inputs: Tensor, weight: Tensor, silu: bool, state: State, step: InputBatch, out: Tensor
    ) -> None:
        channels = inputs.shape[1]
        require_shape("weight", weight, len(weight), channels)
        require_shape("out", out, *inputs.shape)
        ring = state.slots.shape[2] // channels
        if not 0 < len(weight) - 1 <= ring:
            raise ValueError("state must hold the inputs that the convolution reads")
        self._launch(
            causal_conv1d,
            (len(step.request_rows), cdiv(channels, _CONV_STRIP)),
            step,
            inputs=inputs,
            weight=weight,
            state=state.slots,
            table_rows=len(state.slots),
            out=out,
            KERNEL_SIZE=len(weight),
            SILU=silu,
            RING=ring,
            CHANNELS=channels,
            TILE_TOKENS=_CONV_TOKENS,
            STRIP=_CONV_STRIP,
        )

    def gated_delta_rule(
        self, qkv: Tensor, gates: DeltaGates, key_dim: int, state: State, step: InputBatch, out: Tensor
    ) -> None:
        """As many requests at a time as the workspace has room for the updates of their drafts."""
        entries, heads = len(step.request_rows), len(gates.decay_rates)
        value_dim, key_heads = out.shape[1] // heads, (qkv.shape[1] - out.shape[1]) // (2 * key_dim)
        decays = 1 if len(gates.decay_bias) == heads else key_dim
        require_shape("out", out, len(qkv), heads * value_dim)
        require_shape("qkv", qkv, len(out), 2 * key_heads * key_dim + heads * value_dim)
        require_shape("beta_logits", gates.beta_logits, len(qkv), heads)
        require_shape("decay_logits", gates.decay_logits, len(qkv), heads * decays)
        require_shape("decay_bias", gates.decay_bias, heads * decays)
        update = key_dim + value_dim + decays + 1
        ring = (state.slots.shape[2] - key_dim * value_dim) // update
        if ring < 0 or state.slots.shape[1] != heads or len(state.slots) < len(state.marks.held):
            raise ValueError("state must hold a matrix for each head of each request")
        shared = {"state": state.slots, **state.marks._asdict(), "table_rows": len(state.marks.held)}
        shared |= {"KEY_DIM": key_dim, "VALUE_DIM": value_dim, "UPDATE": update, "RING": ring}
        each = heads * ring * update
        shared["staged"] = staged = self._room_for(each, "The state of a request's drafts")
        at_once = len(staged) // max(1, each)
        for first in range(0, entries, at_once):
            count = min(at_once, entries - first)
            shared |= {"request_rows": step.request_rows[first:], "query_starts": step.query_starts[first:]}
            self._launch(
                gated_delta_rule,
                (count, heads, cdiv(value_dim, _DELTA_STRIP)),
                step,
                qkv=qkv,
                **gates._asdict(),
                out=out,
                KEY_HEADS=key_heads,
                DECAYS=decays,
                KEY_BLOCK=next_power_of_2(key_dim),
                DECAY_BLOCK=next_power_of_2(decays),
                STRIP=_DELTA_STRIP,
                warps=1,
                **shared,
            )
            if ring:
                self._launch(keep_updates, (count, heads), step, **shared, BLOCK=next_power_of_2(update))
