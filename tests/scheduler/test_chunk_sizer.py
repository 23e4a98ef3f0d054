"""Real engines, whose scheduler is told the times of a made-up slow machine in place of the true ones."""

import random
from types import SimpleNamespace

import pytest

from support.engines import FIXED_DRAFTS, engine_for, make_requests, params, play, random_ids, reference, step
from support.tiny import write_tiny_llama
from surefoot.scheduler.chunk_sizer import FEWEST_TOKENS

LIMIT = 0.35
ROOMY = {"max_model_len": 4200, "max_num_seqs": 40, "prefill_step_seconds": LIMIT, "enforce_eager": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=4200)


def slow_machine(engine, floor=0.07, token=0.005, doubling=4000, logit_row=0.0005, drafter_token=0.0):
    """Returns the list that gets each step. At position `doubling`, a token costs twice as much as at the start."""
    steps, settle, noise = [], engine.chunk_sizer.settle, random.Random(0)

    def settle_slowly(output, scheduled_reqs, outcomes, _seconds, _exact):
        work = sum(
            token * each.tokens * (1 + (each.running.computed + each.tokens / 2) / doubling)
            + logit_row * (len(each.prompt_logprobs) + each.samples)
            for each in scheduled_reqs
        )
        behind = steps[-1].catch_up * drafter_token if steps else 0
        seconds = (max(floor, work + floor / 4) + behind) * noise.uniform(0.95, 1.05)
        catch_up = output.drafts and output.drafts.catch_up
        steps.append(
            SimpleNamespace(
                seconds=seconds,
                chunks=[each.tokens for each in scheduled_reqs if each.prefill],
                decodes=sum(not each.prefill for each in scheduled_reqs),
                drafts=sum(each.drafted for each in outcomes),
                catch_up=0 if catch_up is None else int(catch_up.clip(0).sum()),
            )
        )
        settle(output, scheduled_reqs, outcomes, seconds, True)

    engine.chunk_sizer.settle = settle_slowly
    return steps


def add(engine, length, max_tokens=1, seed=0, priority=0, **overrides):
    prompt = random_ids(length, seed), params(max_tokens=max_tokens, **overrides)
    (request,) = make_requests(engine, [prompt])
    request.priority = priority
    engine.add(request)
    return request


def until_its_token(engine, request):
    while request not in [update.request for update in step(engine)]:
        assert engine.has_work


def prompt_beside_a_stream(engine, steps, length, **options):
    until_its_token(engine, add(engine, 2, max_tokens=4000))
    step(engine)
    steps.clear()
    until_its_token(engine, add(engine, length, **options))
    return [each for each in steps if each.chunks]


@pytest.mark.parametrize(
    ("costs", "options"),
    [
        pytest.param({}, {}, id="plain"),
        pytest.param({"doubling": 1200}, {"priority": -1}, id="costly attention, and the prompt goes first"),
        pytest.param({"token": 0.002, "logit_row": 0.002}, {"prompt_logprobs": 0}, id="prompt logprobs"),
    ],
)
def test_the_first_long_prompt_leaves_a_stream_running(model, costs, options):
    with engine_for(model, **ROOMY) as engine:
        steps = prompt_beside_a_stream(engine, slow_machine(engine, **costs), 3000, **options)
        assert engine.stats().counters.shortened_chunks == len(steps) - 1
    assert all(each.decodes == 1 for each in steps)
    assert max(each.seconds for each in steps) < 0.45
    assert sum(each.seconds for each in steps) / len(steps) > 0.8 * LIMIT
    assert steps[-2].chunks < steps[8].chunks


def test_a_prefix_hit_far_into_a_prompt_is_priced_by_its_position(model):
    with engine_for(model, **ROOMY) as engine:
        steps = slow_machine(engine, doubling=1200)
        until_its_token(engine, first := add(engine, 2500))
        until_its_token(engine, add(engine, 500, seed=1))
        assert {each.chunks[0] for each in steps[:4]} == {512}
        until_its_token(engine, add(engine, 2, max_tokens=4000))
        steps.clear()
        (sequel,) = make_requests(engine, [(first.prompt_token_ids + random_ids(300), params(max_tokens=1))])
        engine.add(sequel)
        until_its_token(engine, sequel)
    assert sequel.cached_tokens > 2400
    assert 0.25 < max(each.seconds for each in steps) < 0.45


@pytest.mark.parametrize(("costs", "fewest"), [({"floor": 1.0}, 200), ({"token": 0.1}, FEWEST_TOKENS - 1)])
def test_a_prompt_goes_on_where_the_limit_cannot_be_kept(model, costs, fewest):
    with engine_for(model, **ROOMY) as engine:
        steps = prompt_beside_a_stream(engine, slow_machine(engine, **costs), 1500 if "floor" in costs else 200)
    assert steps[-2].chunks[0] >= fewest


def test_a_fast_machine_cuts_nothing_and_overlaps_its_steps(model):
    with engine_for(model, **ROOMY) as engine:
        steps = slow_machine(engine, floor=0.001, token=0.0001)
        request = add(engine, 1100, seed=1)
        step(engine), step(engine)
        assert engine.stats().counters.steps == 3
        until_its_token(engine, request)
        assert [each.chunks for each in prompt_beside_a_stream(engine, steps, 1100)] == [[511], [511], [78]]
        assert engine.stats().counters.shortened_chunks == 0


def test_a_short_prompt_passes_long_ones_and_they_keep_their_order(model):
    with engine_for(model, **ROOMY) as engine:
        steps = slow_machine(engine)
        first, second = add(engine, 2000), add(engine, 600, seed=1)
        step(engine), step(engine)
        assert engine.stats().counters.steps == 2
        until_its_token(engine, add(engine, 20))
        assert steps[2].chunks[1] == 20 and len(steps) == 3 and steps[2].seconds < 0.45
        until_its_token(engine, first)
        assert steps[3].chunks == [512] and second.first_token_at is None


def test_a_burst_of_chats_is_cut_only_beside_an_earlier_stream(model):
    with engine_for(model, **ROOMY | {"max_num_seqs": 64}) as engine:
        steps = slow_machine(engine)
        until_its_token(engine, [add(engine, 40, max_tokens=64, seed=seed) for seed in range(32)][-1])
        assert [sum(each.chunks) + each.decodes for each in steps[:2]] == [512, 512]
        assert engine.stats().counters.shortened_chunks == 0
        steps.clear()
        until_its_token(engine, [add(engine, 40, seed=seed) for seed in range(32, 40)][-1])
    assert max(each.seconds for each in steps) < 0.45


def test_drafts_give_way_to_a_long_prompt(model):
    with engine_for(
        model, **ROOMY, speculative_config={"model": str(model), "num_speculative_tokens": 4} | FIXED_DRAFTS
    ) as engine:
        steps = prompt_beside_a_stream(engine, everything := slow_machine(engine), 700)
        for _ in range(4):
            step(engine)
    assert max(each.drafts for each in steps[1:6]) <= 1  # In the first, the prompt was only arriving.
    assert everything[-1].drafts == 4


def test_a_draft_model_catches_up_in_pieces(model):
    with engine_for(model, **ROOMY, speculative_config={"model": str(model), "num_speculative_tokens": 2}) as engine:
        steps = slow_machine(engine, drafter_token=0.002)
        engine.drafting.dictate([2])
        request = add(engine, 1100, max_tokens=30)
        while engine.has_work:
            step(engine)
        assert request.first_token_at and engine.stats().acceptance.accepted_tokens > 0
    assert sum(each.catch_up for each in steps) > 1100
    assert max(each.seconds for each in steps if each.decodes) < 0.45


@pytest.mark.parametrize("flags", [{}, {"num_gpu_blocks_override": 50, "max_model_len": 700}], ids=["roomy", "cramped"])
def test_cut_chunks_change_no_answer(model, flags):
    lengths = (5, 600, 400, 30, 9, 300, 12)
    prompts = [(random_ids(length), params(index)) for index, length in enumerate(lengths)]
    with engine_for(model, **ROOMY | {"enforce_eager": False, "max_num_batched_tokens": 128} | flags) as engine:
        slow_machine(engine)
        assert play(engine, prompts) == reference(model, prompts)
        assert engine.stats().counters.shortened_chunks > 3


def test_the_long_prefill_token_threshold_shares_a_step_between_prompts(model):
    with engine_for(model, **ROOMY, long_prefill_token_threshold=200) as engine:
        steps = slow_machine(engine)
        *_, last = (add(engine, 450, seed=seed) for seed in range(3))
        until_its_token(engine, last)
    assert steps[0].chunks == [200, 200, 112]
    assert max(max(each.chunks) for each in steps) == 200
