"""The ops that only audio needs. tests/gpu/test_audio_kernels.py runs these on Triton."""

from dataclasses import replace

import pytest
import torch

from support.kernels import (
    REFERENCE,
    assert_same_bits,
    attention_step,
    check_rows,
    ints,
    padded,
    run_on_rows,
    untouched,
)
from surefoot.ops.input_batch import NO_SLOT
from surefoot.ops.paged_attention import KVCacheSpec


@pytest.mark.parametrize("width", [15, 1280])
def test_add_layer_norm(backends, batch_sizes, width):
    weight, bias = torch.randn(2, width)

    def compute(backend, rows):
        """Takes hidden beside residual, and returns the new residual beside the norm."""

        def issue(inputs, out, live):
            out[: len(rows), :width] = rows[:, width:]
            backend.ops.fused_add_layer_norm(
                inputs[:, :width], out[:, :width], weight, bias, 1e-5, out[:, width:], live
            )

        return run_on_rows(backend, issue, rows, 2 * width)

    check_rows(backends, compute, torch.randn(3, 2 * width) + 2, 1e-5, batch_sizes[-2:])


def test_gelu(backends, batch_sizes):
    def compute(backend, rows):
        def issue(_inputs, out, live):
            out[: len(rows)] = rows
            backend.ops.gelu(out, live)

        return run_on_rows(backend, issue, rows, rows.shape[1])

    values = torch.cat([torch.linspace(-7, 7, 3001), torch.tensor([-1e30, -300, 0, 300, 1e30])])
    check_rows(backends, compute, values.view(3, -1), 2e-6, batch_sizes[-2:])
    assert compute(backends[0], torch.full((1, 3), torch.nan)).isnan().all()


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
        assert cache.keys.flatten(0, 1).any(2).nonzero()[:, 0].tolist() == [3, 16, 31]
