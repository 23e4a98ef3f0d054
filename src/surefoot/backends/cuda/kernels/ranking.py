"""Passes of one program over a row of scores in memory. Ties go to the lowest id."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.rowwise import overwrite

_DIGITS = tl.constexpr(16)


@triton.jit
def ranks_ahead(scores, ids, score, token):
    return (scores > score) | ((scores == score) & (ids < token))


@triton.jit
def best_behind(row, score, token, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The best score and its id, of those that rank behind the given pair."""
    best, best_ids = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for offset in range(0, SIZE, BLOCK):
        ids = offset + tl.arange(0, BLOCK)
        scores = tl.load(row + ids, mask=ids < SIZE, other=float("-inf"))
        better = (scores > best) & ranks_ahead(score, token, scores, ids)
        best, best_ids = tl.where(better, scores, best), tl.where(better, ids, best_ids)
    peak = tl.max(best, axis=0)
    return peak, tl.min(tl.where(best == peak, best_ids, SIZE), axis=0)


@triton.jit
def best_of(row, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    return best_behind(row, tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32), SIZE, BLOCK)


@triton.jit
def _ordered(scores):
    """Unsigned integers in the order of the floats."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.uint32, bitcast=True)
    return bits ^ (
        (bits.to(tl.int32, bitcast=True) >> 31).to(tl.uint32, bitcast=True) | (tl.full((), 1, tl.uint32) << 31)
    )


@triton.jit
def find_cut(row, count, size, BLOCK: tl.constexpr):
    """The last of the best `count` scores, a hexadecimal digit at a time, and how many equal to it are among them."""
    narrow: tl.constexpr = BLOCK // 4
    cut, above_cut = tl.full((), 0, tl.uint32), tl.full((), 0, tl.int32)
    for place in range(8):
        floors = cut | (tl.arange(0, _DIGITS).to(tl.uint32) << (28 - 4 * tl.full((), place, tl.uint32)))
        reached = tl.zeros((_DIGITS, narrow), tl.int32)
        for offset in range(0, size, narrow):
            ids = offset + tl.arange(0, narrow)
            keys = _ordered(tl.load(row + ids, mask=ids < size, other=float("-inf")))
            reached += (keys[None, :] >= floors[:, None]).to(tl.int32)
        counts = tl.sum(reached, axis=1)
        cut = tl.max(tl.where(counts >= count, floors, cut), axis=0)
        above_cut = tl.max(tl.where(counts < count, counts, above_cut), axis=0)
    return cut, count - above_cut


@triton.jit
def make_cut(scores, cut, ties_left):
    """Which of a row's next scores are kept, and the ties that are left after them."""
    ties = (_ordered(scores) == cut).to(tl.int32)
    kept = (_ordered(scores) > cut) | ((ties == 1) & (tl.cumsum(ties, axis=0) <= ties_left))
    return kept, ties_left - tl.sum(ties, axis=0)


@triton.jit
def keep_best(row, count, fill, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Overwrites all but the best `count` scores."""
    cut, ties_left = find_cut(row, count, SIZE, BLOCK)
    for start in range(0, SIZE, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(row + tokens, mask=tokens < SIZE, other=float("-inf"))
        kept, ties_left = make_cut(scores, cut, ties_left)
        overwrite(row + tokens, tl.where(kept, scores, fill), tokens < SIZE)
    tl.debug_barrier()
