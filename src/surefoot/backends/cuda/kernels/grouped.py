"""A matmul in which each pair of a row and a choice names its own matrix of a stack.

A tile holds pairs that chose one matrix, so a matrix that none chose is not read. With many pairs, `list_pairs` first
sorts them by matrix. With few, each tile finds its own, and the splits have programs of their own as in linear.py.
Wild indices form one more group, after the last matrix, whose outputs are NaN.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.linear import sum_splits
from surefoot.backends.cuda.kernels.rowwise import within

_PADDING = tl.constexpr(-1)  # The group of the pairs past the live rows.


@triton.jit
def _slices(tensor, stride, slice_stride, pairs, choices):
    return tensor + (pairs // choices).to(tl.int64) * stride + (pairs % choices).to(tl.int64) * slice_stride


@triton.jit
def _groups_of(pairs, chosen, chosen_stride, chosen_slice_stride, choices, matrices, live):
    indices = _slices(chosen, chosen_stride, chosen_slice_stride, pairs, choices)
    is_live = pairs < tl.load(live) * choices
    matrix = tl.load(indices, mask=is_live, other=0)
    return tl.where(is_live, tl.where(within(matrix, matrices), matrix, matrices), _PADDING)


@triton.jit(do_not_specialize=["chosen_stride", "chosen_slice_stride", "choices", "matrices"])
def list_pairs(chosen, chosen_stride, chosen_slice_stride, choices, matrices, live, counts, lists, BLOCK: tl.constexpr):
    """A program for each group. Its list starts after the pairs of all the groups before it."""
    group, live_pairs = tl.program_id(0), tl.load(live) * choices
    earlier = tl.zeros((BLOCK,), tl.int32)
    for offset in range(0, live_pairs, BLOCK):
        pairs = offset + tl.arange(0, BLOCK)
        groups = _groups_of(pairs, chosen, chosen_stride, chosen_slice_stride, choices, matrices, live)
        earlier += within(groups, group).to(tl.int32)
    start, count = tl.sum(earlier, axis=0), tl.full((), 0, tl.int32)
    for offset in range(0, live_pairs, BLOCK):
        pairs = offset + tl.arange(0, BLOCK)
        own = _groups_of(pairs, chosen, chosen_stride, chosen_slice_stride, choices, matrices, live) == group
        tl.store(lists + start + count + tl.cumsum(own.to(tl.int32), axis=0) - 1, pairs, mask=own)
        count += tl.sum(own.to(tl.int32), axis=0)
    tl.store(counts + group, count)


@triton.jit
def _listed_tile(counts, lists, matrices, TILE_ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's group, its pairs, and how many of them are real. The tiles are numbered group after group."""
    groups, rows = tl.arange(0, BLOCK), tl.arange(0, TILE_ROWS)
    sizes = tl.load(counts + groups, mask=groups <= matrices, other=0)
    tiles = tl.cdiv(sizes, TILE_ROWS)
    passed = tl.cumsum(tiles, axis=0) <= tl.program_id(0)
    group = tl.sum(passed.to(tl.int32), axis=0)
    skipped = (tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0), axis=0)) * TILE_ROWS
    count = tl.sum(tl.where(groups == group, sizes, 0), axis=0) - skipped
    start = tl.sum(tl.where(passed, sizes, 0), axis=0) + skipped
    return group, tl.load(lists + start + rows, mask=rows < count, other=0), count


@triton.jit
def _found_tile(groups, TILE_ROWS: tl.constexpr):
    """The same from the groups of all pairs, with a program for each pair. It has work if its pair begins a tile."""
    pairs = tl.arange(0, groups.shape[0])
    group = tl.sum(tl.where(pairs == tl.program_id(0), groups, 0), axis=0)
    earlier = tl.sum(((groups == group) & (pairs < tl.program_id(0))).to(tl.int32), axis=0)
    members = ((groups == group) & (pairs >= tl.program_id(0))).to(tl.int32)
    # A row's pair is the first that has more members than that row's number up to and including it.
    too_early = tl.cumsum(members, axis=0)[None, :] <= tl.arange(0, TILE_ROWS)[:, None]
    count = tl.where((group != _PADDING) & (earlier % TILE_ROWS == 0), tl.sum(members, axis=0), 0)
    return group, tl.sum(too_early.to(tl.int32), axis=1), count


@triton.jit(do_not_specialize=["chosen_stride", "chosen_slice_stride", "choices", "matrices", "splits"])
def grouped_matmul(
    inputs,
    inputs_stride,
    inputs_slice_stride,
    stack,
    stack_slice_stride,
    chosen,
    chosen_stride,
    chosen_slice_stride,
    choices,
    matrices,
    counts,
    lists,
    out,
    out_stride,
    out_slice_stride,
    partials,
    live,
    depth,
    outputs,
    splits,
    split_depth,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The sizes are not constants, so that the stacks of a model share a few compiled kernels."""
    if lists is None:
        groups = _groups_of(tl.arange(0, BLOCK), chosen, chosen_stride, chosen_slice_stride, choices, matrices, live)
        group, pairs, count = _found_tile(groups, TILE_ROWS)
    else:
        group, pairs, count = _listed_tile(counts, lists, matrices, TILE_ROWS, BLOCK)
    if count <= 0:
        return
    columns = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    row_mask, column_mask = (tl.arange(0, TILE_ROWS) < count)[:, None], columns < outputs
    input_rows = _slices(inputs, inputs_stride, inputs_slice_stride, pairs, choices)[:, None]
    weight_columns = stack + (tl.minimum(group, matrices - 1).to(tl.int64) * outputs + columns) * stack_slice_stride
    own_splits = splits if partials is None else 1
    total = sum_splits(
        input_rows,
        row_mask,
        weight_columns,
        column_mask,
        depth,
        own_splits,
        split_depth,
        TILE_DEPTH,
        BITS,
        GROUP,
        DTYPE,
    )
    if partials is None:
        out_rows = _slices(out, out_stride, out_slice_stride, pairs, choices)
    else:
        out_rows = partials + (pairs * splits + tl.program_id(2)) * outputs
    total += tl.where(group < matrices, 0.0, float("nan"))
    tl.store(out_rows[:, None] + columns, total, mask=row_mask & column_mask)


@triton.jit(do_not_specialize=["choices", "splits"])
def add_grouped_splits(
    partials,
    choices,
    out,
    out_stride,
    out_slice_stride,
    live,
    outputs,
    splits,
    BLOCK: tl.constexpr,
):
    pair, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if pair >= tl.load(live) * choices:
        return
    total = tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        total += tl.load(partials + (pair * splits + split) * outputs + columns, mask=columns < outputs, other=0.0)
    tl.store(_slices(out, out_stride, out_slice_stride, pair, choices) + columns, total, mask=columns < outputs)
