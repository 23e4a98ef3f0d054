"""Layers with a sliding window release their blocks, and no bit of an answer depends on that."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from support.engines import (
    FIXED_DRAFTS,
    PATHS,
    engine_for,
    hold_device_for_two_steps,
    make_requests,
    params,
    paths_taken,
    play,
    random_ids,
    reference,
)
from support.families import tiny_family, write_family
from support.resident import resident_bytes
from support.tiny_drafters import write_tiny_drafter
from surefoot.config.options import EngineOptions
from surefoot.engine import memory
from surefoot.errors import ConfigError
from surefoot.scheduler import cache_groups
from surefoot.server.logs import status_line
from surefoot.server.metrics import EngineMetrics
from surefoot.verify.local import verify

INKLING, WINDOW, CONTEXT = "InklingForCausalLM", 21, 192
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "cudagraph_capture_sizes": [4, 28], "max_model_len": CONTEXT}
PROMPTS = [
    (random_ids(70) + random_ids(length, index), params(index, max_tokens=40))
    for index, length in enumerate([50, 3, 27, 9, 80])
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("windowed"), INKLING, sliding_window_size=WINDOW, vocab_size=320)


@pytest.fixture(scope="module")
def expected(model):
    """From an engine that releases nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_groups.SlidingWindowGroup, "release_before", lambda *_: None)
        return reference(model, PROMPTS)


@pytest.fixture(autouse=True)
def small_margin(monkeypatch):
    monkeypatch.setattr(cache_groups, "WINDOW_MARGIN", 16)


def poison_released_blocks(engine):
    """Their places in the block table become wild, and those that no hit may use are filled with NaN."""
    group, runner = engine._kv_cache_manager.window, engine.runner
    caches = [each.buffers.kv_caches[index] for each in runner.graph_runners for index in each.buffers.window_caches]
    release = group.release_before

    def fill(blocks):
        for cache in caches:
            cache.keys[blocks] = cache.values[blocks] = math.nan

    def release_and_poison(row, position):
        release(row, position)
        runner.requests.write_blocks(row, 0, np.full(group._windows[row].first, 1 << 20, np.int32), windowed=True)
        runner.backend.run_eagerly(partial(fill, list(group.pool._empty)))

    group.release_before = release_and_poison


def with_window_blocks(monkeypatch, count):
    monkeypatch.setattr(memory._Groups, "divide", lambda *_: memory.Blocks(100, count))


@pytest.mark.parametrize(("mode", "depth"), [("NONE", 1), ("FULL", 2), ("FULL_AND_PIECEWISE", 2)])
def test_released_blocks_are_never_read_and_prefixes_still_hit(model, expected, mode, depth):
    with engine_for(model, mode, async_scheduling=depth == 2, **SMALL) as engine:
        poison_released_blocks(engine)
        hold_device_for_two_steps(engine)
        assert play(engine, PROMPTS) == expected
        assert paths_taken(engine) == PATHS[mode]
        first = engine.stats()
        assert play(engine, PROMPTS) == expected
        hits = engine.stats().counters.prefix_cache_hits - first.counters.prefix_cache_hits
    assert first.window.released_blocks > 20 and first.window.used_blocks == 0
    assert (first.counters.overlapped_steps > 0) == (depth == 2)
    assert first.counters.prefix_cache_hits >= 64
    assert hits == sum((len(prompt) - 1) // 16 * 16 for prompt, _ in PROMPTS)


def test_the_reference_attention_reads_no_released_block(model):
    prompts, flags = [(random_ids(70), params(max_tokens=3))], {"attention_backend": "torch"}
    with engine_for(model, enforce_eager=True, **SMALL, **flags) as engine:
        poison_released_blocks(engine)
        assert play(engine, prompts) == reference(model, prompts, **flags)
        assert engine.stats().window.released_blocks == 3


@pytest.mark.parametrize(
    ("method", "window_blocks"), [("lookup", 100), ("lookup", 5), ("itself", 5), ("lagging", 100), ("dflash", 9)]
)
def test_drafts_roll_back_only_into_blocks_that_are_held(model, expected, tmp_path, monkeypatch, method, window_blocks):
    drafter = {
        "lookup": {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 15, **FIXED_DRAFTS},
        "itself": {"model": model, "num_speculative_tokens": 5, **FIXED_DRAFTS},
        "lagging": {"model": model, "num_speculative_tokens": 3},
        "dflash": {"model": tmp_path, "num_speculative_tokens": 3, **FIXED_DRAFTS},
    }[method]
    if method == "dflash":
        write_tiny_drafter(tmp_path, model, "dflash", layers="sliding")
    with_window_blocks(monkeypatch, window_blocks)
    with engine_for(model, "FULL", speculative_config=drafter, **SMALL) as engine:
        poison_released_blocks(engine)
        if method == "lagging":  # By more than a window.
            engine.drafting.dictate([0] * 25 + [3] * 25)
        assert play(engine, PROMPTS) == expected
        stats, (target, *drafters) = engine.stats(), (each.buffers for each in engine.runner.graph_runners)
    assert all(each.window_caches == (target.window_caches if method == "itself" else set()) for each in drafters)
    drafts, accepted = stats.acceptance.draft_tokens, stats.acceptance.accepted_tokens
    assert drafts > 10 and (accepted == drafts) == (method in ("itself", "lagging"))
    assert stats.window.released_blocks > 20


@pytest.mark.parametrize(("window_blocks", "chunk", "caching"), [(3, 64, True), (7, 24, True), (7, 24, False)])
def test_a_small_window_group_cuts_chunks_and_preempts(model, expected, monkeypatch, window_blocks, chunk, caching):
    """Three blocks are the fewest that hold a window, and leave no room for a second request."""
    with_window_blocks(monkeypatch, window_blocks)
    flags = SMALL | {"max_num_batched_tokens": chunk, "enable_prefix_caching": caching}
    with engine_for(model, enforce_eager=True, **flags) as engine:
        poison_released_blocks(engine)
        assert play(engine, PROMPTS[:1]) == expected[:1]
        assert engine.stats().counters.preemptions == 0
        assert play(engine, PROMPTS) == expected
        assert (engine.stats().counters.preemptions > 0) == (window_blocks > 3)


def test_a_cache_of_exactly_one_context(model, caplog):
    prompts = [(random_ids(150), params(max_tokens=CONTEXT - 150, prompt_logprobs=1)), *PROMPTS[:2]]
    full, window = (2 * 2 * head_dim * 4 * 16 for head_dim in (16, 8))
    needed, flags = 12 * full + 3 * window, SMALL | {"enforce_eager": True, "max_num_batched_tokens": 64}
    with pytest.raises(ConfigError, match=f"too few for a request of 192, which needs {needed:,} bytes"):
        engine_for(model, kv_cache_memory_bytes=needed - 1, **flags)
    with engine_for(model, kv_cache_memory_bytes=needed, **flags) as engine:
        poison_released_blocks(engine)
        assert (engine.stats().total_blocks, engine.stats().window.total_blocks) == (12, 3)
        assert play(engine, prompts) == reference(model, prompts)
    assert "room for only 48 tokens, so long prompts go in short chunks" in caplog.text
    with engine_for(model, kv_cache_memory_bytes=needed, **flags | {"max_model_len": None}) as engine:
        assert (engine.info.max_model_len, engine.stats().window.total_blocks) == (144, 9)


def test_every_layer_may_have_a_window(tmp_path):
    model = write_family(tmp_path, INKLING, local_layer_ids=[0, 1], sliding_window_size=WINDOW)
    with engine_for(model, kv_cache_memory_bytes=8 * 4096, **SMALL) as engine:
        poison_released_blocks(engine)
        assert play(engine, PROMPTS[:3]) == reference(model, PROMPTS[:3])
        stats = engine.stats()
    assert stats.window.total_blocks == 8 and stats.window.released_blocks > 10


@pytest.mark.cpu_backend
def test_at_16000_tokens_the_cache_holds_under_a_third_and_says_so(tmp_path, monkeypatch, caplog):
    """With Gemma 3's window, and its five such layers to a full one."""
    monkeypatch.undo()
    caplog.set_level("INFO")
    heads = {"head_dim": 16, "swa_head_dim": 16, "swa_num_attention_heads": 2, "num_attention_heads": 2}
    layers = {"num_hidden_layers": 6, "local_layer_ids": [0, 1, 2, 3, 4], "dense_mlp_idx": 6}
    model = write_family(tmp_path, INKLING, sliding_window_size=1024, max_position_embeddings=32768, **heads, **layers)
    prompt, block_bytes = random_ids(15_990), 16 * 2 * 16 * 2 * 4
    with engine_for(model, max_num_seqs=2, cudagraph_capture_sizes=[1]) as engine:
        (request,) = make_requests(engine, [(prompt, params(max_tokens=12))])
        engine.add(request)
        while len(request.token_ids) < 16_000:
            engine.step()
        stats, caches = engine.stats(), engine.runner.graph_runners[0].buffers.kv_caches
        metrics = EngineMetrics("a", SimpleNamespace(engine=0), engine.options, [])._cache(stats)
        samples = [sample for metric in metrics for sample in metric.samples]
        assert sum(resident_bytes(cache.keys) + resident_bytes(cache.values) for cache in caches) < 2000 * block_bytes
        engine.abort([request.id])
        play(engine, [(prompt + random_ids(20), params(max_tokens=1))])
        assert engine.stats().counters.prefix_cache_hits == 15_984
    metrics = {sample.name: sample for sample in samples}
    assert (stats.used_blocks, stats.window.used_blocks) == (1000, 64)
    assert metrics["surefoot:kv_cache_used_bytes"].value == (1000 + 5 * 64) * block_bytes
    assert metrics["surefoot:window_released_blocks_total"].value == 936
    assert metrics["vllm:kv_cache_usage_perc"].value == max(1000 / stats.total_blocks, 64 / stats.window.total_blocks)
    assert metrics["vllm:cache_config_info"].labels["sliding_window"] == "1024"
    assert f"sliding windows {64 / stats.window.total_blocks:.1%} used" in status_line(stats, stats, 1, 16)
    assert f"each request's last 1,024, and {stats.window.total_blocks * 16:,} in all" in caplog.text


def test_a_window_as_long_as_the_context_needs_no_group():
    with engine_for(tiny_family(INKLING), enforce_eager=True, max_model_len=9) as engine:
        assert engine.stats().window is None
        assert engine.runner.requests.window_table is None


@pytest.mark.parametrize("full_layers", [0, 1, 10, 52])
@pytest.mark.parametrize("window", [128, 1024, 30_000])
def test_neither_short_requests_nor_long_ones_starve(full_layers, window):
    sizes, budget = memory.Blocks(full_layers << 17, 52 << 17), 200 << 30
    capacity = memory.Capacity(256, 512, 131_072, 8, 16, 0, 15, sliding_window=window)
    groups = memory._Groups(sizes, capacity, context_is_given=False)
    blocks, one = groups.divide(budget, memory.Blocks(1 << 30, 1 << 30)), groups.one_request
    assert 0.99 * budget < blocks.total(sizes) <= budget
    assert blocks.window <= blocks.full
    assert blocks.window > budget / sum(sizes) / 2
    assert min(blocks.full / one.full, blocks.window / one.window) > budget / one.total(sizes) / 2


def test_verify_outruns_a_window_that_is_wider_than_a_chunk(tmp_path):
    model = write_family(tmp_path, INKLING, sliding_window_size=120, vocab_size=320)
    verdict = verify(EngineOptions(model=model, **SMALL))
    assert [(path.ran, path.same) for path in verdict.paths if path.name == "sliding window"] == [(True, True)]
