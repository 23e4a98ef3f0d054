"""The promise on SmolLM2-135M."""

import pytest

from support.engines import CYCLE, FIXED_DRAFTS, engine_for, params, paths_taken, play, reference
from support.tiny import SMOLLM

FOUR = [
    ("The old map showed a river where", params(0)),
    ("import os\n\ndef walk(folder):\n", params(1)),
    ("Bees make honey by", params(2)),
    (f"Here is a list of colours:{CYCLE}", params(3)),
]
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, **FIXED_DRAFTS}
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64}


@pytest.mark.parametrize(
    ("mode", "depth", "path"),
    [("FULL", 1, "full"), ("NONE", 2, "eager"), ("FULL", 2, "full"), ("PIECEWISE", 2, "piecewise")],
)
def test_four_concurrent_requests(mode, depth, path):
    with engine_for(SMOLLM, mode, async_scheduling=depth == 2, **SMALL) as engine:
        assert play(engine, FOUR) == reference(SMOLLM, FOUR)
        assert paths_taken(engine) == {path}
        counters = engine.stats().counters
    assert counters.batched_steps > 10 and counters.chunked_prefills > 0
    assert counters.overlapped_steps > counters.steps / 2 if depth == 2 else counters.overlapped_steps == 0


def test_drafting_for_itself_in_pieces():
    with engine_for(
        SMOLLM, "PIECEWISE", speculative_config={"model": SMOLLM, "num_speculative_tokens": 3, **FIXED_DRAFTS}, **SMALL
    ) as engine:
        assert play(engine, FOUR) == reference(SMOLLM, FOUR)
        assert paths_taken(engine) == paths_taken(engine, "drafter") == {"piecewise"}
        acceptance = engine.stats().acceptance
    assert acceptance.accepted_tokens == acceptance.draft_tokens > 30


def test_a_cycle_stops_at_each_place_of_an_accepted_block():
    words = CYCLE.split()
    # The first token comes from the prefill, and the next five are one accepted block.
    rules = [{"max_tokens": length} for length in range(2, 7)]
    rules += [{"stop": f"{words[length - 2][-2:]} {words[length - 1][:2]}"} for length in range(2, 7)]
    with engine_for(SMOLLM, speculative_config=NGRAM, **SMALL) as engine:
        rules += [{"stop_token_ids": engine.tokenizer.encode(f" {words[length - 1]}")} for length in range(2, 7)]
        play(engine, [(CYCLE, params(0, max_tokens=1))])
        prompts = [(CYCLE, params(0, **rule)) for rule in rules]
        replies = play(engine, prompts)
        stats = engine.stats()
    assert replies == reference(SMOLLM, prompts)
    assert [len(reply.token_ids) for reply in replies] == [2, 3, 4, 5, 6] * 3
    assert [reply.text for reply in replies[2::5]] == [" red green blue amber", " red green bl", " red green blue"]
    assert stats.acceptance.drafts == 14  # With two tokens to make, there is no room for a draft.
    assert stats.acceptance.accepted_tokens == stats.acceptance.draft_tokens


def test_on_defaults_a_lookup_drafts_what_is_repeated():
    prompts = [(CYCLE, params(0, max_tokens=40))]
    with engine_for(SMOLLM, speculative_config=None) as engine:
        assert play(engine, prompts) == reference(SMOLLM, prompts)
        stats = engine.stats()
        assert play(engine, FOUR) == reference(SMOLLM, FOUR)
        assert paths_taken(engine) == {"full"}
    assert stats.drafting.drafters["lookup"].accepted_tokens >= 20 and stats.counters.overlapped_steps > 0
