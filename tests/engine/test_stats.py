"""What the core counts, and when."""

import time

from support.engines import engine_for, make_requests, params, play, random_ids, step


def test_prompt_tokens_are_counted_chunk_by_chunk_and_once(tiny):
    flags = {"enforce_eager": True, "max_num_batched_tokens": 32, "max_num_seqs": 4, "enable_prefix_caching": False}
    with engine_for(tiny, **flags) as engine:
        (request,) = make_requests(engine, [(random_ids(100), params(max_tokens=3))])
        began = time.monotonic()
        engine.add(request)
        seen, last = [], None
        while engine.has_work:
            assert 0 < engine.stats().current_step_seconds < time.monotonic() - began
            began = time.monotonic()
            for last in engine.step():
                assert (last.stats is None) == (last.finish_reason is None)
            stats = engine.stats()
            seen.append((stats.counters.prompt_tokens, stats.pending_prompt_tokens))
            if len(seen) == 2:
                engine.preempt_newest()
        assert list(dict.fromkeys(seen)) == [(32, 68), (64, 36), (96, 4), (100, 0)]
        assert last.stats.preemptions == 1 and min(last.stats) > 0
        assert stats.steps_by_tokens == {32: 3, 8: 1, 1: 2}
        assert stats.current_step_seconds == 0


def test_cached_tokens_are_prompt_tokens_but_not_computed_ones(tiny):
    with engine_for(tiny, enforce_eager=True, max_num_batched_tokens=32, max_num_seqs=4) as engine:
        play(engine, [(random_ids(40), params(n=3, temperature=1))])
        counters = engine.stats().counters
        assert (counters.prompt_tokens, counters.computed_prompt_tokens) == (3 * 40, 40 + 2 * 8)

        (aborted,) = make_requests(engine, [(random_ids(100), params())])
        engine.add(aborted)
        step(engine)
        engine.abort([aborted.id])
        step(engine)
        assert engine.stats().counters.prompt_tokens == counters.prompt_tokens + 32


def test_what_a_preempted_request_finds_of_its_own_is_no_prefix_hit(tiny):
    prompts = [(random_ids(18 + index, index), params(max_tokens=40)) for index in range(5)]
    with engine_for(tiny, enforce_eager=True, num_gpu_blocks_override=11, max_num_seqs=8) as engine:
        for request in make_requests(engine, prompts):
            engine.add(request)
        cached = set()
        while engine.has_work:
            cached |= {update.state.num_cached_tokens for update in step(engine)}
        counters = engine.stats().counters
    assert counters.preemptions > 0
    assert (cached, counters.prefix_cache_hits) == ({0}, 0)
    assert counters.prefix_cache_queries == counters.prompt_tokens == sum(len(prompt) for prompt, _ in prompts)
