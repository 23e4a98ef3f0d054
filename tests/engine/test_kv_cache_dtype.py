"""The promise with an FP8 KV cache, and the layers that it leaves out."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.engines import FIXED_DRAFTS, crowd, engine_for, params, paths_taken, play, random_ids, reference
from support.families import tiny_family, write_family
from surefoot.ops.paged_attention import FP8_CODES

FP8 = {"kv_cache_dtype": "fp8"}
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "cudagraph_capture_sizes": [28]}


def in_fp8(engine):
    """For the target and then its drafter, which of the KV caches are."""
    runners = engine.runner.graph_runners
    return [[cache.keys.dtype == FP8_CODES for cache in runner.buffers.kv_caches] for runner in runners]


@pytest.mark.parametrize("architecture", ["GptOssForCausalLM", "DeepseekV2ForCausalLM"], ids=["windows", "MLA"])
def test_graphs_batches_chunks_drafts_and_prefix_hits(architecture):
    model, prompts = tiny_family(architecture), [(random_ids(150), params(0)), *crowd(3)]
    drafter = {"model": model, "num_speculative_tokens": 3, **FIXED_DRAFTS}
    with engine_for(model, speculative_config=drafter, **FP8, **SMALL) as engine:
        assert play(engine, prompts) == play(engine, prompts) == reference(model, prompts, **FP8)
        assert [set(caches) for caches in in_fp8(engine)] == [{True}, {True}]
        stats = engine.stats()
        assert paths_taken(engine) == {"full"} and stats.acceptance.accepted_tokens > 15
        assert min(stats.counters.batched_steps, stats.counters.chunked_prefills, stats.counters.prefix_cache_hits) > 0


def test_preemption_with_torch_attention(tiny):
    flags, prompts = {"attention_backend": "torch", **FP8}, [(random_ids(28, i), params(i)) for i in range(3)]
    with engine_for(tiny, num_gpu_blocks_override=6, max_model_len=64, **flags, **SMALL) as engine:
        assert play(engine, prompts) == reference(tiny, prompts, **flags)
        assert engine.stats().counters.preemptions > 0


def test_the_same_memory_holds_twice_the_tokens_under_another_fingerprint(tiny):
    blocks, fingerprints = [], []
    for dtype in ("auto", "fp8_e4m3"):
        flags = {"dtype": "bfloat16", "kv_cache_dtype": dtype, "kv_cache_memory_bytes": 1 << 20}
        with engine_for(tiny, enforce_eager=True, **flags) as engine:
            caches = engine.runner.graph_runners[0].buffers.kv_caches
            parts = [part for cache in caches for part in (cache.keys, cache.values, cache.scales) if part is not None]
            assert 0.99 < sum(part.nbytes for part in parts) / (1 << 20) <= 1
            blocks.append(len(caches[0].keys))
            fingerprints.append(engine.info.fingerprint)
    head_dim = caches[0].keys.shape[3]
    assert blocks[1] / blocks[0] == pytest.approx(2 * head_dim / (head_dim + 2), rel=0.01)
    assert fingerprints[0] != fingerprints[1]


@pytest.mark.cpu_backend
def test_a_large_key_bias_on_one_of_two_ranks_keeps_its_layer_out_on_both(tmp_path, caplog):
    model = write_family(tmp_path, "Qwen2ForCausalLM", dtype=torch.bfloat16)
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.0.self_attn.k_proj.bias"][-1] = -200
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    with engine_for(model, tensor_parallel_size=2, **FP8, **SMALL) as engine:
        assert play(engine, crowd(3)) == reference(model, crowd(3), **FP8)
    with engine_for(model, enforce_eager=True, **FP8) as engine:
        ((first, *others),) = in_fp8(engine)
    assert not first and set(others) == {True}
    assert f"1 of {1 + len(others)} attention layers keep their KV cache in the model's dtype" in caplog.text


def test_sparse_attention_says_that_it_has_no_effect(caplog):
    with engine_for(tiny_family("DeepseekV4ForCausalLM"), enforce_eager=True, **FP8) as engine:
        assert set(in_fp8(engine)[0]) == {False}
    assert "kv_cache_dtype fp8 has no effect" in caplog.text
