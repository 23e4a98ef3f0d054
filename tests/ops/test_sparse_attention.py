from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from support.kernels import (
    REFERENCE,
    UNTOUCHED,
    assert_only_spoilt,
    assert_same_bits,
    attention_step,
    ints,
    padded,
    run_on_rows,
    step_layout,
    untouched,
)
from surefoot.ops.linear_attention import State, StateMarks
from surefoot.ops.paged_attention import KVCacheSpec
from surefoot.ops.sparse_attention import CompressedKV, Pooling, Window

DRAFTS = 2


def ring(rows, width):
    """For request 1 of two. What was never written is NaN."""
    return State(torch.full((2, 1, rows * width), torch.nan), StateMarks(ints(0, 0), ints(0, 0)))


class Compressed:
    """The compressed KV of request 1, in blocks at random places of a cache that is NaN elsewhere."""

    def __init__(self, backend, width, ratio, tokens, dtype, contents=None, block_size=16):
        spec, blocks = KVCacheSpec(1, width, latent=True, tokens_per_entry=ratio), tokens // block_size + 1
        cache = backend.kv_cache(spec, blocks, block_size, dtype)
        cache.keys[:] = torch.nan
        table, ends = torch.randperm(blocks).int().repeat(2, 1), torch.arange(ratio - 1, tokens, ratio)
        self.compressed = CompressedKV(cache, table)
        self._places = (table[1, ends // block_size], ends % block_size // ratio, 0)
        if contents is not None:
            cache.keys[self._places] = contents

    def contents(self):
        return self.compressed.cache.keys[self._places]


@pytest.mark.parametrize("backwards", [False, True])
def test_rotate_pairs_equals_the_reference(backends, backwards):
    rows, table, results = torch.randn(4, 3, 11), torch.randn(9, 6), []
    step = step_layout(positions=padded(ints(8, 0, 3), 1), live_tokens=ints(3))
    for backend in (REFERENCE, backends[-1]):
        results.append(rows.clone())
        backend.ops.rotate_pairs(results[-1][..., 5:], table, backwards, step)
        backend.synchronize()
    assert_same_bits(*results)
    assert not torch.equal(results[0], rows)


@pytest.mark.parametrize(("ratio", "groups", "width", "tokens"), [(4, 2, 22, 13), (19, 1, 6, 39)], ids=str)
def test_compressed_kv_does_not_depend_on_chunks_or_on_rejected_drafts(backends, dtype, ratio, groups, width, tokens):
    inputs = torch.randn(tokens, 2 * groups * width)
    pooling = Pooling(torch.randn(ratio, groups * width), torch.randn(width), 1e-5, torch.randn(tokens + DRAFTS, 4))

    def compress_kv(backend, ends, rejected=0):
        stored = Compressed(backend, width, ratio, tokens + DRAFTS, dtype)
        recent = ring(groups * ratio + DRAFTS, inputs.shape[1])
        for start, end in zip([0, *ends], ends, strict=False):
            rows = padded(torch.cat([inputs[start:end], torch.randn(rejected, inputs.shape[1])]))
            step = attention_step([(1, range(start, end + rejected))])
            backend.ops.compress_kv(rows, recent, pooling, stored.compressed, step)
            backend.ops.cache_window(rows, recent, replace(step, live_tokens=step.query_starts[-1:]))
            backend.synchronize()
        assert recent.slots[0].isnan().all()
        return stored.contents()[: tokens // ratio]

    whole = compress_kv(backends[0], [tokens])
    torch.testing.assert_close(whole, compress_kv(REFERENCE, [tokens]), rtol=2 * torch.finfo(dtype).eps, atol=1e-5)
    assert_same_bits(compress_kv(backends[-1], [ratio - 1, ratio, 2 * ratio - 2, tokens], DRAFTS), whole)


def indexer_topk(backend, queries, weights, contents, span, count):
    stored = Compressed(backend, contents.shape[1], 2, 2 * len(contents), contents.dtype, contents)
    topk_indices = untouched(len(span) + 3, count, dtype=torch.int32)
    backend.ops.indexer_topk(
        padded(queries), padded(weights), stored.compressed, attention_step([(1, span)]), topk_indices
    )
    backend.synchronize()
    assert (topk_indices[len(span) :] == UNTOUCHED).all()
    return topk_indices[: len(span)].tolist()


@pytest.mark.parametrize(("heads", "width", "compressed", "count"), [(1, 4, 6, 5), (19, 20, 70, 9)], ids=str)
def test_indexer_topk_equals_the_reference_with_ties_going_to_the_oldest(
    backends, dtype, heads, width, compressed, count
):
    """Small whole numbers, whose scores are exact and often equal."""
    queries, weights, contents = (
        torch.randint(-1, 2, shape).float() for shape in ((5, heads, width), (5, heads), (compressed, width))
    )
    span, contents = range(2 * compressed - 5, 2 * compressed), contents.to(dtype)
    expected = indexer_topk(REFERENCE, queries, weights, contents, span, count)
    for backend in backends:
        assert indexer_topk(backend, queries, weights, contents, span, count) == expected
        assert indexer_topk(backend, queries[-1:], weights[-1:], contents, span[-1:], count) == expected[-1:]


def test_the_indexer_chooses_an_entry_that_is_nan(backends):
    contents = torch.randn(9, 4)
    contents[6, 0] = torch.nan
    assert indexer_topk(backends[-1], torch.randn(1, 2, 4), torch.randn(1, 2), contents, range(17, 18), 1) == [[6]]


class Attending(NamedTuple):
    heads: int
    width: int
    window: int
    tokens: int
    ratio: int | None = None
    topk_indices: int | None = None
    causal: bool = True


class Request:
    """Its last three tokens have queries."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype, self.span = shape, dtype, range(shape.tokens - 3, shape.tokens)
        self.entries, self.queries = (
            torch.randn(shape.tokens, shape.width),
            torch.randn(shape.tokens, shape.heads, shape.width),
        )
        self.contents = torch.randn(shape.tokens // (shape.ratio or 1), shape.width).to(dtype)
        self.sinks, self.topk_indices = torch.randn(shape.heads), None
        if shape.topk_indices:
            self.topk_indices = torch.randint(
                self.span.start // shape.ratio, (shape.tokens, shape.topk_indices), dtype=torch.int32
            )

    def attend(self, backend, span, block_size=16):
        shape, own, compressed = self.shape, slice(span.start, span.stop), None
        recent = ring(shape.window + DRAFTS, shape.width)
        for position in range(max(0, span.start - shape.window + shape.causal), span.start):
            recent.slots[1].view(-1, shape.width)[position % (shape.window + DRAFTS)] = self.entries[position]
        if shape.ratio:
            compressed = Compressed(
                backend, shape.width, shape.ratio, shape.tokens, self.dtype, self.contents, block_size
            ).compressed
        window = Window(padded(self.entries[own]), recent, shape.window, shape.causal, self.dtype)
        topk_indices, step = (
            None if self.topk_indices is None else padded(self.topk_indices[own]),
            attention_step([(1, span)]),
        )

        def issue(queries, out, _):
            out, scale = out.unflatten(1, (shape.heads, -1)), shape.width**-0.5
            backend.ops.sparse_attention(queries, window, compressed, topk_indices, self.sinks, scale, step, out)

        return run_on_rows(backend, issue, self.queries[own], shape.heads * shape.width)


@pytest.mark.parametrize(
    "shape",
    [
        Attending(1, 5, 2, 3),
        Attending(18, 22, 17, 40, ratio=2),
        Attending(3, 512, 4, 50, ratio=24),
        Attending(2, 8, 3, 40, ratio=2, topk_indices=17),
    ],
    ids=["window", "compressed", "wide", "topk_indices"],
)
def test_sparse_attention(backends, dtype, attention_tolerance, shape):
    request = Request(shape, dtype)
    whole = request.attend(backends[0], request.span)
    torch.testing.assert_close(whole, request.attend(REFERENCE, request.span), rtol=0, atol=attention_tolerance)
    alone = [request.attend(backends[-1], range(position, position + 1), 48) for position in request.span]
    assert_same_bits(torch.cat(alone), whole)


def test_a_block_sees_all_of_itself_and_a_whole_window_before_it(backends):
    request = Request(Attending(2, 8, 4, 12, causal=False), torch.float32)
    keys, queries = request.entries[5:], request.queries[9:] / 8**0.5
    weights = torch.cat([queries @ keys.T, request.sinks.expand(3, 2)[..., None]], dim=2).softmax(2)[..., :-1]
    for backend in (REFERENCE, backends[-1]):
        torch.testing.assert_close(
            request.attend(backend, request.span), (weights @ keys).flatten(1), rtol=0, atol=5e-6
        )


def test_a_query_or_a_later_compressed_entry_that_is_nan_spoils_no_other_token(backends):
    request = Request(Attending(2, 8, 4, 12, ratio=4), torch.float32)
    clean = request.attend(backends[-1], request.span)
    request.queries[9, 0, 0] = request.contents[2, 0] = request.entries[11, 0] = torch.nan
    assert_only_spoilt(request.attend(backends[-1], request.span), clean, [0, 2])
