from dataclasses import replace

import pytest
import torch

from support.kernels import (
    REFERENCE,
    assert_same_bits,
    attention_step,
    every_dtype,
    every_width,
    ints,
    padded,
    run_on_rows,
    untouched,
)
from surefoot.ops.input_batch import NO_SLOT
from surefoot.ops.paged_attention import KVCacheSpec
from surefoot.quantization.weight import FLOATS


def embed(backend, token_ids, table):
    return run_on_rows(
        backend, lambda ids, out, live: backend.ops.embed(ids, table, out, live), token_ids, table.inputs
    )


def gather(backend, indices, source):
    return run_on_rows(backend, lambda *operands: backend.ops.gather(source, *operands), indices, source.shape[1])


@every_dtype
@every_width
def test_embed_equals_the_reference(backends, dtype, width):
    matrix, token_ids = torch.randn(131, width), torch.randperm(131, dtype=torch.int32)
    expected = embed(REFERENCE, token_ids, REFERENCE.pack(matrix, FLOATS[dtype]))
    for backend in backends:
        assert_same_bits(embed(backend, token_ids, backend.pack(matrix, FLOATS[dtype])), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_embed_widens_every_number(backend, dtype):
    numbers = torch.arange(1 << 16).to(torch.int16).view(dtype).view(64, -1)
    numbers[numbers.isnan()] = 0
    # Packing drops those that the bfloat16 dot product could not multiply alike on every processor.
    held = torch.where(numbers.abs() < 2.0**-56, 0, numbers) if dtype == torch.bfloat16 else numbers
    assert_same_bits(
        embed(backend, torch.arange(64, dtype=torch.int32), backend.pack(numbers, FLOATS[dtype])), held.float()
    )


@every_width
def test_gather_equals_the_reference(backends, width):
    source, indices = torch.randn(50, width), torch.randint(50, (200,), dtype=torch.int32)
    for backend in backends:
        assert_same_bits(gather(backend, indices, source), gather(REFERENCE, indices, source))


def test_stored_audio_replaces_only_the_audio_tokens_of_a_prompt(backends, dtype):
    embeddings, audio = torch.randn(4, 300), 9
    step = attention_step([(2, [5, 6, 7, 8]), (0, [0, 1]), (1, [3])])
    step = replace(step, token_ids=padded(ints(audio, 1, audio, audio, audio, 1, audio)))
    step = replace(step, slots=padded(ints(31, 16, 3, 0, 0, 16, 16)))
    expected = untouched(len(step.slots), 300)
    expected[[0, 2, 6]] = embeddings[[0, 3, 2]].to(dtype).float()
    for backend in (REFERENCE, *backends):
        cache, out = backend.kv_cache(KVCacheSpec(1, 300, latent=True), 2, 16, dtype), untouched(*expected.shape)
        backend.ops.store_mm_embeddings(embeddings, ints(31, NO_SLOT, 16, 3), cache)
        backend.ops.merge_mm_embeddings(cache, step, ints(0, 4, 8), audio, out)
        backend.synchronize()
        assert_same_bits(out, expected)
        backend.ops.merge_mm_embeddings(cache, step, ints(0, 4, 8), audio, doubled := expected.clone(), True)
        backend.synchronize()
        assert_same_bits(doubled[[0, 2, 6]], 2 * expected[[0, 2, 6]])
        assert cache.keys.flatten(0, 1).any(2).nonzero()[:, 0].tolist() == [3, 16, 31]
