"""No fast path changes the answer: each run equals the reference run, and the counters show that the path ran."""

import pytest
import torch

from support.engines import (
    MODES,
    PATHS,
    crowd,
    engine_for,
    hold_device_for_two_steps,
    params,
    paths_taken,
    play,
    random_ids,
    reference,
    runner_report,
)
from support.tiny import write_tiny_llama


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_and_depth_with_padded_batches(tiny, mode, depth):
    with engine_for(tiny, mode, async_scheduling=depth == 2) as engine:
        hold_device_for_two_steps(engine)
        for count in (1, 3, 5, 9):
            assert play(engine, crowd(count)) == reference(tiny, crowd(count))
        report = engine.graph_report()
        assert paths_taken(engine) == PATHS[mode]
        assert (report["async_depth"], report["overlapped_steps"] > 0) == (depth, depth == 2)
        assert sum(runner_report(engine)["steps"].values()) == engine.stats().counters.steps


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_torch_attention_is_always_a_break(tiny, mode, depth):
    with engine_for(
        tiny, mode, attention_backend="torch", async_scheduling=depth == 2, max_num_batched_tokens=32
    ) as engine:
        assert play(engine, crowd(5)) == reference(tiny, crowd(5), attention_backend="torch")
        assert paths_taken(engine) == ({"eager"} if mode == "NONE" else {"piecewise"})


@pytest.mark.parametrize("max_num_seqs", [2, 3, 20])
def test_batch_sizes(tiny, max_num_seqs):
    with engine_for(tiny, max_num_seqs=max_num_seqs) as engine:
        assert play(engine, crowd(23)) == reference(tiny, crowd(23))
        assert engine.stats().counters.batched_steps > 0
        assert paths_taken(engine) == {"full"}


def test_more_sampled_rows_than_one_slab_of_logits(tiny):
    prompts = [(random_ids(2, index), params(index, max_tokens=3)) for index in range(200)]
    with engine_for(tiny) as engine:
        assert play(engine, prompts) == reference(tiny, prompts)
        assert engine.stats().counters.steps == 3


@pytest.mark.parametrize("chunk", [1, 5, 16, 17, 100])
def test_chunk_sizes(tiny, chunk):
    prompts = [(random_ids(300), params(0)), *crowd(3)]
    with engine_for(tiny, max_num_batched_tokens=chunk) as engine:
        assert play(engine, prompts) == reference(tiny, prompts)
        assert engine.stats().counters.chunked_prefills >= 299 // chunk


@pytest.mark.parametrize("block_size", [32, 48])
def test_block_sizes(tiny, block_size):
    prompts = [(random_ids(300), params(0)), *crowd(3)]
    with engine_for(tiny, block_size=block_size) as engine:
        assert play(engine, prompts) == reference(tiny, prompts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_dtypes(tmp_path, dtype):
    model = write_tiny_llama(tmp_path, dtype=dtype)
    with engine_for(model, max_num_seqs=8) as engine:
        assert play(engine, crowd(5)) == reference(model, crowd(5))
        assert paths_taken(engine) == {"full"}


@pytest.mark.parametrize("mode", MODES)
def test_steps_of_eight_tokens_in_every_shape(tiny, mode):
    with engine_for(tiny, mode) as engine:
        for count in (1, 2, 4, 8):
            prompts = [(random_ids(8 // count, index), params(index)) for index in range(count)]
            assert play(engine, prompts) == reference(tiny, prompts)
        assert paths_taken(engine) == PATHS[mode]


def test_a_batch_above_the_largest_graph_is_counted_as_eager(tiny):
    prompts = [(random_ids(1, index), params(index, max_tokens=3 if index < 3 else 10)) for index in range(6)]
    with engine_for(tiny, cudagraph_capture_sizes=[1, 4]) as engine:
        assert play(engine, prompts) == reference(tiny, prompts)
        assert runner_report(engine)["steps"] == {"full": 7, "piecewise": 0, "eager": 3}


@pytest.mark.parametrize("length", [15, 16, 17, 127, 128, 129])
def test_prefix_hits(tiny, length):
    prompt = [(random_ids(length), params(1, max_tokens=40))]
    with engine_for(tiny, max_num_seqs=4) as engine:
        (cold,) = play(engine, prompt)
        assert engine.stats().counters.prefix_cache_hits == 0
        assert [cold] == play(engine, prompt) == reference(tiny, prompt)
        hits = (length - 1) // 16 * 16
        assert engine.stats().counters.prefix_cache_hits == hits

        next_turn = [(prompt[0][0] + cold.token_ids, params(2))]
        assert play(engine, next_turn) == reference(tiny, next_turn)
        assert engine.stats().counters.prefix_cache_hits == hits + (length + 39) // 16 * 16


def test_equal_blocks_after_different_beginnings_are_not_shared(tiny):
    prompts = [(random_ids(16, seed) + random_ids(33), params(0)) for seed in (1, 2)]
    with engine_for(tiny) as engine:
        assert [play(engine, [prompt])[0] for prompt in prompts] == reference(tiny, prompts)
        assert engine.stats().counters.prefix_cache_hits == 0


@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_preemption_with_a_step_in_flight(tiny, mode, prefix_caching):
    prompts = [(random_ids(10 + index, index), params(index, max_tokens=60)) for index in range(5)]
    flags = {"num_gpu_blocks_override": 7, "enable_prefix_caching": prefix_caching, "max_num_seqs": 8}
    with engine_for(tiny, mode, **flags) as engine:
        hold_device_for_two_steps(engine)
        assert play(engine, prompts) == reference(tiny, prompts)
        counters = engine.stats().counters
        assert counters.preemptions > 2
        assert counters.overlapped_steps > 0
        assert counters.generation_tokens == 5 * 60


def test_a_penalty_sees_the_token_in_flight(tiny):
    # Two tokens take turns as each is penalised, so a count that lagged by one would change their order.
    prompts = [([5], params(0, logit_bias={50: 100, 60: 100}, frequency_penalty=2, max_tokens=30))]
    with engine_for(tiny) as engine:
        hold_device_for_two_steps(engine)
        (reply,) = play(engine, prompts)
        assert [reply] == reference(tiny, prompts)
        assert set(reply.token_ids) == {50, 60}
        assert engine.stats().counters.overlapped_steps > 0


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_request_may_fill_the_whole_cache(tiny, blocks):
    prompts = [(random_ids(5), params(0, max_tokens=None))] * 2
    with engine_for(tiny, num_gpu_blocks_override=blocks) as engine:
        replies = play(engine, prompts)
        assert replies == reference(tiny, prompts, max_model_len=16 * blocks)
        assert (len(replies[0].token_ids), replies[0].finish_reason) == (16 * blocks - 5, "length")


@pytest.mark.parametrize("drafts", [False, True])
def test_a_cache_of_exactly_one_context_and_prompts_that_fill_it(tiny, drafts):
    prompts = [(random_ids(length), params(1, max_tokens=100, n=2)) for length in (47, 32, 47, 40)]
    drafter = {"model": str(tiny), "num_speculative_tokens": 7, "enable_adaptive_verification": False}
    flags = {"max_num_seqs": 2, "enforce_eager": True, "speculative_config": drafter if drafts else {"method": "none"}}
    with engine_for(tiny, max_model_len=48, num_gpu_blocks_override=3, **flags) as engine:
        replies = play(engine, prompts)
    assert replies == reference(tiny, prompts, max_model_len=48)
    assert [len(reply.token_ids) for reply in replies[::2]] == [1, 16, 1, 8]
