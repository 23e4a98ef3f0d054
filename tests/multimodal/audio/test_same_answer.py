"""Requests with audio match transformers, and give the same bits on every fast path."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import WhisperFeatureExtractor

from support.adapters import write_adapter
from support.audio import saying, sound
from support.engines import (
    FIXED_DRAFTS,
    MODES,
    PATHS,
    REFERENCE,
    client_of,
    engine_for,
    hold_device_for_two_steps,
    make_requests,
    params,
    paths_taken,
    play,
    reference,
    run_to_the_end,
)
from support.families import tiny_family, write_family
from support.families.voxtral import VOXTRAL, WINDOW_SECONDS, WINDOW_TOKENS
from support.oracle import load_oracle
from support.serving import wait_until
from support.tiny_drafters import write_tiny_drafter
from surefoot import LLM, ConfigError
from surefoot.config.options import EngineOptions
from surefoot.multimodal.inputs import Prompt
from surefoot.scheduler import encoder_cache
from surefoot.verify.local import verify

# A chunk ends inside most windows.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 17, "cudagraph_capture_sizes": [4, 21]}
CLIPS = [sound(0.5, 1), sound(2.1, 2), sound(WINDOW_SECONDS, 3)]
CONVERSATIONS = [
    saying(CLIPS[0]),
    saying("Which is longer, this", CLIPS[1], "or this?", CLIPS[0]),
    saying(CLIPS[2], CLIPS[2], "What is it?"),
    [*saying("Hi", CLIPS[1]), {"role": "assistant", "content": "Yes?"}, *saying(CLIPS[2])],
]
WINDOWS = (5, 6)


@pytest.fixture(scope="module")
def model():
    return tiny_family(VOXTRAL)


@pytest.fixture(scope="module")
def prompt_of(model):
    with engine_for(model, **REFERENCE) as engine:
        yield lambda messages: client_of(engine).inputs.encode_chat(engine.tokenizer.read_chat(messages))


@pytest.fixture(scope="module")
def crowd(prompt_of):
    return [(prompt_of(messages), params(index)) for index, messages in enumerate(CONVERSATIONS)]


def windows(engine, runner="target"):
    """Those that were encoded, and those that were still at hand."""
    report = engine.graph_report()["audio_encoders"][runner]
    return report["windows"], report["reused_windows"]


def drafting(model, **more):
    return {"model": model, "num_speculative_tokens": 3, **FIXED_DRAFTS, **more}


@pytest.mark.parametrize(("released_names", "attention"), [(True, "native"), (False, "torch")])
def test_float32_matches_transformers(tmp_path, released_names, attention):
    names = load_file(write_family(tmp_path, VOXTRAL, released_names=released_names) / "model.safetensors")
    assert ("language_model.model.norm.weight" if released_names else "model.audio_tower.conv1.bias") in names
    with LLM(tmp_path, attention_backend=attention, **SMALL) as llm:
        (result,) = llm.chat(saying("a", CLIPS[1], "b", *CLIPS[::2]), params(1, logprobs=5, logit_bias={24: -100}))
    padding = {"padding": True, "truncation": False, "pad_to_multiple_of": round(WINDOW_SECONDS * 16000)}
    extract = WhisperFeatureExtractor(feature_size=20)
    features = [extract(clip, sampling_rate=16000, **padding).input_features[0] for clip in (CLIPS[1], *CLIPS[::2])]
    features = torch.tensor(np.concatenate(features, 1)).view(20, 5, -1).transpose(0, 1)
    prompt, (reply,) = result.prompt_token_ids, result.outputs
    with torch.no_grad():
        logits = load_oracle(tmp_path)(torch.tensor([prompt + reply.token_ids]), input_features=features).logits
    expected = logits[0, len(prompt) - 1 :].log_softmax(1)
    for position, entry in enumerate(reply.logprobs):
        assert all(abs(found.logprob - expected[position, token]) < 1e-4 for token, found in entry.items())


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_four_concurrent_requests(model, crowd, mode, depth):
    with engine_for(model, mode, async_scheduling=depth == 2, **SMALL) as engine:
        hold_device_for_two_steps(engine)
        assert play(engine, crowd) == reference(model, crowd)
        assert paths_taken(engine) == PATHS[mode]
        assert windows(engine) == WINDOWS
        counters = engine.stats().counters
    assert counters.batched_steps > 10 and counters.chunked_prefills > 3
    assert (counters.overlapped_steps > 0) == (depth == 2)


@pytest.mark.parametrize("mode", MODES)
def test_drafting_for_itself(model, crowd, mode):
    with engine_for(model, mode, speculative_config=drafting(model), **SMALL) as engine:
        assert play(engine, crowd) == reference(model, crowd)
        assert paths_taken(engine) == paths_taken(engine, "drafter") == PATHS[mode]
        assert windows(engine) == windows(engine, "drafter") == WINDOWS
        acceptance = engine.stats().acceptance
    assert acceptance.accepted_tokens == acceptance.draft_tokens > 30


def test_a_drafter_that_lags_finds_the_audio_of_a_cached_prefix(model, crowd):
    with engine_for(model, speculative_config=drafting(model, enable_adaptive_verification=True), **SMALL) as engine:
        for drafts in (0, 3):
            engine.drafting.dictate([drafts])
            assert play(engine, crowd) == reference(model, crowd)
        stats = engine.stats()
    assert stats.counters.prefix_cache_hits > 0
    assert stats.acceptance.accepted_tokens == stats.acceptance.draft_tokens > 10


@pytest.mark.parametrize("kind", ["ngram", "dflash"])
def test_drafters_without_an_encoder(model, crowd, tiny, tmp_path, kind):
    drafter = (
        drafting("ngram", prompt_lookup_min=1)
        if kind == "ngram"
        else drafting(write_tiny_drafter(tmp_path, tiny, kind))
    )
    with engine_for(model, speculative_config=drafter, **SMALL) as engine:
        assert play(engine, crowd) == reference(model, crowd)
        assert engine.stats().acceptance.draft_tokens > 0


def test_a_drafter_with_other_windows_is_refused(model, tmp_path):
    with pytest.raises(ConfigError, match="cut audio into tokens in different ways"):
        LLM(model, speculative_config=drafting(write_family(tmp_path, VOXTRAL, max_source_positions=20)))


@pytest.mark.parametrize("caching", [False, True])
def test_preemption(model, crowd, caching):
    longer = [(prompt, replace(own, max_tokens=40)) for prompt, own in crowd]
    with engine_for(model, num_gpu_blocks_override=9, enable_prefix_caching=caching, **SMALL) as engine:
        assert play(engine, longer) == reference(model, longer)
        assert engine.stats().counters.preemptions > 0
        assert caching or windows(engine) > (sum(WINDOWS), 0)


def test_the_prefix_cache_is_keyed_by_the_audio(model, prompt_of):
    # The text fills a block, and the last block that can be found ends inside the second window.
    first, other = (prompt_of(saying("0123456789" + "0123456", sound(1.5, seed), "Why?")) for seed in (1, 2))
    assert first.token_ids == other.token_ids and first.mm_features[1].positions == range(30, 30 + WINDOW_TOKENS)
    # The hits and the windows are running totals.
    cases = [(first, 0, (2, 0)), (other, 16, (4, 0)), (Prompt(first.token_ids), 32, (4, 0)), (first, 64, (4, 1))]
    expected = reference(model, [(prompt, params()) for prompt, _, _ in cases])
    assert expected[0] != expected[1] != expected[2] != expected[0]
    with engine_for(model, **SMALL) as engine:
        for (prompt, hits, encoded), reply in zip(cases, expected, strict=True):
            assert play(engine, [(prompt, params())]) == [reply]
            assert (engine.stats().counters.prefix_cache_hits, windows(engine)) == (hits, encoded)
        salted = make_requests(engine, [(first, params())], cache_salt="mine")
        assert run_to_the_end(engine, salted) == (expected[:1], {}) and windows(engine) == (6, 1)
        engine.reset()
        assert play(engine, [(first, params())]) == expected[:1] and windows(engine) == (8, 1)


def test_a_clip_with_more_windows_than_are_remembered(model, prompt_of, monkeypatch):
    monkeypatch.setattr(encoder_cache, "CACHED_TOKENS", 8 * WINDOW_TOKENS)
    prompts = [(prompt_of(saying(text, sound(9 * WINDOW_SECONDS))), params()) for text in "ab"]
    with engine_for(model, max_num_batched_tokens=256, enforce_eager=True) as engine:
        assert [play(engine, [each])[0] for each in prompts] == reference(model, prompts)
        assert windows(engine) == (18, 0)


def test_a_reply_may_hold_the_audio_token(model, crowd):
    """Its slot then has the stale audio of an earlier request, which must not be read."""
    echoing = [(crowd[0][0], params(0, logit_bias={24: 100}))]
    with engine_for(model, enable_prefix_caching=False, **SMALL) as engine:
        play(engine, crowd)
        (reply,) = play(engine, echoing)
    assert set(reply.token_ids) == {24} and [reply] == reference(model, echoing)


def test_prompt_logprobs_and_threads(model, monkeypatch):
    def scored(threads, **flags):
        monkeypatch.setenv("SUREFOOT_THREADS", threads)
        with LLM(model, **flags) as llm:
            return [
                (each.prompt_logprobs, each.outputs) for each in llm.chat(CONVERSATIONS, params(1, prompt_logprobs=2))
            ]

    expected = scored("1", **REFERENCE)
    assert len(expected[0][0]) == 4 + WINDOW_TOKENS
    assert scored("3", **SMALL) == expected


@pytest.mark.cpu_backend
def test_two_ranks_with_quantized_weights_and_an_adapter(model, crowd, tmp_path):
    adapter = write_adapter(tmp_path, model, modules=("o_proj", "down_proj", "embed_tokens"))
    prompts = [(*prompt, adapter if index % 2 else None) for index, prompt in enumerate(crowd)]
    flags = {"quantization": "int8", "enable_lora": True}
    with engine_for(model, tensor_parallel_size=2, **flags, **SMALL) as engine:
        assert play(engine, prompts) == reference(model, prompts, **flags)
        assert paths_taken(engine) == {"piecewise"}
        assert windows(engine) == (7, 4)  # Only requests with the same adapter share them.

        wait_until(lambda: "audio_encoders" in engine.graph_report()["ranks"][1])


def test_verify_has_a_round_with_audio(model):
    verdict = verify(EngineOptions.from_keywords(model, SMALL))
    (path,) = (path for path in verdict.paths if path.name == "audio")
    assert verdict.same and path.same and path.count >= 2
