"""Whole steps on the Triton kernels in the interpreter: captured under the guard, self-checked and replayed."""

import pytest
import torch

from support.drafts import drafts_by_anchor
from support.engines import (
    FIXED_DRAFTS,
    REFERENCE,
    client_of,
    engine_for,
    params,
    paths_taken,
    play,
    random_ids,
    reference,
    runner_report,
)
from support.families import write_family
from support.families.vision import GEMMA3, QWEN3_VL, write_vision
from support.images import noise, showing
from support.oracle import load_oracle
from support.plain_chains import PlainEagle3
from support.tiny import write_tiny_llama
from support.tiny_drafters import write_tiny_drafter
from support.triton_backends import interpreted_backend
from support.updates import trained
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.engine import startup
from surefoot.engine.messages import WeightFiles

pytestmark = [pytest.mark.triton, pytest.mark.cpu_backend]

PROMPTS = [(random_ids(18), params(0, max_tokens=5, logprobs=1)), (random_ids(3), params(1, max_tokens=4, logprobs=0))]
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 12, "cudagraph_capture_sizes": [12], "max_model_len": 64}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return write_tiny_llama(tmp_path_factory.mktemp("interpreted"), intermediate_size=32, **sizes)


@pytest.fixture(scope="module")
def interpreted_reference(model):
    on_cpu = reference(model, PROMPTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "open_backend", lambda *_: interpreted_backend())
        with engine_for(model, **REFERENCE) as engine:
            replies = play(engine, PROMPTS)
        # The two backends sum in different orders, but draw the same noise.
        assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in on_cpu]
        torch.testing.assert_close(
            *([r.cumulative_logprob for r in each] for each in (replies, on_cpu)), rtol=0, atol=1e-4
        )
        yield replies


def test_an_update_of_the_weights(model, interpreted_reference, tmp_path):
    with engine_for(trained(model, tmp_path), **SMALL) as engine:
        engine.update_weights(WeightFiles((bytes(model),)))
        assert play(engine, PROMPTS[1:]) == interpreted_reference[1:]
        assert paths_taken(engine) == {"full"}


def test_a_model_drafts_for_itself_in_whole_graphs(model, interpreted_reference):
    with engine_for(
        model, speculative_config={"model": model, "num_speculative_tokens": 2, **FIXED_DRAFTS}, **SMALL
    ) as engine:
        assert play(engine, PROMPTS) == interpreted_reference
        assert engine.graph_report()["kernels"] == "Triton's interpreter"
        assert paths_taken(engine) == paths_taken(engine, "drafter") == {"full"}
        assert runner_report(engine)["checked_graphs"] == 2
        stats = engine.stats()
    assert stats.acceptance.accepted_tokens == stats.acceptance.draft_tokens > 0
    assert stats.counters.chunked_prefills > 0 and stats.counters.batched_steps > 0


def test_rounding_for_a_gemm_in_the_op_before_it_changes_no_bit(tmp_path, monkeypatch):
    """An engine that may take LoRAs leaves all rounding to the GEMMs."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, found = write_family(tmp_path, "Qwen3MoeForCausalLM", mlp_only_layers=[], **sizes), []
    flags = {"max_num_seqs": 1, "max_num_batched_tokens": 3, "max_model_len": 16, "dtype": "float16"}
    for enable_lora in (False, True):
        kernels = []
        monkeypatch.setattr(startup, "open_backend", lambda *_, kernels=kernels: interpreted_backend(kernels))
        with engine_for(model, **REFERENCE | flags, enable_lora=enable_lora) as engine:
            kernels.clear()
            replies = play(engine, [(random_ids(3), params(1, max_tokens=1, logprobs=2))])
        found.append((replies, kernels.count("round_inputs")))
    assert found == [(replies, 1), (replies, 6)]  # The head's, and then those of the layer's five GEMMs too.


@pytest.mark.parametrize("kind", ["dflash2", "dspark"])
def test_a_block_drafter_in_pieces(model, interpreted_reference, tmp_path, kind):
    drafter = {
        "model": write_tiny_drafter(tmp_path, model, kind, num_hidden_layers=1),
        "num_speculative_tokens": 2,
        **FIXED_DRAFTS,
    }
    drafter |= {"enforce_eager": False}
    with engine_for(model, "PIECEWISE", enforce_eager=True, speculative_config=drafter, **SMALL) as engine:
        assert play(engine, PROMPTS[1:]) == interpreted_reference[1:]
        assert paths_taken(engine, "drafter") == {"piecewise"}
        assert engine.stats().acceptance.draft_tokens > 0


def test_a_chain_drafts_as_on_the_cpu(tmp_path, monkeypatch):
    model = write_tiny_llama(tmp_path / "target", num_hidden_layers=1)
    folder = PlainEagle3(load_oracle(model), [0, 0], draft_vocab_size=100, fc_norm=True).save(tmp_path / "drafter")
    drafter, found = {"model": folder, "num_speculative_tokens": 2, "enforce_eager": False, **FIXED_DRAFTS}, []
    for backend in (CpuBackend, interpreted_backend):
        monkeypatch.setattr(startup, "open_backend", lambda *_, backend=backend: backend())
        with engine_for(model, enforce_eager=True, speculative_config=drafter, **SMALL) as engine:
            found.append(drafts_by_anchor(engine, PROMPTS[1:])[1])
            assert paths_taken(engine, "drafter") == {"full"}
    assert found[0] == found[1] != {}


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        (
            "Qwen3_5MoeForCausalLM",
            {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
            | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16},
        ),
        ("Glm4MoeLiteForCausalLM", {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "num_key_value_heads": 2}),
        (
            "DeepseekV4ForCausalLM",
            {"num_hidden_layers": 1, "compress_ratios": [4], "compress_rate_csa": 2, "index_topk": 1}
            | {"sliding_window": 2, "index_n_heads": 4, "o_groups": 1, "hc_mult": 2, "hc_sinkhorn_iters": 2},
        ),
    ],
    ids=["qwen3.5", "glm", "deepseek-v4"],
)
def test_a_family_with_experts_drafts_for_itself(tmp_path, monkeypatch, architecture, sizes):
    model = write_family(tmp_path, architecture, hidden_size=32, num_attention_heads=2, **sizes)
    prompts = [(random_ids(2), params(1, max_tokens=4, logprobs=0))]
    (on_cpu,) = reference(model, prompts)
    monkeypatch.setattr(startup, "open_backend", lambda *_: interpreted_backend())
    flags = {"max_num_seqs": 1, "max_num_batched_tokens": 3, "cudagraph_capture_sizes": [3], "max_model_len": 16}
    with engine_for(model, **REFERENCE | flags) as engine:
        (plain,) = play(engine, prompts)
    assert plain.token_ids == on_cpu.token_ids
    assert plain.cumulative_logprob == pytest.approx(on_cpu.cumulative_logprob, abs=1e-4)
    with engine_for(
        model, "FULL", speculative_config={"model": model, "num_speculative_tokens": 1, **FIXED_DRAFTS}, **flags
    ) as engine:
        assert play(engine, prompts) == [plain]
        assert paths_taken(engine) == paths_taken(engine, "drafter") == {"full"}
        acceptance = engine.stats().acceptance
    assert acceptance.accepted_tokens == acceptance.draft_tokens > 0


@pytest.mark.parametrize("kind", [QWEN3_VL, GEMMA3])
def test_an_image(kind, tmp_path, monkeypatch):
    tower = {"depth": 1, "deepstack_visual_indexes": [0]} if kind == QWEN3_VL else {"num_hidden_layers": 1}
    layers = {"num_hidden_layers": 1} | ({"layer_types": ["sliding_attention"]} if kind == GEMMA3 else {})
    model, found = write_vision(kind, tmp_path, vision=tower, **layers), []
    for opened in (lambda *_: CpuBackend(), lambda *_: interpreted_backend()):
        monkeypatch.setattr(startup, "open_backend", opened)
        with engine_for(model, **REFERENCE, max_model_len=64, max_num_batched_tokens=48) as engine:
            chat = engine.tokenizer.read_chat(showing(noise(18, 12)), add_generation_prompt=False)
            found += play(engine, [(client_of(engine).inputs.encode_chat(chat), params(0, max_tokens=2, logprobs=0))])
    assert found[0].token_ids == found[1].token_ids
    assert found[0].cumulative_logprob == pytest.approx(found[1].cumulative_logprob, abs=1e-4)
