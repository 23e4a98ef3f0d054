"""The fingerprint changes with what the promise holds fixed, and with nothing else."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.engines import engine_for
from support.families import write_family
from support.tiny import write_tiny_llama


def fingerprint(model, **flags):
    with engine_for(model, **{"enforce_eager": True, "max_num_seqs": 2} | flags) as engine:
        return engine.info.fingerprint


def test_fast_paths_and_the_place_of_the_files_do_not_change_it(tiny, tmp_path, monkeypatch):
    expected = fingerprint(tiny)
    monkeypatch.setenv("SUREFOOT_THREADS", "3")
    copy = write_tiny_llama(tmp_path, dtype=torch.bfloat16, shard_bytes=50_000, max_position_embeddings=256, note="x")
    flags = {
        "enforce_eager": False,
        "async_scheduling": False,
        "max_num_seqs": 3,
        "block_size": 32,
        "dtype": "bfloat16",
    }
    assert fingerprint(copy, speculative_config={"model": tiny, "num_speculative_tokens": 2}, **flags) == expected


def test_each_thing_that_can_change_an_answer_changes_it(tiny, tmp_path):
    def variant(name, **config):
        return write_tiny_llama(tmp_path / name, dtype=torch.bfloat16, **config)

    tensors = load_file(file := variant("one bit") / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"].view(torch.int16)[70, 9] ^= 1
    save_file(tensors, file)
    found = [
        *map(fingerprint, (tiny, file.parent, variant("theta", rope_theta=500.0), variant("eps", rms_norm_eps=1e-6))),
        fingerprint(tiny, dtype="float32"),
        fingerprint(tiny, attention_backend="torch"),
        fingerprint(tiny, load_format="dummy"),
    ]
    assert len(set(found)) == len(found)


def test_digests_follow_the_content_and_not_the_place(tiny, tmp_path):
    def digests(model, **flags):
        with engine_for(model, enforce_eager=True, max_num_seqs=2, **flags) as engine:
            return {"weights": engine.info.weights_digest, **engine.tokenizer.digests}

    def changed(found):
        return [name for name in found if found[name] != expected[name]]

    expected, copy = digests(tiny), write_tiny_llama(tmp_path, dtype=torch.bfloat16)
    assert changed(digests(copy, dtype="float32")) == []
    assert changed(digests(copy, chat_template="{{ messages[0].content }}")) == ["chat template"]
    tensors = load_file(copy / "model.safetensors")
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, copy / "model.safetensors")
    assert changed(digests(copy)) == ["weights"]


def test_a_table_of_experts_counts_among_the_weights(tmp_path):
    before = fingerprint(model := write_family(tmp_path, "DeepseekV4ForCausalLM"))
    tensors = load_file(model / "model.safetensors")
    tensors["layers.0.ffn.gate.tid2eid"][5] = tensors["layers.0.ffn.gate.tid2eid"][5].flip(0)
    save_file(tensors, model / "model.safetensors")
    assert fingerprint(model) != before


@pytest.mark.cpu_backend
def test_the_instruction_set_does_not_change_it(tiny, monkeypatch):
    from surefoot.backends.cpu.backend import supported_isas

    found = set()
    for isa in supported_isas():
        monkeypatch.setenv("SUREFOOT_ISA", isa)
        found.add(fingerprint(tiny))
    assert len(found) == 1 < len(supported_isas())
