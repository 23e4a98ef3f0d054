"""DeepSeek-V4 with the DSpark inside its checkpoint, briefly trained on the target's replies to these prompts."""

import pytest
import torch

from support.engines import (
    FIXED_DRAFTS,
    PATHS,
    engine_for,
    make_requests,
    params,
    paths_taken,
    play,
    random_ids,
    reference,
    runner_report,
)
from support.families import tiny_family, write_family
from support.families.deepseek_v4 import ARCHITECTURE
from support.oracle import load_oracle
from support.plain_v4_drafter import BLOCK, PlainV4DSpark
from surefoot import LLM, ConfigError

PROMPT_LEN = 19
PROMPTS = [(random_ids(PROMPT_LEN, seed), params(max_tokens=22)) for seed in range(4)]
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "cudagraph_capture_sizes": [4, 16, 28]}
DSPARK = {"method": "dspark", **FIXED_DRAFTS}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("v4"), ARCHITECTURE)


@pytest.fixture(scope="module")
def answers(model):
    return torch.tensor(
        [ids + reply.token_ids for (ids, _), reply in zip(PROMPTS, reference(model, PROMPTS), strict=True)]
    )


@pytest.fixture(scope="module", autouse=True)
def plain(model, answers):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        drafter = PlainV4DSpark(load_oracle(model))
    drafter.learn(answers, PROMPT_LEN, steps=12)
    drafter.save_into(model)
    return drafter.requires_grad_(False)


def test_output_and_acceptance_are_the_same_in_every_mode(model):
    acceptances = []
    for mode in ("NONE", "PIECEWISE", "FULL_AND_PIECEWISE"):
        with engine_for(model, mode, speculative_config=DSPARK, async_scheduling=False, **SMALL) as engine:
            assert play(engine, PROMPTS) == reference(model, PROMPTS)
            assert paths_taken(engine) == paths_taken(engine, "drafter") == PATHS[mode]
            acceptances.append(engine.stats().acceptance)
            whole_steps = [runner_report(engine, runner)["steps"]["full"] for runner in ("target", "drafter")]
    assert min(whole_steps) >= 5
    assert acceptances[0] == acceptances[1] == acceptances[2]
    assert 0.3 < acceptances[0].accepted_tokens / acceptances[0].draft_tokens < 1


def test_drafts_and_confidences_match_the_plain_drafter_after_a_prefix_hit(model, answers, plain):
    states = plain.states(answers[:1], plain.aux_hidden_states(answers[:1]), torch.arange(answers.shape[1]))[0]
    with engine_for(model, speculative_config={"method": "dspark"}, async_scheduling=False, **SMALL) as engine:
        engine.drafting.dictate([BLOCK])
        play(engine, [(PROMPTS[0][0], params(max_tokens=2)), PROMPTS[1]])
        (request,), table = make_requests(engine, PROMPTS[:1]), engine.runner.requests.table
        engine.add(request)
        for _ in range(4):
            while not engine.step():
                pass
            engine.runner.backend.synchronize()
            anchor = int(table.num_tokens[0]) - 1
            tokens = table.tokens[0, anchor : anchor + 1 + BLOCK].long()
            logits, confidences = plain.heads(states[anchor], tokens[:-1])
            assert tokens[1:].tolist() == logits.argmax(1).tolist()
            torch.testing.assert_close(table.survival[0], confidences.cumprod(0), rtol=1e-4, atol=0)
    assert request.cached_tokens == 16


def test_the_drafter_leaves_the_fingerprint_alone_and_works_overlapped_on_two_ranks(model):
    with engine_for(model, speculative_config=DSPARK, tensor_parallel_size=2, **SMALL) as engine:
        assert play(engine, PROMPTS) == reference(model, PROMPTS)
        assert engine.stats().acceptance.accepted_tokens > 20
        with engine_for(model, enforce_eager=True) as alone:
            assert engine.info.fingerprint == alone.info.fingerprint


@pytest.mark.parametrize("architecture", [ARCHITECTURE, "LlamaForCausalLM"])
def test_a_checkpoint_without_one_is_refused(architecture):
    with pytest.raises(ConfigError, match="is no DSpark drafter and holds none"):
        LLM(tiny_family(architecture), speculative_config=DSPARK)
