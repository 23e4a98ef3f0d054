"""A number of drafts that changes from step to step changes no answer, and no draft."""

import pytest

from support.drafts import drafts_by_anchor
from support.engines import (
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
from support.families import tiny_family
from surefoot.spec_decode.costs import StepCosts

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32}
# Long gaps, so that a draft model falls behind by more than a step can hold.
CHANGING = [3, 3, 0, 1, 0, 0, 0, 3, 1, *[0] * 12, 3]


def drafting(model):
    return {"speculative_config": {"model": model, "num_speculative_tokens": 3}, **SMALL}


@pytest.mark.parametrize("mode", ["FULL", "FULL_DECODE_ONLY", "PIECEWISE"])
def test_a_draft_model_that_catches_up_drafts_what_it_would_have(tiny, cousin, mode):
    prompts = [(random_ids(20 + 30 * index), params(0, max_tokens=36)) for index in range(2)]
    with engine_for(tiny, mode, **drafting(cousin)) as engine:
        engine.drafting.dictate(CHANGING)
        hold_device_for_two_steps(engine)
        replies, drafts = drafts_by_anchor(engine, prompts)
        assert replies == reference(tiny, prompts)
        stats = engine.stats()
        assert paths_taken(engine) == PATHS[mode]
        # Only the steps with a prompt's chunk, as each number of drafts has a graph.
        assert runner_report(engine)["steps"]["eager"] <= 3
        assert engine.graph_report()["drafting"]["steps_by_drafts"] == stats.drafting.steps_by_drafts
    assert [count > 0 for count in stats.drafting.steps_by_drafts] == [True, True, False, True]
    assert stats.counters.overlapped_steps > 0 and 0 < stats.acceptance.accepted_tokens < stats.acceptance.draft_tokens
    alone = reference(cousin, [(list(anchor), params(0, max_tokens=3)) for anchor in drafts])
    assert len(alone) > 12
    for proposals, own in zip(drafts.values(), alone, strict=True):
        assert all(list(proposed) == own.token_ids[: len(proposed)] for proposed in proposals)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_prefix_hit_serves_a_draft_model_only_if_it_filled_those_blocks(tiny, recurrent):
    model, prefix = tiny_family("Qwen3_5ForCausalLM") if recurrent else tiny, random_ids(100)
    with engine_for(model, **drafting(model)) as engine:
        passes = []
        for index, drafts in enumerate([0, 3, 3]):
            prompts = [(prefix + random_ids(1, index), params(index, max_tokens=21))]
            engine.drafting.dictate([drafts])
            before = engine.stats().acceptance.draft_tokens
            assert play(engine, prompts) == reference(model, prompts)
            passes.append(engine.stats().acceptance.draft_tokens - before)
        stats = engine.stats()
    assert stats.counters.prefix_cache_hits == 2 * 96
    assert stats.acceptance.accepted_tokens == stats.acceptance.draft_tokens
    # The second has to wait while the drafter catches up. So has the third if the drafter has a state to rebuild.
    assert passes[0] == 0 < passes[1] < 15
    assert passes[2] == (passes[1] if recurrent else 15)


def test_a_useless_drafter_is_all_but_left_out_and_still_raises_the_alarm(tiny, stranger, steady_costs, caplog):
    prompts = [(random_ids(3, index), params(0, max_tokens=60, logprobs=None)) for index in range(30)]
    with engine_for(tiny, **drafting(stranger) | {"max_num_seqs": 1}) as engine:
        assert play(engine, prompts)[:3] == reference(tiny, prompts[:3])
        stats = engine.stats()
        assert sum(runner_report(engine, "drafter")["steps"].values()) < stats.counters.steps / 10
    assert stats.drafting.steps_by_drafts[0] > 0.9 * stats.counters.steps
    assert stats.acceptance.alarm and "acceptance is near zero" in caplog.text


def test_real_timings_reach_the_policy(tiny, monkeypatch):
    seconds, real = [], StepCosts.record
    monkeypatch.setattr(StepCosts, "record", lambda *given: (seconds.append(given[-1]), real(*given)))
    with engine_for(tiny, **drafting(tiny)) as engine:
        engine.drafting.dictate([0, 3])
        assert play(engine, crowd(4)) == reference(tiny, crowd(4))
    assert len(seconds) > 2 and min(seconds) > 0


def test_a_drafter_that_can_never_pay_is_named_at_start_up(tiny, steady_costs, caplog):
    with engine_for(tiny, enforce_eager=True, **drafting(tiny)) as engine:
        assert play(engine, crowd(1)) == reference(tiny, crowd(1))
        assert engine.stats().acceptance.drafts == 0
    assert "reads 100% of what the target does, so its drafts cannot pay" in caplog.text


def test_a_named_drafter_is_tried_at_once_however_long_the_prompt(tiny, steady_costs):
    prompts = [(random_ids(200), params(0, max_tokens=12))]
    with engine_for(tiny, speculative_config={"quantization": "int4"}, max_num_batched_tokens=256) as engine:
        assert play(engine, prompts) == reference(tiny, prompts)
        itself = engine.stats().drafting.drafters["model"]
    assert (itself.method, itself.model, itself.in_use) == ("draft_model", str(tiny), True) and itself.drafts >= 3


def test_catching_up_is_valued_over_the_turns_of_a_conversation(tiny, steady_costs):
    def drafts_for(ids):
        before = engine.stats().drafting.drafters["model"].drafts
        reply = play(engine, [(ids, params(1, max_tokens=14))])[0].token_ids
        return engine.stats().drafting.drafters["model"].drafts - before, reply

    speculation = {"quantization": "int8", "num_speculative_tokens": 3}
    with engine_for(tiny, dtype="float32", speculative_config=speculation, max_num_batched_tokens=256) as engine:
        while engine.stats().drafting.drafters["model"].estimated_speedup is None:
            drafts_for(random_ids(3, engine.stats().counters.steps))
        assert drafts_for(random_ids(150, 1))[0] == 0
        assert engine.stats().drafting.drafters["model"].reason == "catching_up"
        conversation, drafts = random_ids(150), []
        for turn in range(3):
            count, reply = drafts_for(conversation)
            conversation += reply + random_ids(3, turn)
            drafts.append(count)
    assert drafts[0] == 0 and min(drafts[1:]) > 1
