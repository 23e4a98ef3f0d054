"""The promise with quantized weights, and what is and is not quantized."""

import shutil
from contextlib import closing

import pytest
import torch

from support.engines import (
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
from support.families import tiny_family
from support.tiny import write_tiny_llama
from support.tiny_drafters import KINDS, write_tiny_drafter
from surefoot import LLM, ConfigError
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.distributed.sharding import Ranks
from surefoot.models.loader import DummySource, ModelSource, Placement
from surefoot.quantization.integer import INT4, INT8

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "cudagraph_capture_sizes": [4, 28]}
MIXTURES = ["Qwen3MoeForCausalLM", "Glm4MoeLiteForCausalLM", "Qwen3_5MoeForCausalLM"]
every_quantization = pytest.mark.parametrize("quantization", ["int8", "int4"])


@pytest.fixture
def packed(monkeypatch):
    """Each stack that the CPU packs. A matrix is a stack of one."""
    stacks, pack_stack = [], CpuBackend.pack_stack

    def noting(*arguments):
        stacks.append(pack_stack(*arguments))
        return stacks[-1]

    monkeypatch.setattr(CpuBackend, "pack_stack", noting)
    return stacks


def drafting(model, **keys):
    return {"model": model, "num_speculative_tokens": 3, "enable_adaptive_verification": False} | keys


@every_quantization
@pytest.mark.parametrize("mode", MODES)
def test_no_mode_changes_the_answer(tiny, quantization, mode):
    with engine_for(tiny, mode, quantization=quantization, **SMALL) as engine:
        hold_device_for_two_steps(engine)
        assert play(engine, crowd(4)) == reference(tiny, crowd(4), quantization=quantization)
        assert paths_taken(engine) == PATHS[mode]
        counters = engine.stats().counters
    assert counters.batched_steps > 10 and counters.chunked_prefills > 0 and counters.overlapped_steps > 0


@every_quantization
@pytest.mark.parametrize("architecture", MIXTURES)
def test_a_mixture_drafts_for_itself_with_its_own_quantization(architecture, quantization):
    model = tiny_family(architecture)
    with engine_for(model, quantization=quantization, speculative_config=drafting(model), **SMALL) as engine:
        assert play(engine, crowd(4)) == reference(model, crowd(4), quantization=quantization)
        assert paths_taken(engine) == paths_taken(engine, "drafter") == {"full"}
        acceptance = engine.stats().acceptance
    assert acceptance.accepted_tokens == acceptance.draft_tokens > 30


@pytest.mark.parametrize(("target", "drafter"), [("none", "int4"), ("int4", "none")])
def test_a_drafter_has_a_quantization_of_its_own(tiny, target, drafter):
    with engine_for(
        tiny, quantization=target, speculative_config=drafting(tiny, quantization=drafter), **SMALL
    ) as engine:
        assert play(engine, crowd(4)) == reference(tiny, crowd(4), quantization=target)
        acceptance = engine.stats().acceptance
    assert 0 < acceptance.accepted_tokens < acceptance.draft_tokens


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_drafter_can_be_quantized(tmp_path, packed, kind):
    target = write_tiny_llama(tmp_path / "target", dtype=torch.bfloat16, num_hidden_layers=4)
    write_tiny_drafter(tmp_path / "drafter", target, kind, dtype=torch.bfloat16)
    with engine_for(target, speculative_config=drafting(tmp_path / "drafter", quantization="int4"), **SMALL) as engine:
        assert play(engine, crowd(2)) == reference(target, crowd(2))
        assert engine.stats().acceptance.draft_tokens > 30
    assert INT4 in {stack.format for stack in packed}


def test_fewer_bits_stray_further_and_have_another_fingerprint(tiny):
    fingerprints, logprobs = set(), []
    for quantization in ("none", "int8", "int4"):
        with engine_for(tiny, quantization=quantization, enforce_eager=True) as engine:
            fingerprints.add(engine.info.fingerprint)
            (reply,) = play(engine, [(random_ids(30), params(max_tokens=1, logprobs=20))])
        logprobs.append(torch.tensor(sorted(each.logprob for each in reply.logprobs[0].values())))
    assert len(fingerprints) == 3
    int8_error, int4_error = ((each - logprobs[0]).abs().mean() for each in logprobs[1:])
    assert 0 < int8_error < 0.05 and int8_error < int4_error < 0.5


@pytest.mark.parametrize("architecture", MIXTURES)
def test_what_is_quantized_and_what_it_is_counted_for(tmp_path, packed, architecture):
    model = shutil.copytree(tiny_family(architecture), tmp_path / "model")
    source = ModelSource(Checkpoint.open(str(model)), "auto", "int4")
    with closing(CpuBackend()) as backend:
        decoder = source.load(Placement(backend, Ranks(), 16), "native")
    assert decoder.embed_tokens.vocabulary.weight.format == decoder.lm_head.vocabulary.weight.format == INT8
    # A shared expert's gate, and routers.
    assert {stack.outputs for stack in packed if stack.format not in (INT8, INT4)} - {1} == {8}
    assert {stack.format for stack in packed if len(stack.data) > 1} == {INT4}

    def size(stack):
        return len(stack.data) * stack.outputs * stack.format.row_bytes(stack.inputs)

    # The count also has the norms and biases.
    assert source.weight_bytes == pytest.approx(sum(map(size, packed)), rel=0.05)
    (model / "model.safetensors").unlink()
    assert DummySource(Checkpoint.open(str(model)), "auto", "int4").weight_bytes == source.weight_bytes


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"quantization": "modelopt"}, "quantization=modelopt is refused.* int8 or int4"),
        ({"speculative_config": {"model": "any", "quantization": 4}}, "speculative_config's quantization"),
    ],
)
def test_bad_options_are_refused(flags, complaint):
    with pytest.raises(ConfigError, match=complaint):
        LLM("no/such-model", **flags)
