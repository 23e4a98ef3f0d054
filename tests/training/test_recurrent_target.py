"""Qwen3.5 with DFlash2, 7 drafts and piecewise graphs: the set-up in which other engines have rejected every draft."""

import torch
from safetensors.torch import load_file, save_file

from support.engines import engine_for, params, paths_taken, play, reference, runner_report
from support.families import write_family


def write_counting_qwen(folder):
    """It mostly goes round twelve tokens. Its noisy layers sway every logprob, and now and then the choice."""
    file = write_family(folder, "Qwen3_5MoeForCausalLM", max_position_embeddings=96) / "model.safetensors"
    tensors = load_file(file)
    embedding, ids = tensors["model.embed_tokens.weight"], torch.arange(320)
    embedding[ids, ids % 12] = 12
    tensors["lm_head.weight"] *= 0.3
    tensors["lm_head.weight"][12 + torch.arange(1, 13) % 12 + 60, torch.arange(12)] = 1.5
    save_file(tensors, file, metadata={"format": "pt"})
    return folder


def test_output_and_acceptance_equal_the_eager_runs(train, tmp_path):
    model = write_counting_qwen(tmp_path / "target")
    train(tmp_path / "drafter", "dflash2", seconds=70, model=model, drafts=7)
    drafter = {"model": tmp_path / "drafter", "num_speculative_tokens": 7, "enable_adaptive_verification": False}
    prompts = [(f"Count from {index}", params(index % 2, seed=index, max_tokens=40)) for index in range(4)]
    acceptances = {}
    for mode, path in (("NONE", "eager"), ("PIECEWISE", "piecewise")):
        with engine_for(model, mode, speculative_config=drafter, max_num_seqs=4, max_num_batched_tokens=64) as engine:
            assert play(engine, prompts) == reference(model, prompts)
            assert paths_taken(engine) == paths_taken(engine, "drafter") == {path}
            assert runner_report(engine)["breaks"] == ({"attention": 1} if mode == "PIECEWISE" else {})
            acceptances[mode] = engine.stats().acceptance
    assert acceptances["PIECEWISE"] == acceptances["NONE"]
    assert acceptances["NONE"].mean_acceptance_length > 2
    assert acceptances["NONE"].accepted_tokens < acceptances["NONE"].draft_tokens
