"""Block drafters change no answer, and propose the same drafts at an anchor however the engine got there."""

import json

import pytest
import torch

from support.drafts import drafts_by_anchor
from support.engines import (
    FIXED_DRAFTS,
    MODES,
    PATHS,
    REFERENCE,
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
from support.tiny_drafters import KINDS, METHODS, write_tiny_drafter
from surefoot import LLM, ConfigError

K = 5
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32}
# Random drafters are right only by luck, so some requests have few tokens to choose from and noise that decides.
LUCKY = {"allowed_token_ids": range(4, 320, 2), "temperature": 30}
PROMPTS = [
    (random_ids(40) + random_ids(1 + 3 * index), params(index, max_tokens=30, **(LUCKY if index % 2 else {})))
    for index in range(4)
]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("target"), dtype=torch.bfloat16, num_hidden_layers=4)


@pytest.fixture(scope="module", params=KINDS)
def drafter(request, target, tmp_path_factory):
    # DFlash2's selector must leave the sampler enough tokens for that luck.
    options = {"selector_top_k": 300} if request.param == "dflash2" else {}
    folder = tmp_path_factory.mktemp(request.param)
    write_tiny_drafter(folder, target, request.param, dtype=torch.bfloat16, layers="mixed", window=20, **options)
    return {"method": METHODS[request.param], "model": folder, "num_speculative_tokens": K, **FIXED_DRAFTS}


@pytest.fixture(scope="module")
def plain_drafts(target, drafter):
    with engine_for(target, **REFERENCE | {"speculative_config": drafter}) as engine:
        replies, drafts = drafts_by_anchor(engine, PROMPTS)
        assert replies == reference(target, PROMPTS)
        assert paths_taken(engine, "drafter") == {"eager"}
        assert len({proposed for each in drafts.values() for proposed in each}) > 20
        return drafts, engine.stats().acceptance


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_and_depth_cold_and_cached(target, drafter, plain_drafts, mode, depth):
    expected_drafts, acceptance = plain_drafts
    with engine_for(target, mode, async_scheduling=depth == 2, speculative_config=drafter, **SMALL) as engine:
        hold_device_for_two_steps(engine)
        for _ in ("cold", "cached"):
            assert drafts_by_anchor(engine, PROMPTS) == (reference(target, PROMPTS), expected_drafts)
        stats = engine.stats()
        assert paths_taken(engine) == paths_taken(engine, "drafter") == PATHS[mode]
        assert runner_report(engine, "drafter")["steps"] == runner_report(engine)["steps"]
    assert stats.counters.prefix_cache_hits >= 4 * 32
    assert (stats.counters.overlapped_steps > 0) == (depth == 2)
    assert stats.acceptance.accepted_tokens == 2 * acceptance.accepted_tokens > 10


@pytest.mark.parametrize("mode", ["FULL", "PIECEWISE"])
def test_the_same_drafts_after_preemption(target, drafter, plain_drafts, mode):
    with engine_for(target, mode, num_gpu_blocks_override=8, speculative_config=drafter, **SMALL) as engine:
        replies, drafts = drafts_by_anchor(engine, PROMPTS)
        assert engine.stats().counters.preemptions > 0
    assert replies == reference(target, PROMPTS)
    # A step with no room for a block shifts the anchors that follow it.
    shared = drafts.keys() & plain_drafts[0].keys()
    assert len(shared) > 40
    assert all(drafts[anchor] == plain_drafts[0][anchor] for anchor in shared)


@pytest.mark.parametrize("blocks", [3, 12])
def test_padded_whole_graphs_at_the_context_limit(target, drafter, blocks):
    prompts = [(random_ids(length), params(1, max_tokens=None, **LUCKY)) for length in (36, 43, 46)]
    flags = {"max_model_len": 48, "num_gpu_blocks_override": blocks, "cudagraph_capture_sizes": [128]}
    with engine_for(target, speculative_config=drafter, **flags) as engine:
        engine.runner.graph_runners[1].check_all()
        assert play(engine, prompts[:1]) + play(engine, prompts[1:]) == reference(target, prompts, max_model_len=48)
        assert paths_taken(engine, "drafter") == {"full"}
        assert engine.stats().acceptance.draft_tokens > 0


def test_more_blocks_than_one_slab(target, drafter):
    prompts = [(random_ids(3, index), params(index, max_tokens=8, **LUCKY)) for index in range(45)]
    results = []
    for flags in (REFERENCE, {}):
        with engine_for(target, **flags | {"speculative_config": drafter}) as engine:
            results.append(drafts_by_anchor(engine, prompts))
    assert results[0] == results[1] and len(results[0][1]) > 45


def test_the_method_and_the_length_default_to_the_configs(target, drafter):
    with engine_for(target, speculative_config={"model": drafter["model"]}, **SMALL) as engine:
        assert engine.runner.capacity.num_drafts == {"dflash": 7, "dspark": 8}[drafter["method"]]


@pytest.mark.parametrize("mode", ["FULL", "PIECEWISE", "NONE"])
def test_the_confidence_head_shares_out_the_drafts_that_were_chosen(target, tmp_path, mode):
    config = {"model": write_tiny_drafter(tmp_path, target, "dspark"), "num_speculative_tokens": K}
    with engine_for(target, mode, speculative_config=config, **SMALL) as engine:
        engine.drafting.dictate([2])
        replies, drafts = drafts_by_anchor(engine, PROMPTS)
        assert replies == reference(target, PROMPTS)
        assert paths_taken(engine, "drafter") == PATHS[mode]
        stats = engine.stats()
    assert stats.acceptance.draft_tokens <= 2 * sum(len(reply.token_ids) for reply in replies)
    # Far from a reply's end, so it is the head that gave some requests more than the mean and others less.
    assert {1, 2, 3} <= {len(proposed) for anchor, each in drafts.items() if len(anchor) < 60 for proposed in each}


def test_a_block_is_cut_to_the_number_that_was_chosen(target, drafter, plain_drafts):
    config = drafter | {"enable_adaptive_verification": True}
    with engine_for(target, "FULL_AND_PIECEWISE", speculative_config=config, **SMALL) as engine:
        engine.drafting.dictate([0, 0, 1, 3, K])
        replies, drafts = drafts_by_anchor(engine, PROMPTS)
        assert replies == reference(target, PROMPTS)
        assert 0 < engine.stats().acceptance.draft_tokens < plain_drafts[1].draft_tokens / 2
    # Its context is written in steps without drafts too.
    shared = drafts.keys() & plain_drafts[0].keys()
    assert len(shared) > 20
    for anchor in shared:
        assert all(whole[: len(cut)] == cut for cut in drafts[anchor] for whole in plain_drafts[0][anchor])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"hidden_size": 32}, "has a target hidden_size of 32 and the target .* has 64"),
        ({"num_hidden_layers": 6}, "has num_target_layers 6 and the target .* has 4"),
        ({"vocab_size": 400}, "has vocab_size 400 and the target .* has 320"),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_made_for_another_target(target, tmp_path, kind, other, message):
    elsewhere = write_tiny_llama(tmp_path / "other", **{"num_hidden_layers": 4} | other)
    with pytest.raises(ConfigError, match=message):
        LLM(target, speculative_config={"model": write_tiny_drafter(tmp_path / "drafter", elsewhere, kind)})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_speculative_tokens": 8}, r"is 8, but .* was trained to draft 7 \(block_size 8\)"),
        ({"method": "dspark"}, "The method is dspark, but the config of .* is that of a dflash"),
        ({"method": "draft_model"}, "is that of a dflash"),
    ],
)
def test_settings_that_do_not_fit_the_drafter(target, tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        LLM(
            target,
            speculative_config=json.dumps({"model": str(write_tiny_drafter(tmp_path, target, "dflash")), **keys}),
        )


def test_an_ordinary_model_is_no_block_drafter(target):
    with pytest.raises(ConfigError, match="is that of a draft_model"):
        LLM(target, speculative_config={"method": "dflash", "model": target})
