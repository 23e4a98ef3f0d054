"""Only acceptance shows a broken drafter, so it is held to exact counts."""

import logging

import pytest

from support.engines import (
    FIXED_DRAFTS,
    MODES,
    PATHS,
    REFERENCE,
    crowd,
    engine_for,
    params,
    paths_taken,
    play,
    random_ids,
    reference,
    runner_report,
)
from support.kernels import REFERENCE as OPS
from support.kernels import ints, reply_cache, request_table, step_layout
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.request_table import RowContents, RowOptions
from surefoot.ops.lookup import CERTAIN
from surefoot.spec_decode.acceptance import ALARM_WINDOW, Acceptance


def drafting(model, k=3, **keys):
    return {
        "speculative_config": {
            "method": "draft_model",
            "model": model,
            "num_speculative_tokens": k,
            **keys,
            **FIXED_DRAFTS,
        }
    }


def expected_acceptance(reply, k, propose):
    """Drafts and accepted drafts by position, given what the drafter proposes after a number of reply tokens."""
    length, drafted, per_position = 1, 0, [0] * k
    while length < len(reply):
        drafts = propose(length)[: min(k, len(reply) - length - 1)]
        right = next((index for index, draft in enumerate(drafts) if draft != reply[length + index]), len(drafts))
        drafted += len(drafts)
        per_position = [count + (position < right) for position, count in enumerate(per_position)]
        length += right + 1
    return drafted, tuple(per_position)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("mode", MODES)
def test_a_model_drafting_for_itself_has_every_draft_accepted(tiny, mode, temperature):
    # One token from the prefill, then five verifications of four.
    prompts = [(random_ids(9 + 20 * i), params(i, temperature=temperature, max_tokens=21)) for i in range(5)]
    with engine_for(tiny, mode, max_num_seqs=8, max_num_batched_tokens=48, **drafting(tiny)) as engine:
        assert play(engine, prompts) == reference(tiny, prompts)
        stats = engine.stats().acceptance
        assert (stats.drafts, stats.draft_tokens, stats.accepted_per_position) == (25, 75, (25, 25, 25))
        assert stats.mean_acceptance_length == 4
        assert paths_taken(engine, "drafter") == PATHS[mode]


@pytest.mark.parametrize("mode", ["FULL", "PIECEWISE"])
def test_the_drafters_cache_follows_prefix_hits_and_preemption(tiny, mode):
    prompts = [(random_ids(40) + random_ids(1 + index), params(index, max_tokens=50)) for index in range(4)]
    with engine_for(tiny, mode, num_gpu_blocks_override=9, max_num_seqs=4, **drafting(tiny, 4)) as engine:
        replies = play(engine, prompts)
        next_turn = [(prompts[-1][0] + replies[-1].token_ids, params(1))]
        assert replies + play(engine, next_turn) == reference(tiny, prompts + next_turn)
        stats = engine.stats()
    assert stats.counters.preemptions > 0 and stats.counters.prefix_cache_hits >= 80
    assert stats.acceptance.accepted_tokens == stats.acceptance.draft_tokens > 100


@pytest.mark.parametrize("mode", MODES)
def test_a_models_drafts_are_accepted_exactly_as_far_as_they_are_right(tiny, cousin, mode):
    prompt, k = random_ids(20), 4
    prompts = [(prompt, params(0, max_tokens=40))]
    reply = reference(tiny, prompts)[0].token_ids
    alone = [(prompt + reply[:length], params(0, max_tokens=k)) for length in range(len(reply))]
    proposals = [output.token_ids for output in reference(cousin, alone)]
    with engine_for(tiny, mode, max_num_seqs=2, **drafting(cousin, k)) as engine:
        play(engine, prompts)
        stats = engine.stats().acceptance
    assert (stats.draft_tokens, stats.accepted_per_position) == expected_acceptance(reply, k, proposals.__getitem__)
    assert stats.drafts > stats.accepted_per_position[0] > stats.accepted_per_position[-1] > 0


@pytest.mark.parametrize("mode", MODES)
def test_looked_up_drafts_are_accepted_exactly_as_far_as_they_are_right(tiny, mode):
    prompt, k = [4, 5], 3
    prompts = [(prompt, params(1, max_tokens=80, temperature=50, allowed_token_ids=[4, 5]))]
    reply = reference(tiny, prompts)[0].token_ids

    cpu = CpuBackend(threads=1)

    def looked_up(length):
        table = request_table(
            cpu, [RowContents.of(prompt + reply[:length], RowOptions(prompt_len=2, max_len=99))], 9, 99
        )
        step = step_layout(1, 1, 1, 1)
        step.request_rows[0], step.logit_starts[:] = 0, ints(0, 1)
        OPS.ops.lookup(table, step, reply_cache(1), ints(k, 0, 0, 0), 2, 2, k * CERTAIN)
        return table.tokens[0, 2 + length :][: table.num_looked_up[0]].tolist()

    lookup = {
        "method": "ngram",
        "num_speculative_tokens": k,
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 2,
        **FIXED_DRAFTS,
    }
    with engine_for(tiny, mode, max_num_seqs=2, speculative_config=lookup) as engine:
        play(engine, prompts)
        stats = engine.stats().acceptance
    assert (stats.draft_tokens, stats.accepted_per_position) == expected_acceptance(reply, k, looked_up)
    assert stats.drafts > stats.accepted_per_position[0] > stats.accepted_per_position[-1] > 0


def test_target_and_drafter_replay_their_own_graphs_under_an_equal_key(tiny, stranger):
    # With one draft, both decode two tokens a request.
    with engine_for(tiny, max_num_seqs=4, **drafting(stranger, 1)) as engine:
        assert play(engine, crowd(3)) == reference(tiny, crowd(3))
        assert paths_taken(engine) == paths_taken(engine, "drafter") == {"full"}


@pytest.mark.parametrize(
    ("keys", "mode", "path", "line"),
    [
        ({}, "FULL", "full", "captured {graphs} graphs in mode FULL ({graphs} whole;"),
        ({"attention_backend": "torch"}, "PIECEWISE", "piecewise", "captured {graphs} graphs in mode PIECEWISE"),
        ({"enforce_eager": True}, "NONE", "eager", "runs eagerly: enforce_eager is set"),
    ],
)
def test_the_drafter_has_its_own_report_and_log_line(tiny, cousin, caplog, keys, mode, path, line):
    expected = reference(tiny, crowd(2))
    caplog.set_level(logging.INFO)
    caplog.clear()
    with engine_for(tiny, max_num_seqs=2, **drafting(cousin, **keys)) as engine:
        assert play(engine, crowd(2)) == expected
        report = runner_report(engine, "drafter")
        assert (paths_taken(engine), paths_taken(engine, "drafter")) == ({"full"}, {path})
        assert engine.stats().acceptance.accepted_tokens > 0
    assert (report["requested_mode"], report["mode"], report["graphs"] > 0) == ("FULL", mode, mode != "NONE")
    (logged,) = [message for message in caplog.messages if message.startswith("drafter")]
    assert logged.startswith("drafter: " + line.format(**report))


def test_the_drafter_may_be_captured_when_the_target_is_not(tiny):
    with engine_for(tiny, **REFERENCE | drafting(tiny, enforce_eager=False)) as engine:
        assert play(engine, crowd(2)) == reference(tiny, crowd(2))
        assert (paths_taken(engine), paths_taken(engine, "drafter")) == ({"eager"}, {"full"})


def test_the_alarm_sounds_for_a_drafter_of_another_target_only(tiny, cousin, stranger, caplog):
    prompts = [(random_ids(5, index), params(0, max_tokens=100)) for index in range(4)]
    for model, alarm in ((cousin, False), (stranger, True)):
        with engine_for(tiny, max_num_seqs=4, **drafting(model)) as engine:
            assert play(engine, prompts) == reference(tiny, prompts)
            stats = engine.stats().acceptance
        assert stats.drafts > ALARM_WINDOW and stats.alarm == alarm
        assert caplog.text.count("acceptance is near zero") == alarm
    assert "made for another target" in caplog.text


def test_the_alarm_clears_and_never_sounds_for_prompt_lookup():
    model, lookup = Acceptance(3, "a model"), Acceptance(3, None)
    for _ in range(ALARM_WINDOW):
        model.record(3, 0)
        lookup.record(3, 0)
    assert (model.stats().alarm, lookup.stats().alarm) == (True, False)
    for _ in range(20):
        model.record(3, 1)
    assert not model.stats().alarm
