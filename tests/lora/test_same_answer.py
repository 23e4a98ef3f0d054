"""The promise, for requests with adapters and for those beside them."""

import shutil
from dataclasses import replace

import pytest

from support.adapters import write_adapter
from support.engines import (
    MODES,
    PATHS,
    crowd,
    engine_for,
    params,
    paths_taken,
    play,
    random_ids,
    reference,
    runner_report,
)
from support.tiny_drafters import write_tiny_drafter
from surefoot import LLM, LoRARequest

LORA = {"enable_lora": True, "max_num_seqs": 8, "max_num_batched_tokens": 32, "cudagraph_capture_sizes": [8, 40]}


def mixed(adapters, count=8):
    choices = [None, *adapters]
    return [(*prompt, choices[index % len(choices)]) for index, prompt in enumerate(crowd(count))]


def expected(model, prompts, **flags):
    """The base's replies come from an engine that knows nothing of adapters."""
    adapted = iter(reference(model, [each for each in prompts if each[2]], enable_lora=True, **flags))
    plain = iter(reference(model, [each[:2] for each in prompts if not each[2]], **flags))
    return [next(adapted if each[2] else plain) for each in prompts]


def test_each_adapter_changes_the_answer(tiny, adapters):
    replies = expected(tiny, [(random_ids(9), params(), adapter) for adapter in (None, *adapters)])
    assert len({reply.cumulative_logprob for reply in replies}) == 4


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_three_adapters_and_the_base_in_one_batch(tiny, adapters, mode, depth):
    with engine_for(tiny, mode, async_scheduling=depth == 2, **LORA) as engine:
        graphs = runner_report(engine)["graphs"]
        assert play(engine, mixed(adapters)) == expected(tiny, mixed(adapters))
        assert play(engine, crowd(3)) == reference(tiny, crowd(3))
        assert paths_taken(engine) == PATHS[mode]
        assert runner_report(engine)["graphs"] == graphs
        assert engine.stats().counters.batched_steps > 10


@pytest.mark.parametrize("flags", [{"max_loras": 1}, {"max_loras": 2, "max_lora_rank": 33}])
def test_adapters_take_turns_in_too_few_slots_under_preemption(tiny, adapters, flags):
    with engine_for(tiny, num_gpu_blocks_override=4, max_model_len=64, **LORA, **flags) as engine:
        assert play(engine, mixed(adapters, 12)) == expected(tiny, mixed(adapters, 12))
        assert engine.stats().counters.preemptions > 0


@pytest.mark.parametrize("kind", ["ngram", "draft_model", "dspark"])
def test_with_a_drafter(tiny, adapters, tmp_path, kind):
    model = {"ngram": None, "draft_model": tiny}.get(kind, tmp_path)
    if kind == "dspark":
        write_tiny_drafter(tmp_path, tiny, kind)
    drafter = {"method": kind, "model": model, "num_speculative_tokens": 3, "enable_adaptive_verification": False}
    with engine_for(tiny, speculative_config=drafter, **LORA) as engine:
        assert play(engine, mixed(adapters)) == expected(tiny, mixed(adapters))
        runners = ["target", "drafter"] if model else ["target"]  # A lookup is part of the target's graphs.
        assert [paths_taken(engine, runner) for runner in runners] == [{"full"}] * len(runners)
        assert engine.stats().acceptance.draft_tokens > 0


def test_with_quantized_weights(tiny, adapters):
    with engine_for(tiny, quantization="int4", **LORA) as engine:
        assert play(engine, mixed(adapters)) == expected(tiny, mixed(adapters), quantization="int4")
        assert paths_taken(engine) == {"full"}


def test_the_prefix_cache_goes_by_an_adapters_content_and_not_its_name(tiny, tmp_path):
    first, prompt = write_adapter(tmp_path / "first", tiny), random_ids(40)
    with LLM(tiny, **LORA) as llm:

        def cached(folder):
            (result,) = llm.generate(prompt, params(), lora_request=folder and LoRARequest("same", 1, folder))
            return result.num_cached_tokens

        assert [cached(None), cached(first), cached(shutil.copytree(first, tmp_path / "copy"))] == [0, 0, 32]
        assert [cached(write_adapter(first, tiny, seed=1)), cached(None)] == [0, 32]


def test_a_prompt_is_scored_with_its_adapter(tiny, adapters):
    prompt, request = random_ids(9), LoRARequest("ends", 1, adapters[2])
    with LLM(tiny, **LORA) as llm:
        reply = llm.generate(prompt, params(), lora_request=request)[0].outputs[0]
        scoring = replace(params(), prompt_logprobs=2, max_tokens=1)
        adapted, base = llm.generate([prompt + reply.token_ids] * 2, scoring, lora_request=[request, None])
    assert adapted.prompt_logprobs[len(prompt) :] == reply.logprobs != base.prompt_logprobs[len(prompt) :]
