"""State cannot be cut back as keys can, so each way of going back gets a test of its own."""

import pytest
from safetensors.torch import load_file, save_file

from support.engines import crowd, engine_for, make_requests, params, play, random_ids, reference, step
from support.families import tiny_family, write_family
from surefoot.engine import memory
from surefoot.outputs import CompletionOutput, append_delta

QWEN35 = "Qwen3_5ForCausalLM"
SMALL = {"max_num_seqs": 4, "cudagraph_capture_sizes": [64]}


@pytest.fixture(scope="module")
def model():
    return tiny_family(QWEN35)


@pytest.fixture(scope="module")
def partly_right(tmp_path_factory):
    """The same model with a damaged layer."""
    file = write_family(tmp_path_factory.mktemp("drafter"), QWEN35) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.2.mlp.down_proj.weight"] *= 0.5
    save_file(tensors, file)
    return file.parent


def drafts(drafter, count):
    return {
        "speculative_config": {"model": drafter, "num_speculative_tokens": count, "enable_adaptive_verification": False}
    }


def cached_tokens(engine, model, *prompts):
    before = engine.stats().counters.prefix_cache_hits
    requests = [(prompt, params(1, max_tokens=6)) for prompt in prompts]
    assert play(engine, requests) == reference(model, requests)
    return engine.stats().counters.prefix_cache_hits - before


@pytest.mark.parametrize("chunk", [1, 2, 3, 5, 17])
def test_chunks_shorter_and_longer_than_the_convolution(model, chunk):
    with engine_for(model, max_num_batched_tokens=chunk) as engine:
        assert play(engine, crowd(4)) == reference(model, crowd(4))
        assert engine.stats().counters.chunked_prefills > 0


@pytest.mark.parametrize("count", [1, 3, 7])
def test_rejected_drafts_leave_no_trace_in_the_target_or_the_drafter(model, partly_right, count):
    def accepted(**flags):
        with engine_for(model, **drafts(partly_right, count), **flags) as engine:
            assert play(engine, crowd(4)) == reference(model, crowd(4))
            return engine.stats().acceptance

    together = accepted(**SMALL)
    assert 10 < together.accepted_tokens < together.draft_tokens - 3
    assert together == accepted(enforce_eager=True, async_scheduling=False, max_num_seqs=1)


@pytest.mark.parametrize("drafted", [False, True])
def test_preemption_with_a_step_in_flight(model, partly_right, drafted):
    flags = drafts(partly_right, 3) if drafted else {}
    with engine_for(model, num_gpu_blocks_override=6, max_model_len=64, **SMALL, **flags) as engine:
        assert play(engine, crowd(6)) == reference(model, crowd(6))
        assert engine.stats().counters.preemptions > 0


@pytest.mark.parametrize("length", [15, 16, 17, 127, 128, 129])
def test_a_prompt_and_its_sequel_start_from_a_snapshot_that_serves_the_drafter_too(model, length):
    prompt, expected = random_ids(length), (length - 1) // 16 * 16
    with engine_for(model, **drafts(model, 3), **SMALL) as engine:
        assert cached_tokens(engine, model, prompt) == 0
        assert cached_tokens(engine, model, prompt) == expected
        assert cached_tokens(engine, model, prompt + random_ids(30)) == expected
        acceptance = engine.stats().acceptance
    assert acceptance.accepted_tokens == acceptance.draft_tokens > 0


def test_a_shared_start_gets_a_snapshot_from_the_second_prompt_that_has_it(model):
    first, second, third, fourth = (random_ids(40) + random_ids(30, seed) for seed in range(4))
    with engine_for(model, **SMALL) as engine:
        assert cached_tokens(engine, model, first) == 0
        # The third joins the step that makes the snapshot, so it must not start from it.
        assert cached_tokens(engine, model, second, third) == 0
        assert cached_tokens(engine, model, fourth) == 32


@pytest.mark.parametrize("step_tokens", [64, 512])
def test_the_choices_of_a_prompt_share_one_prefill(model, step_tokens):
    prompts = [(random_ids(200), params(1, n=4, max_tokens=4))]
    with engine_for(model, max_num_batched_tokens=step_tokens, **SMALL) as engine:
        assert play(engine, prompts) == reference(model, prompts)
        assert engine.stats().counters.prefix_cache_hits == 3 * 192


def test_the_oldest_snapshot_gives_way(model, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_SNAPSHOTS", 2)
    prompts = [random_ids(20, seed) for seed in range(3)]
    with engine_for(model, **SMALL) as engine:
        assert cached_tokens(engine, model, *prompts) == 0
        assert [cached_tokens(engine, model, prompt) for prompt in reversed(prompts)] == [16, 16, 0]


def test_a_row_that_an_abort_frees_mid_step_starts_afresh(model):
    with engine_for(model, max_num_seqs=1) as engine:
        dropped, kept = make_requests(engine, crowd(2))
        engine.add(dropped)
        engine.add(kept)
        engine.step()
        engine.abort([dropped.id])
        reply = CompletionOutput(0)
        while engine.has_work:
            for update in step(engine):
                append_delta(reply, update.delta)
    assert [reply] == reference(model, crowd(2)[1:])
