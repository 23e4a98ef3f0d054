"""Drafts with no model, which are on by default: alone, from earlier replies, and beside a model drafter."""

import random

import pytest

from support.drafts import drafts_by_anchor
from support.engines import (
    FIXED_DRAFTS,
    PATHS,
    crowd,
    engine_for,
    hold_device_for_two_steps,
    make_requests,
    params,
    paths_taken,
    play,
    random_ids,
    reference,
    run_to_the_end,
    runner_report,
)
from support.families import tiny_family
from support.tiny_drafters import write_tiny_drafter
from surefoot.ops.lookup import CERTAIN
from surefoot.scheduler import reply_cache
from surefoot.spec_decode.costs import RowCurve
from surefoot.spec_decode.lookup import LookupPolicy

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
# Their replies often repeat themselves, and often do not.
REPETITIVE = [(random_ids(12, n, 8), params(n, allowed_token_ids=[4, 5, 6], max_tokens=50)) for n in (0, 1, 2)]
UNLIKE_ITSELF = params(1, max_tokens=40, temperature=9, presence_penalty=2)
SUFFIX = {"method": "suffix", "num_speculative_tokens": 7, **FIXED_DRAFTS}


@pytest.mark.parametrize("mode", ["FULL", "FULL_DECODE_ONLY", "PIECEWISE"])
def test_with_no_flag_a_lookup_drafts_and_steps_overlap(tiny, steady_costs, mode):
    with engine_for(tiny, mode, speculative_config=None, **SMALL) as engine:
        hold_device_for_two_steps(engine)
        for prompts in (REPETITIVE[:1], REPETITIVE, crowd(5)):
            assert play(engine, prompts) == reference(tiny, prompts)
        stats = engine.stats()
        assert paths_taken(engine) == PATHS[mode] and runner_report(engine)["steps"]["eager"] < 8
    assert list(stats.drafting.drafters) == ["lookup"]
    assert 20 < stats.drafting.drafters["lookup"].accepted_tokens == stats.acceptance.accepted_tokens
    assert stats.counters.overlapped_steps > 0


def test_the_method_none_makes_no_drafts(tiny):
    with engine_for(tiny, speculative_config='{"method": "none"}', **SMALL) as engine:
        play(engine, REPETITIVE[:1])
        assert engine.stats().drafting is None and engine.stats().counters.steps == 50


def test_it_drafts_for_one_request_and_not_for_a_crowd(tiny, steady_costs):
    prompts = [([5], params(0, allowed_token_ids=[5], max_tokens=60))] * 8
    with engine_for(tiny, speculative_config=None) as engine:
        assert play(engine, prompts) == reference(tiny, prompts)
        lookup = engine.stats().drafting.drafters["lookup"]
        assert (lookup.in_use, lookup.reason, lookup.drafts) == (False, "busy", 0)
        assert play(engine, prompts[:1]) == reference(tiny, prompts[:1])
        lookup = engine.stats().drafting.drafters["lookup"]
        assert lookup.in_use and lookup.estimated_speedup > 2 and lookup.accepted_tokens > 40


def accepted_of(engine, model, prompt, **options):
    before, prompts = engine.stats().acceptance.accepted_tokens, [([prompt], UNLIKE_ITSELF)]
    replies, errors = run_to_the_end(engine, make_requests(engine, prompts, **options))
    assert not errors and replies == reference(model, prompts)
    return engine.stats().acceptance.accepted_tokens - before


def test_earlier_replies_serve_only_requests_with_the_same_salt(tiny, monkeypatch):
    monkeypatch.setattr(reply_cache, "MOST_OWNERS", 2)
    with engine_for(tiny, speculative_config=SUFFIX, **SMALL) as engine:
        found = [accepted_of(engine, tiny, 9, cache_salt=salt) > 30 for salt in "ababca"]
    assert found == [False, False, True, True, False, False]


def test_the_oldest_replies_give_way(tiny):
    """There is room for three of them."""
    with engine_for(tiny, speculative_config=SUFFIX | {"suffix_decoding_max_cached_requests": 1}, **SMALL) as engine:
        salts = "abacdeab"
        found = [accepted_of(engine, tiny, 9, cache_salt=salt) > 20 for salt in salts]
    assert found == [False, False, True, False, False, False, False, False]


@pytest.mark.parametrize(
    ("keys", "prefix_caching", "shared"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"method": "suffix"}, False, True),
        ({"method": "ngram"}, True, False),
        ({"suffix_decoding_max_cached_requests": 0}, True, False),
    ],
)
def test_when_replies_are_shared(tiny, keys, prefix_caching, shared):
    flags = {"speculative_config": keys | FIXED_DRAFTS, "enable_prefix_caching": prefix_caching, "enforce_eager": True}
    with engine_for(tiny, **flags, **SMALL) as engine:
        assert [accepted_of(engine, tiny, 9) > 20 for _ in range(2)] == [False, shared]


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "Qwen3_5ForCausalLM"])
@pytest.mark.parametrize("drafts", [[2], [3, 0, 0, 1, 0, 0, 0, 0, 3]], ids=["steady", "changing"])
def test_a_draft_model_that_was_spared_or_lagged_goes_on_as_if_it_had_not(architecture, drafts):
    model = tiny_family(architecture)
    with engine_for(model, speculative_config={"model": model, "num_speculative_tokens": 7}, **SMALL) as engine:
        engine.drafting.dictate(drafts, lookups=[7])
        for prompts in (REPETITIVE, REPETITIVE[1:] + crowd(3)):
            assert play(engine, prompts) == reference(model, prompts)
        itself, lookup = engine.stats().drafting.drafters.values()
    assert itself.accepted_tokens == itself.draft_tokens > 20
    assert lookup.draft_tokens > lookup.accepted_tokens > 40


@pytest.mark.parametrize("method", ["draft_model", "dflash"])
def test_a_sure_lookup_spares_the_model_drafter_its_passes(tiny, tmp_path, method):
    if method == "dflash":
        write_tiny_drafter(tmp_path, tiny, method)
    speculation = {"model": tmp_path if method == "dflash" else tiny, "num_speculative_tokens": 7}
    prompts = [([5] * 30, params(0, allowed_token_ids=[5], max_tokens=33))]
    with engine_for(tiny, speculative_config=speculation, **SMALL) as engine:
        engine.drafting.dictate([3], lookups=[7])
        replies, drafts = drafts_by_anchor(engine, prompts)
        assert replies == reference(tiny, prompts) and drafts == {}
        assert engine.stats().drafting.drafters["lookup"].accepted_tokens == 28
        drafts = drafts_by_anchor(engine, [([9], UNLIKE_ITSELF)])[1]
    assert len(drafts) > 5 and max(len(each) for made in drafts.values() for each in made) == 3


def speedup(true_cost, chance_of, requests=1, steps=3000):
    """On a simulated machine. A request is offered drafts in a third of its steps, with falling estimated chances."""
    rng, tokens, seconds = random.Random(0), 0, 0
    policy = LookupPolicy(RowCurve((1, 4, 8), (1.0, 1.1, 1.5)), range(16), 0.1)
    for _ in range(steps):
        order, drafted, accepted = policy.choose(requests, 15), 0, 0
        for _ in range(requests):
            rate = rng.choice([0.2, 0.5, 0.95]) * (rng.random() < 1 / 3)
            made = sum(rate**count * CERTAIN >= order.least_chance for count in range(1, 1 + order.most_drafts))
            drafted += made
            accepted += next((index for index in range(made) if rng.random() > chance_of(rate)), made)
        cost = 1 + true_cost * drafted / requests
        policy.record(requests, drafted, accepted, cost * rng.lognormvariate(0, 0.1))
        tokens, seconds = tokens + 1 + accepted / requests, seconds + cost
    return tokens / seconds


@pytest.mark.parametrize("requests", [1, 4])
def test_the_policy_gains_where_rows_are_cheap_and_loses_next_to_nothing_elsewhere(requests):
    assert speedup(0.05, lambda rate: rate, requests) > 1.6
    # A cost that the guess knows nothing of, as that of further experts. Then estimates that are all wrong.
    assert speedup(0.6, lambda rate: rate, requests) > 1.02
    assert speedup(1.0, lambda rate: rate, requests) > 0.98
    assert speedup(0.3, lambda rate: 0, requests) > 0.98
