"""Calls whose sizes end on both sides of every boundary in the kernels. Each is an op's name and then its operands.

Unlike in tests/ops, no tensor is padded: a sanitizer should see the first byte that is read past its end.
"""

import random
from dataclasses import replace
from itertools import accumulate, product

import torch
from ops import test_gemm_integer_stored as stored
from ops.test_gemm_block_scaled import random_matrix
from ops.test_input_batch import BLOCK_SIZE, ENTRIES, SLAB_ROWS, random_samples, random_state
from ops.test_lookup import cached_replies
from ops.test_sampler import ALTERNATIVES, FEATURES, any_features, random_batch

from support.kernels import REFERENCE, blank_samples, fill_with_nan, ints, step_layout
from surefoot.ops.activation import SILU, ActFn, Activation
from surefoot.ops.hyper_connections import HyperGates
from surefoot.ops.image_positions import ImageSpans
from surefoot.ops.linear_attention import DeltaGates, State, StateMarks
from surefoot.ops.lora import LoRARows, LoRAStack
from surefoot.ops.moe import Routing, ScoringFunc
from surefoot.ops.paged_attention import CAUSAL, FP8_CODES, AttentionMask, HeadNorms, KVCacheSpec, RelativeBias
from surefoot.ops.sparse_attention import CompressedKV, Pooling, Window
from surefoot.ops.spec_decode import ChainLinks
from surefoot.quantization import gguf
from surefoot.quantization.block_scaled import FP8, MXFP4
from surefoot.quantization.ggml_types import GGML_TYPES
from surefoot.quantization.integer import INT4, INT8
from surefoot.quantization.weight import FLOATS

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Each with the dtype of the matrix that is packed.
FORMATS = (*FLOATS.items(), (torch.bfloat16, INT8), (torch.float32, INT4))
# Inputs end on both sides of a vector and of a K block, and outputs on both sides of a panel and of a tile of them.
MATRICES = ((1, 1), (15, 7), (17, 33), (64, 128), (150, 257), (65, 2051))
ROW_COUNTS = (*range(1, 8), 13, 20, 101)  # Every height of tile, and more rows than one task takes.
WIDTHS = (1, 15, 16, 33, 1031)
DRAFTS = 3


def blank(*shape):
    return torch.full(shape, torch.nan)


def indices(limit, *shape):
    return torch.randint(limit, shape, dtype=torch.int32)


def batch_of(*spans):
    """Spans of the positions of one request, each as an entry of its own."""
    starts = [0, *accumulate(map(len, spans))]
    positions = ints(*(position for span in spans for position in span))
    rows = ints(*[0] * len(spans))
    return step_layout(request_rows=rows, query_starts=ints(*starts), positions=positions, live_tokens=ints(starts[-1]))


def filled_cache(backend, spec, entries, block_size, dtype, capacity=None):
    """And the block table of its one request, in a random order. The slots after its entries are NaN."""
    blocks = -(-(capacity or entries) // (each := spec.entries(block_size)))
    cache, table = backend.kv_cache(spec, blocks, block_size, dtype), torch.randperm(blocks, dtype=torch.int32)
    places = table[torch.arange(entries) // each], torch.arange(entries) % each
    fill_with_nan(cache)
    cache.write(places, *torch.randn(spec.parts, entries, spec.heads, spec.head_dim))
    return cache, table[None]


def scattered(tokens, cache):
    positions, slots = torch.randperm(tokens), torch.randperm(cache.keys.shape[:2].numel())[:tokens]
    return step_layout(positions=positions.int(), slots=slots.int(), live_tokens=ints(tokens))


def ring(rows, width):
    return State(torch.randn(1, 1, rows * width), StateMarks(ints(0), ints(0)))


def gemms(stack, inputs):
    """With the last of three matrices alone, and with all of them."""
    weight = replace(stack, data=stack.data[-1].clone())
    bias = torch.randn(stack.outputs) if stack.outputs % 2 else None
    for rows in inputs:
        yield "linear", rows, weight, bias, blank(len(rows), stack.outputs), ints(len(rows))
    yield (
        "grouped_gemm",
        torch.randn(11, 2, stack.inputs),
        stack,
        indices(3, 11, 2),
        blank(11, 2, stack.outputs),
        ints(11),
        None if bias is None else torch.randn(3, stack.outputs),
    )


def gemm(backend):
    for outputs, width in MATRICES:
        inputs = [torch.randn(rows, width) for rows in ROW_COUNTS]
        for dtype, format in FORMATS:
            matrices = torch.randn(3, outputs, width).to(dtype)
            stack = backend.pack_stack(matrices, 3, format)
            yield "pack", matrices[0].clone(), replace(stack, data=torch.zeros_like(stack.data[:2])), 1
            yield from gemms(stack, inputs)
    # Five threads share these rows' packed activations.
    yield "linear", torch.randn(101, 600), backend.pack(torch.randn(420, 600), INT4), None, blank(101, 420), ints(101)
    scaled = [(FP8[128], 65, 257), (FP8[64], 35, 256), (FP8[32], 15, 33)]
    for (format, outputs, width), dtype in product([*scaled, (MXFP4, 17, 385), (MXFP4, 1, 1)], DTYPES[:2]):
        stack = backend.pack_stack(
            [random_matrix(outputs, width, format)[0] for _ in range(3)], 3, format.for_model(dtype)
        )
        yield from gemms(stack, [torch.randn(rows, width) for rows in ROW_COUNTS])
    for kind, format in gguf.FORMATS.items():
        block_size = GGML_TYPES[kind].block_size
        for outputs, width in ((1, block_size), (17, 256 + block_size)):
            matrix = stored.stored_matrix(kind.name, outputs, width)
            stack = backend.pack_stack([matrix], 1, format)
            yield "pack", matrix.codes, replace(stack, data=torch.zeros_like(stack.data)), 0, int(kind)
    for kind in stored.KINDS:
        matrix = stored.stored_matrix(kind, 64, stored.INPUTS)  # No panel is padding.
        weight = backend.pack(matrix, matrix.format)
        yield "embed", ints(63, 0), weight, blank(2, weight.inputs), ints(2)
        for rows in (1, 5, 13):
            yield "linear", torch.randn(rows, weight.inputs), weight, None, blank(rows, 64), ints(rows)


def norm(_backend):
    for width, rows in product(WIDTHS, (1, 20)):
        hidden, residual, live = torch.randn(rows, width), torch.randn(rows, width), ints(rows)
        weight, out = torch.randn(width), blank(rows, width)
        yield "fused_add_rms_norm", hidden, residual, weight, 0.01, out, live
        yield "fused_add_rms_norm", None, residual, weight, 0.01, out, live
        yield "fused_add_layer_norm", hidden, residual, weight, torch.randn(width), 0.01, out, live
        yield "head_rms_norm", torch.randn(rows, 3 * width), weight, 0.01, live


def activation(_backend):
    # The larger values overflow a plain exponential.
    for width, scale in product(WIDTHS, (2, 200)):
        values, out, live = scale * torch.randn(20, width), blank(20, width), ints(20)
        for kind in (SILU, *(Activation(function, 4.0, 25.0, 1.702) for function in ActFn)):
            yield "act_and_mul", scale * torch.randn(20, 2 * width), kind, out, live
        yield "act_and_mul", torch.randn(20, 6 * width), SILU, blank(20, 3 * width), live, 3
        for columns, silu in product((1, width), (False, True)):
            yield "gate", values, scale * torch.randn(20, columns), silu, live
        yield from (("gelu", values, live, tanh) for tanh in (False, True))
        yield "soft_cap", values, 0.5, 3.0, live
        yield "add", None if scale == 2 else torch.randn(20, width), values, 0.3, out, live


def embedding(backend):
    for (outputs, width), (dtype, format) in product(MATRICES, FORMATS):
        table = backend.pack(torch.randn(outputs, width).to(dtype), format)
        yield "embed", torch.randperm(outputs).int(), table, blank(outputs, width), ints(outputs)
    for width in WIDTHS:
        yield "gather", torch.randn(20, width), indices(20, 101), blank(101, width), ints(101)
    for width, dtype in product((15, 33), DTYPES):
        cache, _ = filled_cache(backend, KVCacheSpec(1, width, latent=True), 32, 16, dtype)
        step = replace(batch_of(range(3)), token_ids=ints(9, 1, 9), slots=ints(31, 5, 0))
        yield "store_mm_embeddings", torch.randn(3, width), ints(31, -1, 0), cache
        yield "merge_mm_embeddings", cache, step, ints(3), 9, blank(3, width)
        yield "merge_mm_embeddings", cache, step, ints(3), 9, torch.randn(3, width), True


def paged_attention(backend):
    def attend(shape, dtype, spans, block_size, mask=CAUSAL, extent=None):
        heads, group, head_dim = shape
        cache, table = filled_cache(backend, KVCacheSpec(heads, head_dim), spans[-1].stop, block_size, dtype)
        queries = 2 * torch.randn(sum(map(len, spans)), heads * group * head_dim)
        bias = extent and RelativeBias(torch.randn(len(queries), heads * group * 5), torch.randn(5, extent), 20.0, 0.1)
        return (
            "paged_attention",
            queries,
            cache,
            batch_of(*spans),
            table,
            head_dim**-0.5,
            mask,
            blank(*queries.shape),
            bias,
            torch.randn(heads * group) if mask.window else None,
        )

    def chunks(tokens):
        """The whole prompt, single tokens around a page and a KV split, and every height of tile."""
        yield [range(tokens)], 16
        yield from (([range(end - 1, end)], 32) for end in (1, 16, 17, 128, 129, 513, tokens) if end <= tokens)
        for size in range(2, min(14, tokens)):
            end = random.randint(size + 1, tokens)
            yield [range(end - size - 1, end - size), range(end - size, end)], 48

    shapes = {(1, 1, 8): 1, (2, 1, 8): 530, (2, 3, 24): 257, (1, 8, 64): 48, (1, 64, 80): 17, (1, 1, 128): 256}
    for (shape, tokens), dtype in [*product(shapes.items(), DTYPES), (((2, 3, 40), 130), FP8_CODES)]:
        heads, group, head_dim = shape
        for rotated, block_size in ((head_dim, 16), (head_dim // 4, 48)):
            cache, _ = filled_cache(backend, KVCacheSpec(heads, head_dim), tokens, block_size, dtype)
            qkv = torch.randn(tokens, (group + 2) * heads * head_dim)
            norms = HeadNorms(0.01, *(torch.randn(head_dim) for _ in "qkv")) if rotated < head_dim else None
            yield "rope_cache", qkv, torch.randn(tokens, rotated), cache, scattered(tokens, cache), norms
            yield "rope", torch.randn(tokens, group, head_dim), torch.randn(tokens, rotated), scattered(tokens, cache)
        yield from (attend(shape, dtype, *chunk) for chunk in chunks(tokens))
    for mask, extent in ((CAUSAL, 70), (AttentionMask(True, 37), 37), (AttentionMask(False, 5), None)):
        yield from (attend((1, 3, 24), torch.bfloat16, *chunk, mask, extent) for chunk in chunks(290))
    # The bias in tiles of every height, and windows of which only some reach back into the KV split before.
    for group in range(1, 7):
        yield attend((1, group, 24), torch.float32, [range(514, 522)], 16, AttentionMask(True, 5), 37)


def image_positions(backend):
    """The table of spans is full, and the last position is RoPE's last."""
    step, images = batch_of(range(1, 7), range(7, 140)), ImageSpans(ints(2), ints(2, 8, 3, 2, 9, 135, 1, 6)[None])
    for half in (1, 17):
        yield "mrope", step, images, torch.randn(137, 2 * half), indices(3, half), blank(139, 2 * half), indices(1, 139)
    yield "image_last_keys", step, images, (last_keys := indices(1, 139))
    REFERENCE.ops.image_last_keys(step, images, last_keys)
    for dtype, window in product(DTYPES, (None, 5)):
        cache, table = filled_cache(backend, KVCacheSpec(1, 24), 140, 16, dtype)
        mask = AttentionMask(True, window, last_keys)
        yield "paged_attention", torch.randn(139, 48), cache, step, table, 0.2, mask, blank(139, 48)


def mla(backend):
    # Heads end on both sides of a vector's lanes, and contexts on both sides of a page of 16 keys.
    shapes = ((1, 1, 2, 1), (2, 37, 4, 3), (3, 21, 6, 49), (16, 32, 38, 16), (20, 512, 64, 17))
    for (heads, rank, rotary, tokens), dtype in [*product(shapes, DTYPES), (shapes[2], FP8_CODES)]:
        spec = KVCacheSpec(1, rank + rotary, latent=True)
        for pairs, block_size, span in ((False, 16, range(tokens)), (True, 48, range(tokens)[-7:])):
            cache, table = filled_cache(backend, spec, tokens, block_size, dtype)
            rows = torch.randn(tokens, heads, rotary), torch.randn(tokens, rank + rotary), torch.randn(tokens, rotary)
            yield "mla_rope_cache", *rows, pairs, cache, scattered(tokens, cache)
            queries = torch.randn(len(span), heads, rank), torch.randn(len(span), heads, rotary)
            yield "mla_attention", *queries, cache, batch_of(span), table, rank**-0.5, blank(len(span), heads, rank)


def sparse_attention(backend):
    tokens, heads, window = 43, 18, 19

    def compressed(width, ratio, dtype):
        spec = KVCacheSpec(1, width, latent=True, tokens_per_entry=ratio)
        return CompressedKV(*filled_cache(backend, spec, tokens // ratio, 16, dtype, capacity=48 // ratio))

    # The indexer shares one token between the threads.
    for dtype, span in product(DTYPES, (range(tokens), range(38, tokens), range(39, 40))):
        step, rows = batch_of(span), len(span)
        yield "rotate_pairs", torch.randn(rows, 3, 6), torch.randn(tokens, 6), rows == 1, step
        for overlap in (1, 2):
            inputs, recent = torch.randn(rows, 2 * overlap * 22), ring(4 * overlap - 1, 2 * overlap * 22)
            pooling = Pooling(torch.randn(4, overlap * 22), torch.randn(22), 1e-6, torch.randn(tokens, 6))
            yield "compress_kv", inputs, recent, pooling, compressed(22, 4, dtype), step
            yield "cache_window", inputs, recent, step
        queries, entries, sinks = torch.randn(rows, heads, 21), compressed(21, 2, dtype), torch.randn(heads)
        yield "indexer_topk", queries, torch.randn(rows, heads), entries, step, indices(1, rows, 17)
        topk_indices = indices(max(1, span.start // 2), rows, 17)
        for causal, *others in ((True, entries, topk_indices), (True, entries, None), (False, None, None)):
            recent = Window(torch.randn(rows, 21), ring(window - causal, 21), window, causal, dtype)
            yield "sparse_attention", queries, recent, *others, sinks, 0.3, step, blank(rows, heads, 21)


def linear_attention(_backend):
    # The tokens, and how many the state has taken in before and after them: a prompt, one token, and steps that
    # replay accepted drafts and keep new ones aside.
    steps = ((range(14), 0, 14), (range(1), 0, 1), (range(5, 6), 5, 6), (range(7, 11), 4, 8), (range(2, 10), 1, 7))
    # Values end on both sides of a vector and of a strip.
    heads_and_sizes = ((1, 1, 1, 1, 1), (2, 4, 19, 83, 1), (1, 2, 5, 17, 5), (1, 2, 19, 3, 19), (1, 1, 128, 128, 128))
    for span, held, settled in steps:
        step, rows, marks = batch_of(span), len(span), StateMarks(ints(held), ints(settled))
        for kernel_size, channels in ((2, 1), (4, 33), (3, 1030)):
            inputs, weight = torch.randn(rows, channels), torch.randn(kernel_size, channels)
            state = ring(kernel_size - 1 + DRAFTS * (settled < span.stop), channels)
            yield "causal_conv1d", inputs, weight, kernel_size != 3, state, step, blank(rows, channels)
        for key_heads, heads, key_dim, value_dim, decays in heads_and_sizes:
            logits = torch.randn(rows, heads), 10 * torch.randn(rows, heads * decays)
            gates = DeltaGates(*logits, torch.randn(heads * decays), torch.rand(heads), -5.0 if decays == 19 else None)
            slots = torch.rand(1, heads, key_dim * value_dim + DRAFTS * (key_dim + value_dim + decays + 1))
            qkv, out = torch.randn(rows, 2 * key_heads * key_dim + heads * value_dim), blank(rows, heads * value_dim)
            yield "gated_delta_rule", qkv, gates, key_dim, State(slots, marks), step, out


def moe(_backend):
    for experts, choices, routing in (
        (1, 1, Routing()),
        (37, 5, Routing()),
        (20, 3, Routing(scale=1.5, groups=4, kept_groups=2)),
        (48, 4, Routing(ScoringFunc.SIGMOID, renormalize=True, groups=3, kept_groups=2, group_best=2)),
        (18, 5, Routing(ScoringFunc.SIGMOID, always=2)),
        (40, 3, Routing(ScoringFunc.SQRT_SOFTPLUS, renormalize=True, preset=True)),
    ):
        logits = 2 * torch.randn(20, experts)
        logits[0] = 0  # Ties.
        bias = torch.randn(experts - routing.always) if routing.scoring_func == ScoringFunc.SIGMOID else None
        scales = torch.randn(experts) if choices == 5 else None
        yield "moe_topk", logits, bias, routing, indices(experts, 20, choices), blank(20, choices), ints(20), scales
    for width in WIDTHS:
        shared = torch.randn(20, width) if width % 2 else None
        yield "moe_sum", torch.randn(20, 3, width), torch.randn(20, 3), shared, blank(20, width), ints(20)


def hyper_connections(_backend):
    for count, width in ((1, 16), (3, 21), (8, 1031)):
        residuals, live, size = torch.randn(3, count, width), ints(3), count * (2 + count)
        yield "weigh_residuals", residuals, torch.randn(width), 1e-6, blank(3, count), live
        for columns in (count, size):
            gates = HyperGates(torch.randn(columns), torch.randn(columns), 1e-6, 1e-6, 20)
            yield "hyper_gates", residuals, gates, torch.randn(3, columns), live
        yield "hyper_write", torch.randn(3, width), torch.randn(3, size), residuals, live


def lora(_backend):
    for (width, outputs), dtype, rows in product(((7, 33), (64, 16), (530, 515)), DTYPES, (1, 2, 3, 4, 23)):
        a, b = (torch.randn(4, 6, size + -size % 16).to(dtype) for size in (width, outputs))
        stack, dense = LoRAStack(a, b, ints(5, 0, 1, 6).view(2, 2)), LoRAStack(a[2:], b[2:], ints(1, 6)[:, None])
        requests, live = LoRARows(torch.arange(rows).int() // 8, ints(1, -1, 0)), ints(rows)
        yield (
            "lora",
            torch.randn(rows, 2, width),
            stack,
            requests,
            indices(2, rows, 2),
            torch.randn(rows, 2, outputs),
            live,
        )
        yield "lora", torch.randn(rows, 1, width), dense, requests, None, torch.randn(rows, 1, outputs), live
        yield "lora", None, dense, requests, indices(width, rows, 1), torch.randn(rows, 1, outputs), live
    # Threads share this row's lines of A, and then its columns of B.
    stack = LoRAStack(torch.randn(1, 17, 2064).bfloat16(), torch.randn(1, 17, 2064).bfloat16(), ints(17)[None])
    yield "lora", torch.randn(1, 1, 2051), stack, LoRARows(ints(0), ints(0)), None, torch.randn(1, 1, 2049), ints(1)


def sampler(backend):
    for vocab_size, flags in product((5, 16, 33, 1001), (0, 1, 7)):
        kind = {"logprob_flags": flags, "logprob_token_ids": (0, 4, 1, 1, vocab_size - 1)}
        logits, table, requests, positions = random_batch(backend, vocab_size, 60, any_features, **kind)
        logits[0, -1] = torch.nan
        yield "sample", logits, table, requests.int(), positions.int(), blank_samples(60, 1 + ALTERNATIVES), ints(60)
    # Threads share these rows' blocks of tokens.
    for flags in (0, 1):
        kind = {"logprob_flags": flags, "num_logprobs": ALTERNATIVES, "temperature": 1.0}
        logits, table, requests, positions = random_batch(backend, 8193, 2, lambda _: FEATURES, **kind)
        yield "sample", logits, table, requests.int(), positions.int(), blank_samples(2, 1 + ALTERNATIVES), ints(2)


def input_batch(backend):
    for verify in (False, True) * 5:
        (table, step), sampled = random_state(backend, random), random_samples(random)
        yield "prepare_inputs", table, step, BLOCK_SIZE, SLAB_ROWS, verify
        REFERENCE.ops.prepare_inputs(table, step, BLOCK_SIZE, SLAB_ROWS, verify)
        yield "accept", table, step, sampled, indices(1, ENTRIES, 5)
        yield "append_draft", table, step, sampled
        own = random_state(backend, random)[1]
        own.request_rows[:], own.computed[:] = step.request_rows, step.computed
        links = ChainLinks(table.num_tokens + table.num_drafts - 2, own.computed.clone(), own.slots.clone())
        links.next_positions.clamp_(min=0)
        target = replace(step, computed=step.computed + 2)
        yield "prepare_chain", table, own, target if verify else None, links, BLOCK_SIZE, SLAB_ROWS
        replies = cached_replies(REFERENCE, random.Random(0))
        table.reply_owner[:] = 1
        yield "lookup", table, step, replies, ints(8, 0, 2, 500), 1, 4, 4096
        yield "cache_reply", replies, sampled[:9].clamp(min=0), 2, len(replies.reply_tokens) - 11


def spec_decode(backend):
    for group_size in (1, 16, 21):
        width = 3 * group_size
        yield (
            "draft_block_conv",
            torch.randn(20, width),
            torch.randn(20, 9),
            torch.randn(3, width),
            5,
            blank(20, width),
            ints(20),
        )
    yield "scatter_columns", torch.randn(9, 37), torch.randperm(37).int(), blank(9, 37), ints(9)
    for dtype, top_k in zip(DTYPES, (1, 16, 70), strict=True):
        codebooks = (backend.pack(torch.randn(70, 11), FLOATS[dtype]) for _ in range(2))
        yield "select_candidates", torch.randn(9, 70), torch.randn(9, 11), indices(70, 9), *codebooks, top_k, ints(9)


def edge_cases(backend):
    random.seed(0)
    for topic in (
        gemm,
        norm,
        activation,
        embedding,
        paged_attention,
        image_positions,
        mla,
        sparse_attention,
        linear_attention,
        moe,
        hyper_connections,
        lora,
        sampler,
        input_batch,
        spec_decode,
    ):
        yield from topic(backend)
