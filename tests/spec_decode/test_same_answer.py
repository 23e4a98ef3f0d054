"""Drafts never change the answer."""

import pytest

from support.engines import (
    FIXED_DRAFTS,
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
)

# With few tokens to choose from, prompt lookup finds matches and some of them come true.
REPETITIVE = [(random_ids(12, index, 8), params(index, allowed_token_ids=[4, 5, 6])) for index in range(5)]
SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 64}


@pytest.fixture(params=["ngram", "draft_model"])
def drafter(request, cousin):
    keys = {"prompt_lookup_min": 1} if request.param == "ngram" else {"model": cousin}
    return lambda k: {"method": request.param, "num_speculative_tokens": k, **keys, **FIXED_DRAFTS}


@pytest.mark.parametrize("k", [1, 3, 7])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_every_drafter_mode_depth_and_length(tiny, drafter, mode, depth, k):
    everyone = [*REPETITIVE, *crowd(5)]
    with engine_for(tiny, mode, async_scheduling=depth == 2, speculative_config=drafter(k), **SMALL) as engine:
        hold_device_for_two_steps(engine)
        assert play(engine, everyone) == reference(tiny, everyone)
        for alone in (REPETITIVE[0], everyone[8]):
            assert play(engine, [alone]) == reference(tiny, [alone])
        stats = engine.stats()
        assert 0 < stats.acceptance.accepted_tokens < stats.acceptance.draft_tokens
        assert (stats.counters.overlapped_steps > 0) == (depth == 2)
        assert paths_taken(engine) == PATHS[mode]
        if drafter(k)["method"] == "draft_model":
            assert paths_taken(engine, "drafter") == PATHS[mode]


@pytest.mark.parametrize("mode", ["FULL", "FULL_DECODE_ONLY", "PIECEWISE"])
def test_a_prompt_of_one_plus_k_tokens_beside_verifications(tiny, drafter, mode):
    # With two rows, the third prompt is admitted while the second request is verifying.
    prompts = [(random_ids(5), params(0, max_tokens=3)), REPETITIVE[1], (random_ids(4, 2), params(2))]
    with engine_for(tiny, mode, max_num_seqs=2, speculative_config=drafter(3)) as engine:
        planned, launch = [], engine.runner.execute_model
        engine.runner.execute_model = lambda plan: (planned.append(plan.batch), launch(plan))[1]
        assert play(engine, prompts) == reference(tiny, prompts)
    assert ([4, 4], [False, True]) in [(batch.planned_lens.tolist(), batch.prefill.tolist()) for batch in planned]


@pytest.mark.parametrize("prompt_len", range(24, 32))
def test_no_room_for_a_whole_block_at_the_end_of_context_and_cache(tiny, drafter, prompt_len):
    prompts = [(random_ids(prompt_len, 0, 6), params(1, max_tokens=None, allowed_token_ids=[4, 5]))] * 2
    with engine_for(tiny, num_gpu_blocks_override=2, max_num_seqs=2, speculative_config=drafter(7)) as engine:
        assert play(engine, prompts) == reference(tiny, prompts, max_model_len=32)
        assert (engine.stats().acceptance.draft_tokens > 0) == (prompt_len < 30)


def test_a_crowd_too_large_for_all_its_drafts_verifies_fewer(tiny, drafter):
    with engine_for(tiny, max_num_batched_tokens=12, speculative_config=drafter(7)) as engine:
        assert play(engine, REPETITIVE * 3) == reference(tiny, REPETITIVE * 3)
        assert engine.stats().acceptance.accepted_tokens > 0
        assert paths_taken(engine) == {"full"}


@pytest.mark.parametrize("ending", ["max_tokens", "stop_token_ids", "stop", "eos"])
def test_a_reply_ends_at_each_place_of_an_accepted_block(tiny, ending):
    letters = {"allowed_token_ids": [1, *range(260, 320)], "frequency_penalty": 2.0, "presence_penalty": 2.0}
    (whole,) = reference(tiny, [([5], params(0, max_tokens=12, logit_bias={1: -100}, **letters))])
    with engine_for(
        tiny, max_num_seqs=2, speculative_config={"model": tiny, "num_speculative_tokens": 4, **FIXED_DRAFTS}
    ) as engine:
        for length in range(3, 12):
            rule = {
                "max_tokens": {"max_tokens": length},
                "stop_token_ids": {"stop_token_ids": [whole.token_ids[length - 1]]},
                "stop": {"stop": whole.text[2 * length - 5 : 2 * length - 1]},
                "eos": {"logit_bias": {1: 100}, "min_tokens": length - 1, "ignore_eos": False},
            }[ending]
            prompts = [([5], params(0, **{"logit_bias": {1: -100}} | letters | rule))]
            generated = engine.stats().counters.generation_tokens
            (reply,) = play(engine, prompts)
            assert [reply] == reference(tiny, prompts)
            assert len(reply.token_ids) == len(reply.logprobs) == length
            assert engine.stats().counters.generation_tokens - generated == length
        acceptance = engine.stats().acceptance
        assert acceptance.accepted_tokens == acceptance.draft_tokens > 0
