"""Several ranks, each a process of its own, give the bits of one."""

from dataclasses import replace

import pytest

from support.adapters import write_adapter
from support.engines import crowd, engine_for, params, paths_taken, play, random_ids, reference, runner_report
from support.families import tiny_family
from support.serving import wait_until
from support.tiny import SMOLLM
from support.tiny_drafters import write_tiny_drafter
from surefoot import LLM, StructuredOutputsParams
from surefoot.models.registry import ARCHITECTURES

pytestmark = pytest.mark.cpu_backend

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "cudagraph_capture_sizes": [28]}
FIXED = {"num_speculative_tokens": 3, "enable_adaptive_verification": False}
# Each has the layers of another family, under other names.
RENAMED = (
    "Gemma3ForConditionalGeneration",
    "Gemma4UnifiedForCausalLM",
    "Gemma4UnifiedForConditionalGeneration",
    "Glm4MoeLiteForCausalLM",
    "GraniteForCausalLM",
    "InklingForConditionalGeneration",
    "MinistralForCausalLM",
    "Mistral3ForConditionalGeneration",
    "MistralForCausalLM",
    "MixtralForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "SmolLM3ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
    "VoxtralForConditionalGeneration",
)


def assert_every_rank_ran_the_same_steps(engine, size):
    def steps():
        return [rank.get("runners", {}).get("target", {}).get("steps") for rank in engine.graph_report()["ranks"]]

    wait_until(lambda: steps() == [runner_report(engine)["steps"]] * size)
    assert all(rank["collective_seconds"] > 0 for rank in engine.graph_report()["ranks"])


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name not in RENAMED])
def test_two_ranks_with_an_adapter_and_a_drafter(architecture, tmp_path):
    model = tiny_family(architecture)
    adapter = write_adapter(tmp_path, model, modules=("_proj", "_mqa", "_qkv", "_z", "_b", "lm_head", "embed_tokens"))
    prompts = [(*prompt, adapter if index == 1 else None) for index, prompt in enumerate(crowd(3))]
    flags = {"enable_lora": True, "speculative_config": {"model": model, **FIXED}, **SMALL}
    with engine_for(model, tensor_parallel_size=2, **flags) as engine:
        assert play(engine, prompts) == reference(model, prompts, enable_lora=True)
        assert paths_taken(engine) == paths_taken(engine, "drafter") == {"piecewise"}
        assert runner_report(engine)["reasons"] == [
            "the ranks' all-gather cannot be captured at all, so FULL became PIECEWISE"
        ]
        assert_every_rank_ran_the_same_steps(engine, 2)
        assert engine.stats().acceptance.accepted_tokens > 15
        assert architecture != "InklingForCausalLM" or engine.stats().window.released_blocks > 0
        with engine_for(model, enforce_eager=True) as alone:
            assert engine.info.fingerprint == alone.info.fingerprint


def test_three_ranks_share_two_key_heads_with_quantized_weights_and_no_graphs():
    model = tiny_family("Qwen3_5MoeForConditionalGeneration")
    with engine_for(model, "NONE", tensor_parallel_size=3, quantization="int4", async_scheduling=False) as engine:
        assert play(engine, crowd(2)) == reference(model, crowd(2), quantization="int4")
        assert paths_taken(engine) == {"eager"}
        assert_every_rank_ran_the_same_steps(engine, 3)


def test_grammars_prompt_logprobs_prefix_hits_and_a_block_drafter(tiny, tmp_path):
    pattern = StructuredOutputsParams(regex="[a-f]{9}[0-9]{9}")
    settings = [
        replace(params(1), structured_outputs=pattern, ignore_eos=False),
        replace(params(2), prompt_logprobs=1),
        params(3),
    ]
    drafter = {"model": write_tiny_drafter(tmp_path, tiny, "dspark"), **FIXED}
    runs = []
    for size in (1, 2):
        with LLM(tiny, tensor_parallel_size=size, speculative_config=drafter, **SMALL) as llm:
            llm._engine.core.runner.check_all()
            # Counted before any grammar: a request whose mask comes late goes without drafts for a while.
            unguided = llm.generate([random_ids(9, seed) for seed in range(2)], settings[1:])
            acceptance = llm._engine.stats().acceptance
            results = [llm.generate([random_ids(20, seed) for seed in range(3)], settings) for _ in range(2)]
            runs.append(([unguided, *results], acceptance))
    assert runs[0] == runs[1]
    assert results[1][2].num_cached_tokens == 16 and runs[1][1].draft_tokens > 0


def test_only_rank_0_weighs_the_drafter(tiny, caplog, capfd):
    drafter = {"model": tiny, "num_speculative_tokens": 3}
    with engine_for(tiny, tensor_parallel_size=2, speculative_config=drafter, enforce_eager=True) as engine:
        assert play(engine, crowd(1)) == reference(tiny, crowd(1))
    assert "cannot pay" in caplog.text and "cannot pay" not in capfd.readouterr().err


def test_the_real_model():
    prompts = [("Bees make honey by", params(1, max_tokens=6)), ("import os\n", params(0, max_tokens=4))]
    with engine_for(SMOLLM, tensor_parallel_size=3, **SMALL) as engine:
        assert play(engine, prompts) == reference(SMOLLM, prompts)
        assert runner_report(engine)["breaks"]["all-gather"] == 4 * 30 + 2
        assert_every_rank_ran_the_same_steps(engine, 3)
