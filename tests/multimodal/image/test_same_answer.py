"""Requests with images give the same bits on every fast path."""

import functools
import json
from dataclasses import replace

import peft
import pytest
import torch
from multimodal.image.test_against_transformers import PICTURES, assert_their_logprobs, their_inputs

from support.adapters import write_adapter
from support.engines import (
    FIXED_DRAFTS,
    MODES,
    PATHS,
    REFERENCE,
    client_of,
    crowd,
    engine_for,
    hold_device_for_two_steps,
    make_requests,
    params,
    paths_taken,
    play,
    reference,
    run_to_the_end,
)
from support.families.building import load_with_transformers
from support.families.vision import GEMMA3, IDEFICS3, IMAGE_ID, KINDS, QWEN3_5, QWEN3_VL, VOCAB_SIZE, write_vision
from support.images import noise, showing, tiny_vision
from support.plain_chains import PlainMtp
from support.tiny import write_tiny_llama
from support.tiny_drafters import write_tiny_drafter
from support.updates import trained
from surefoot import LLM, LoRARequest, RequestError
from surefoot.config.options import EngineOptions
from surefoot.engine.messages import WeightFiles
from surefoot.multimodal.inputs import Prompt
from surefoot.scheduler import encoder_cache
from surefoot.verify.local import verify

# A chunk would end inside most images.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 27, "cudagraph_capture_sizes": [4, 31]}
CONVERSATIONS = [
    showing(PICTURES[0]),
    showing("Which is wider, this", PICTURES[1], "or this?", PICTURES[0]),
    showing(PICTURES[2], PICTURES[2], "What is it?"),
    [*showing("Hi", PICTURES[1]), {"role": "assistant", "content": "Yes?"}, *showing(PICTURES[2])],
]
every_kind = pytest.mark.parametrize("kind", KINDS)


@functools.cache
def _reader(kind):
    with engine_for(tiny_vision(kind), **REFERENCE) as engine:
        return client_of(engine).inputs, engine.tokenizer


def prompt_of(kind, messages):
    inputs, tokenizer = _reader(kind)
    return inputs.encode_chat(tokenizer.read_chat(messages))


@functools.cache
def shown(kind):
    return [(prompt_of(kind, messages), params(index)) for index, messages in enumerate(CONVERSATIONS)]


def encoded(engine, runner="target"):
    """The features that were, and those that were still at hand."""
    report = engine.graph_report()["image_encoders"][runner]
    return report["images"], report["reused_images"]


def each_once(prompts):
    hashes = [feature.hash for prompt, *_ in prompts for feature in prompt.mm_features]
    return len(set(hashes)), len(hashes) - len(set(hashes))


def drafting(model, **more):
    return {"model": model, "num_speculative_tokens": 3, **FIXED_DRAFTS, **more}


@every_kind
@pytest.mark.parametrize("mode", MODES)
def test_four_concurrent_requests(kind, mode):
    with engine_for(tiny_vision(kind), mode, async_scheduling=mode != "NONE", **SMALL) as engine:
        hold_device_for_two_steps(engine)
        assert play(engine, shown(kind)) == reference(tiny_vision(kind), shown(kind))
        assert paths_taken(engine) == PATHS[mode]
        assert encoded(engine) == each_once(shown(kind))
        assert engine.graph_report()["image_encoders"]["target"]["steps"] > encoded(engine)[0]
        counters = engine.stats().counters
    assert counters.batched_steps > 10 and counters.chunked_prefills > 3
    assert (counters.overlapped_steps > 0) == (mode != "NONE")


@every_kind
@pytest.mark.parametrize("mode", ["FULL", "PIECEWISE"])
def test_drafting_for_itself(kind, mode):
    with engine_for(model := tiny_vision(kind), mode, speculative_config=drafting(model), **SMALL) as engine:
        assert play(engine, shown(kind)) == reference(model, shown(kind))
        assert paths_taken(engine) == paths_taken(engine, "drafter") == PATHS[mode]
        assert encoded(engine) == encoded(engine, "drafter") == each_once(shown(kind))
        acceptance = engine.stats().acceptance
    assert acceptance.accepted_tokens == acceptance.draft_tokens > 30


@every_kind
def test_a_drafter_that_lags_finds_the_images_of_a_cached_prefix(kind):
    drafter = drafting(model := tiny_vision(kind), enable_adaptive_verification=True)
    with engine_for(model, speculative_config=drafter, max_num_seqs=4, enforce_eager=True) as engine:
        for drafts in (0, 3):
            engine.drafting.dictate([drafts])
            assert play(engine, shown(kind)) == reference(model, shown(kind))
        stats = engine.stats()
    assert stats.counters.prefix_cache_hits > 0
    assert stats.acceptance.accepted_tokens == stats.acceptance.draft_tokens > 10


@pytest.mark.parametrize("method", ["ngram", "dflash", "other tokens"])
def test_drafters_that_see_no_images(tmp_path, method, caplog):
    if method == "ngram":
        drafter = drafting(method, prompt_lookup_min=1)
    elif method == "dflash":
        drafter = drafting(
            write_tiny_drafter(tmp_path, write_tiny_llama(tmp_path / "a", vocab_size=VOCAB_SIZE), method)
        )
    else:
        drafter = drafting(write_vision(QWEN3_VL, tmp_path, vision={"spatial_merge_size": 1}))
        (tmp_path / "preprocessor_config.json").write_text('{"patch_size": 3, "merge_size": 1}')
    with engine_for(tiny_vision(QWEN3_VL), speculative_config=drafter, **SMALL) as engine:
        assert play(engine, shown(QWEN3_VL)) == reference(tiny_vision(QWEN3_VL), shown(QWEN3_VL))
        assert engine.stats().acceptance.draft_tokens > 0
        assert list(engine.graph_report()["image_encoders"]) == ["target"]
    assert ("cut images into tokens in different ways" in caplog.text) == (method == "other tokens")


def test_mtp_has_the_targets_positions(tmp_path):
    PlainMtp(load_with_transformers(write_vision(QWEN3_5, tmp_path))).save_into(tmp_path)
    with engine_for(tmp_path, speculative_config=drafting(tmp_path, method="mtp"), **SMALL) as engine:
        assert play(engine, shown(QWEN3_5)) == reference(tmp_path, shown(QWEN3_5))
        assert engine.stats().acceptance.draft_tokens > 0 and paths_taken(engine, "drafter") == {"full"}
        assert any("M-RoPE" in scratch.name for scratch in engine.runner.graph_runners[1].buffers.scratch)


@every_kind
@pytest.mark.parametrize("caching", [False, True])
def test_preemption(kind, caching):
    longer = [(prompt, replace(own, max_tokens=70)) for prompt, own in shown(kind)]
    blocks = 6 + max(len(prompt) for prompt, _ in longer) // 16
    with engine_for(
        tiny_vision(kind), num_gpu_blocks_override=blocks, enable_prefix_caching=caching, **SMALL
    ) as engine:
        assert play(engine, longer) == reference(tiny_vision(kind), longer)
        assert engine.stats().counters.preemptions > 0


@pytest.mark.parametrize("kind", [IDEFICS3, QWEN3_VL, GEMMA3])
def test_the_prefix_cache_is_keyed_by_the_image(kind):
    first, other = (prompt_of(kind, showing("0123456789", noise(30, 30, seed))) for seed in (1, 2))
    assert first.token_ids == other.token_ids and 16 <= first.mm_features[0].positions.start < 32
    whole, features = (len(first) - 1) // 16 * 16, len(first.mm_features)
    cases = [(first, 0, features), (other, 16, features), (Prompt(first.token_ids), 16, 0), (first, whole, 0)]
    expected = reference(tiny_vision(kind), [(prompt, params()) for prompt, _, _ in cases])
    assert expected[0] != expected[1] != expected[2] != expected[0]

    def counts():
        return torch.tensor([engine.stats().counters.prefix_cache_hits, encoded(engine)[0]])

    with engine_for(tiny_vision(kind), **SMALL) as engine:
        for (prompt, *wanted), reply in zip(cases, expected, strict=True):
            before = counts()
            assert play(engine, [(prompt, params())]) == [reply]
            assert (counts() - before).tolist() == wanted
        before, salted = counts(), make_requests(engine, [(first, params())], cache_salt="mine")
        assert run_to_the_end(engine, salted) == (expected[:1], {}) and (counts() - before).tolist() == [0, features]


@pytest.mark.parametrize("kind", [QWEN3_VL, GEMMA3])
def test_a_prefix_hit_may_end_inside_an_image(kind):
    first, second = (prompt_of(kind, showing("0123456789", noise(30, 30), text)) for text in ("a", "b"))
    (feature,) = second.mm_features
    with engine_for(tiny_vision(kind), **SMALL) as engine:
        for prompt in (first, second):
            assert play(engine, [(prompt, params())]) == reference(tiny_vision(kind), [(prompt, params())])
        assert engine.stats().counters.prefix_cache_hits in feature.positions[1:]
        assert encoded(engine) == (1, 1)


def test_the_same_pixels_in_another_shape_are_another_image():
    prompts = [(prompt_of(QWEN3_VL, showing(noise(*size))), params()) for size in ((24, 36), (36, 24))]
    assert prompts[0][0].token_ids == prompts[1][0].token_ids
    with engine_for(tiny_vision(QWEN3_VL), **SMALL) as engine:
        assert [play(engine, [each])[0] for each in prompts] == reference(tiny_vision(QWEN3_VL), prompts)
        assert encoded(engine) == (2, 0)


def test_more_images_than_the_encoder_cache_holds(monkeypatch):
    monkeypatch.setattr(encoder_cache, "CACHED_TOKENS", 60)
    pictures = [noise(20, 20, seed) for seed in (1, 2, 1, 3, 2, 1)]
    prompts = [(prompt_of(GEMMA3, showing(*pictures)), params())]
    with engine_for(tiny_vision(GEMMA3), **SMALL) as engine:
        assert play(engine, prompts) == reference(tiny_vision(GEMMA3), prompts)
        assert encoded(engine) == (4, 2)


@pytest.mark.parametrize(
    "flags",
    [
        {"max_num_batched_tokens": 3},
        {"long_prefill_token_threshold": 7},
        {"prefill_step_seconds": 1e-6},
        {"kv_cache_memory_bytes": 70_000, "max_model_len": 128},
    ],
    ids=str,
)
def test_nothing_cuts_an_image_whose_tokens_see_each_other(flags, caplog):
    prompts = [*crowd(2), *shown(GEMMA3)]
    with engine_for(tiny_vision(GEMMA3), **SMALL | flags) as engine:
        assert play(engine, prompts) == reference(tiny_vision(GEMMA3), prompts)
        assert engine.stats().window.released_blocks > 0
    assert ("max_num_batched_tokens is raised" in caplog.text) == ("max_num_batched_tokens" in flags)


@every_kind
def test_text_has_the_bits_that_it_has_without_the_tower(kind):
    flags = {"kv_cache_dtype": "fp8"} if kind == QWEN3_VL else {}
    with engine_for(tiny_vision(kind), **SMALL, **flags) as engine:
        play(engine, shown(kind))  # Their rows are then left with images.
        assert play(engine, crowd(4)) == reference(tiny_vision(kind), crowd(4), language_model_only=True, **flags)


def test_a_reply_may_hold_the_image_token():
    echoing = [(shown(QWEN3_VL)[0][0], params(0, logit_bias={IMAGE_ID: 100}))]
    with engine_for(tiny_vision(QWEN3_VL), enable_prefix_caching=False, **SMALL) as engine:
        play(engine, shown(QWEN3_VL))
        (reply,) = play(engine, echoing)
    assert set(reply.token_ids) == {IMAGE_ID} and [reply] == reference(tiny_vision(QWEN3_VL), echoing)


@pytest.mark.cpu_backend
@pytest.mark.parametrize("kind", [QWEN3_VL, GEMMA3])
def test_prompt_logprobs_threads_and_the_size_of_the_encoders_chunks(kind, monkeypatch):
    def scored(**flags):
        with LLM(tiny_vision(kind), **flags) as llm:
            results = llm.chat(CONVERSATIONS, params(1, prompt_logprobs=2, n=2))
        return [(each.prompt_logprobs, each.outputs) for each in results]

    expected = scored(threads=1, **REFERENCE)
    monkeypatch.setattr("surefoot.backends.cpu.backend.CpuBackend.step_tokens", 7)
    assert scored(threads=3, **SMALL) == expected


@pytest.mark.cpu_backend
@pytest.mark.parametrize("kind", [IDEFICS3, QWEN3_VL, GEMMA3])
def test_two_ranks_with_quantized_weights_and_an_adapter(kind, tmp_path):
    modules = ("q_proj", "o_proj", "down_proj", "fc1", "attn.qkv", "modality_projection.proj")
    adapter = write_adapter(tmp_path, model := tiny_vision(kind), modules=modules)
    prompts = [(*prompt, adapter if index % 2 else None) for index, prompt in enumerate(shown(kind))]
    flags = {"quantization": "int8", "enable_lora": True}
    with engine_for(model, tensor_parallel_size=2, **flags, **SMALL) as engine:
        assert play(engine, prompts) == reference(model, prompts, **flags)
        assert paths_taken(engine) == {"piecewise"}
        assert encoded(engine)[0] == each_once(prompts[::2])[0] + each_once(prompts[1::2])[0]


@pytest.mark.parametrize("kind", [IDEFICS3, QWEN3_VL, GEMMA3])
def test_an_adapter_of_the_tower_matches_peft(kind, tmp_path):
    model = write_vision(kind, tmp_path / "model")
    torch.manual_seed(0)
    config = peft.LoraConfig(init_lora_weights=False, target_modules=r".*(fc[12]|_proj|qkv|(attn|projection)\.proj)")
    oracle = peft.get_peft_model(load_with_transformers(model), config).eval()
    oracle.save_pretrained(tmp_path)
    with LLM(model, enable_lora=True, **SMALL) as llm:
        asked = showing("What?", PICTURES[0]), params(0, max_tokens=3, logit_bias={IMAGE_ID: -100})
        llm.chat(*asked)  # Its embeddings must not be used again.
        (result,) = llm.chat(*asked, lora_request=LoRARequest("a", 1, str(tmp_path)))
    assert_their_logprobs(result.outputs[0], oracle, their_inputs(model, kind, result.prompt, PICTURES[:1]))


def test_an_adapter_of_the_patches_convolution_is_refused_only_with_images(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "proj"])
    peft.get_peft_model(load_with_transformers(model := tiny_vision(QWEN3_VL)), config).save_pretrained(tmp_path)
    lora = LoRARequest("a", 1, str(tmp_path))
    with LLM(model, enable_lora=True, enforce_eager=True) as llm, pytest.raises(RequestError, match="patch_embed"):
        llm.generate("a", lora_request=lora)
    with LLM(model, enable_lora=True, enforce_eager=True, language_model_only=True) as llm:
        assert llm.generate("a", params(), lora_request=lora)[0].outputs[0].token_ids


@every_kind
def test_an_update_of_the_weights_reaches_the_tower(kind, tmp_path):
    with engine_for(trained(model := tiny_vision(kind), tmp_path), **SMALL) as engine:
        assert play(engine, shown(kind)) != reference(model, shown(kind))
        identity = engine.update_weights(WeightFiles((bytes(model),)))
        assert play(engine, shown(kind)) == reference(model, shown(kind))
    with engine_for(model, **REFERENCE) as fresh:
        assert identity == (fresh.info.weights_digest, fresh.info.vision_digest, fresh.info.fingerprint)


def test_the_fingerprint_covers_the_tower_and_the_sizing_and_the_stored_digest_does_not(tmp_path):
    def names(**flags):
        with engine_for(tmp_path, **REFERENCE, **flags) as engine:
            return engine.info.fingerprint, engine.info.weights_digest

    write_vision(QWEN3_VL, tmp_path)
    found = [names(), names(language_model_only=True), names(mm_processor_kwargs={"max_pixels": 360})]
    settings = json.loads((path := tmp_path / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"image_mean": 0.1}))
    fingerprints, digests = zip(*found, names(), strict=True)
    assert len(set(fingerprints)) == 4 and len(set(digests)) == 1


@every_kind
def test_verify_has_a_round_with_images(kind):
    verdict = verify(EngineOptions.from_keywords(tiny_vision(kind), SMALL))
    (path,) = (path for path in verdict.paths if path.name == "images")
    assert verdict.same and path.same and path.count == 2
