"""The kernels of drafts with no model. A request's matches lie in the lanes of its program, its own first."""

import triton
import triton.language as tl
from torch import Tensor

from surefoot.backends.cuda.launch import Launcher
from surefoot.backends.cuda.ops.input_batch import LIST_BLOCK, NO_TOKEN
from surefoot.ops import lookup as reference
from surefoot.ops.input_batch import InputBatch, RequestTable
from surefoot.ops.lookup import ReplyCache

CERTAIN = tl.constexpr(reference.CERTAIN)
NO_OWNER = tl.constexpr(reference.NO_OWNER)
OWN_MATCHES = tl.constexpr(reference.OWN_MATCHES)
WAYS = tl.constexpr(reference.WAYS)
SHORT_KEY, LONG_KEY = map(tl.constexpr, reference.KEY_LENS)
_LANES = tl.constexpr(reference.OWN_MATCHES + len(reference.KEY_LENS) * reference.WAYS)
_SCAN_ROWS = tl.constexpr(32)


@triton.jit
def _bucket(text, ends, key_lens, mask, owner, BUCKETS: tl.constexpr):
    value = tl.zeros(ends.shape, tl.int64) + owner
    for index in tl.static_range(LONG_KEY):
        in_key = mask & (index < key_lens)
        token = tl.load(text + ends - key_lens + index, mask=in_key, other=0)
        value = tl.where(in_key, (value * 1000003 + token) % 0x7FFFFFFF, value)
    return value % BUCKETS * WAYS


@triton.jit
def _match_lens(text, ends, matching, history, length, LONGEST: tl.constexpr):
    matched = tl.zeros(ends.shape, tl.int32)
    for back in range(1, tl.minimum(length, LONGEST) + 1):
        matching &= ends >= back
        matching &= tl.load(text + ends - back, mask=matching, other=0) == tl.load(history + length - back)
        matched += matching.to(tl.int32)
    return matched


@triton.jit
def _own_matches(history, length, LONGEST: tl.constexpr):
    """Ends and lengths. The lanes past OWN_MATCHES have none."""
    lanes = tl.arange(0, _LANES)[None, :]
    # A match's length above its end, so the largest is the longest and then the latest.
    best = tl.zeros((_SCAN_ROWS, _LANES), tl.int64)
    for offset in range(0, length, _SCAN_ROWS * OWN_MATCHES):
        ends = offset + tl.arange(0, _SCAN_ROWS)[:, None] * OWN_MATCHES + lanes
        matched = _match_lens(history, ends, (ends < length) & (lanes < OWN_MATCHES), history, length, LONGEST)
        best = tl.maximum(best, matched.to(tl.int64) << 32 | ends)
    kept = tl.max(best, axis=0)
    return kept.to(tl.int32), (kept >> 32).to(tl.int32)


@triton.jit
def lookup(
    request_rows,
    request_rows_stride,
    logit_starts,
    tokens,
    tokens_stride,
    num_tokens,
    num_tokens_stride,
    num_looked_up,
    max_len,
    draft_max_len,
    reply_owner,
    reply_tokens,
    reply_owners,
    reply_index,
    order,
    BUCKETS: tl.constexpr,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
    SPEC_FACTOR: tl.constexpr,
):
    entry = tl.program_id(0)
    row = tl.load(request_rows + entry * request_rows_stride).to(tl.int64)
    if (row < 0) | (tl.load(logit_starts + entry) == tl.load(logit_starts + entry + 1)):
        return
    own, history, lanes = row * num_tokens_stride, tokens + row * tokens_stride, tl.arange(0, _LANES)
    length, limit, owner = tl.load(num_tokens + own), tl.load(max_len + own), tl.load(reply_owner + own)
    room, least_chance = tl.minimum(tl.load(order), limit - 1 - length), tl.load(order + 1)
    searched = tl.where(room > 0, length, 0)

    is_own, key_lens = lanes < OWN_MATCHES, tl.where(lanes < OWN_MATCHES + WAYS, SHORT_KEY, LONG_KEY)
    cached = ~is_own & (key_lens <= tl.where(owner == NO_OWNER, 0, searched))
    buckets = _bucket(history, tl.zeros((_LANES,), tl.int32) + length, key_lens, cached, owner, BUCKETS)
    cached_ends = tl.load(reply_index + buckets + lanes % WAYS, mask=cached, other=0)
    cached &= tl.load(reply_owners + cached_ends, mask=cached, other=NO_OWNER) == owner
    own_ends, own_lens = _own_matches(history, searched, LONGEST)
    lens = own_lens + _match_lens(reply_tokens, cached_ends, cached, history, searched, LONGEST)

    voting = lens >= SHORTEST
    most = tl.minimum(room, tl.max(tl.where(voting, lens, 0), axis=0) * SPEC_FACTOR // CERTAIN)
    drafted, expected, chance = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.full((), CERTAIN, tl.int32)
    while drafted < most:
        following = tl.load(history + own_ends + drafted, mask=voting & is_own, other=NO_TOKEN)
        following = tl.maximum(
            following, tl.load(reply_tokens + cached_ends + drafted, mask=voting & ~is_own, other=NO_TOKEN)
        )
        weights = tl.where(following == NO_TOKEN, 0, (lens + drafted) * (lens + drafted) * tl.where(is_own, 2, 1))
        votes = tl.sum(tl.where(following[:, None] == following[None, :], weights[None, :], 0), axis=1)
        most_votes = tl.max(votes, axis=0)
        token = tl.min(tl.where(votes == most_votes, following, 0x7FFFFFFF), axis=0)
        voting = following == token
        total = tl.sum(weights, axis=0) + 2 * (tl.max(tl.where(voting, lens, 0), axis=0) + drafted) + 8
        chance = (chance.to(tl.int64) * most_votes // total).to(tl.int32)
        goes_on = (token != NO_TOKEN) & (chance >= least_chance)
        tl.store(history + length + drafted, token, mask=goes_on)
        tl.debug_barrier()  # A match may run into the drafts, which continues a short cycle.
        most = tl.where(goes_on, most, 0)
        expected += tl.where(goes_on, chance, 0)
        drafted += goes_on.to(tl.int32)
    tl.store(num_looked_up + own, drafted)
    model_room = tl.where(expected >= tl.load(order + 3), 0, 1 + tl.load(order + 2))
    tl.store(draft_max_len + own, tl.minimum(limit, length + model_room))


@triton.jit(do_not_specialize=["tokens", "count", "owner", "start"])
def cache_reply(
    reply_tokens, reply_owners, reply_index, tokens, count, owner, start, BUCKETS: tl.constexpr, BLOCK: tl.constexpr
):
    """One program. Its entries of the index are cleared first, so that the latest position wins in any order."""
    tl.store(reply_tokens + start, NO_TOKEN)
    tl.store(reply_tokens + start + 1 + count, NO_TOKEN)
    for clears in tl.static_range(1, -1, -1):
        for offset in range(0, count, BLOCK):
            ends = offset + tl.arange(0, BLOCK)
            positions = start + 1 + ends
            if clears:
                tl.store(reply_tokens + positions, tl.load(tokens + ends, mask=ends < count), mask=ends < count)
                tl.store(reply_owners + positions, owner, mask=ends < count)
            for key_len in tl.static_range(SHORT_KEY, LONG_KEY + 1, LONG_KEY - SHORT_KEY):
                has_key = (ends >= key_len) & (ends < count)
                entries = reply_index + _bucket(tokens, ends, key_len, has_key, owner, BUCKETS) + positions % WAYS
                if clears:
                    tl.store(entries, 0, mask=has_key)
                else:
                    tl.atomic_max(entries, positions, mask=has_key)
        tl.debug_barrier()


class LookupOps(Launcher):
    def lookup(
        self,
        requests: RequestTable,
        step: InputBatch,
        cache: ReplyCache,
        order: Tensor,
        shortest: int,
        longest: int,
        spec_factor: int,
    ) -> None:
        sizes = {"BUCKETS": len(cache.reply_index), "SHORTEST": shortest, "LONGEST": longest}
        grid = (len(step.request_rows),)
        self._launch(lookup, grid, requests, step, cache, order=order, **sizes, SPEC_FACTOR=spec_factor)

    def cache_reply(self, cache: ReplyCache, tokens: Tensor, owner: int, start: int) -> None:
        reply = {"tokens": tokens, "count": len(tokens), "owner": owner, "start": start}
        self._launch(cache_reply, (1,), cache, **reply, BUCKETS=len(cache.reply_index), BLOCK=LIST_BLOCK)
