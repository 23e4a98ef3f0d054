"""Random arrivals, aborts and stops on a small cache, under random flags."""

import random

import pytest

from support.engines import MODES, engine_for, make_requests, params, random_ids, reference, step
from support.tiny import write_tiny_llama
from surefoot.outputs import CompletionOutput, append_delta

CONTEXT = 96


@pytest.fixture(scope="module")
def drafters(tiny, tmp_path_factory):
    stranger = write_tiny_llama(tmp_path_factory.mktemp("stranger"), seed=5, num_hidden_layers=1)
    return [None, None, {"method": "ngram", "prompt_lookup_min": 1}, {"model": tiny}, {"model": stranger}]


def random_prompt(generator, index):
    stem = random_ids(60, generator.randrange(3))[: generator.randrange(50)]
    overrides = {
        "max_tokens": generator.choice([3, 4, 20, 45, None]),
        "n": generator.choice([1, 1, 2]),
        "ignore_eos": generator.random() < 0.5,
        "logprobs": generator.choice([None, 0, 3]),
        "stop": generator.choice([None, ["ab", "e"]]),
        "stop_token_ids": generator.choice([None, list(range(100, 120))]),
    }
    return stem + random_ids(generator.randrange(1, 12), index), params(index, **overrides)


@pytest.mark.parametrize("seed", range(20))
def test_random_traffic(tiny, drafters, seed):
    generator = random.Random(seed)
    drafter = drafters[seed % len(drafters)]
    flags = {
        "max_model_len": CONTEXT,
        "num_gpu_blocks_override": generator.randrange(6, 10),
        "max_num_seqs": generator.randrange(3, 9),
        "max_num_batched_tokens": generator.choice([7, 16, 64]),
        "async_scheduling": generator.random() < 0.8,
        "speculative_config": drafter and drafter | {"num_speculative_tokens": generator.choice([1, 2, 5, 17])},
    }
    if drafter:
        flags["speculative_config"]["enable_adaptive_verification"] = seed // len(drafters) % 2 == 1
    prompts = [random_prompt(generator, index) for index in range(24)]
    with engine_for(tiny, generator.choice(MODES), **flags) as engine:
        if drafter:
            engine.drafting.dictate([random.Random(seed + at // 3).choice([0, 0, 1, 2, 17]) for at in range(100)])
        replies = {request: CompletionOutput(request.index) for request in make_requests(engine, prompts)}
        arriving, live, aborted = list(replies), [], set()
        while arriving or engine.has_work:
            while arriving and generator.random() < 0.5:
                live.append(arriving.pop(0))
                engine.add(live[-1])
            if live and generator.random() < 0.03:
                victim = live[generator.randrange(len(live))]
                aborted.update(request for request in live if request.id == victim.id)
                live = [request for request in live if request not in aborted]
                engine.abort([victim.id])
            if generator.random() < 0.03:
                engine.preempt_newest()
            for update in step(engine):
                assert update.request in live and update.error is None
                append_delta(replies[update.request], update.delta)
                if update.final:
                    live.remove(update.request)
        stats = engine.stats()

    assert (live, stats.running, stats.waiting, stats.used_blocks) == ([], 0, 0, 0)
    assert aborted and stats.counters.prefix_cache_hits and stats.counters.preemptions
    for (request, reply), expected in zip(
        replies.items(), reference(tiny, prompts, max_model_len=CONTEXT), strict=True
    ):
        if request in aborted:
            assert reply.token_ids == expected.token_ids[: len(reply.token_ids)]
        else:
            assert reply == expected
    if drafter == {"model": tiny}:
        assert stats.acceptance.accepted_tokens == stats.acceptance.draft_tokens > 0
