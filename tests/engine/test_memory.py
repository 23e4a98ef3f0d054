"""What start-up counts before it sizes the KV cache is what it then allocates."""

import pytest

from support.engines import engine_for
from support.families import tiny_family
from support.families.building import load_with_transformers
from support.families.vision import QWEN3_5, write_vision
from support.plain_chains import PlainMtp
from support.tiny_drafters import METHODS, write_tiny_drafter
from surefoot.engine import memory
from surefoot.graphs.guard import AddressWatch


def storage_bytes(tensors):
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


@pytest.mark.parametrize(
    "case", ["LoRA", "ngram", "dspark", "Qwen3_5ForCausalLM", "DeepseekV4ForCausalLM", "InklingForCausalLM"]
)
def test_the_counted_bytes_are_those_allocated(tiny, tmp_path, monkeypatch, case):
    counted, real = [], memory._footprint
    monkeypatch.setattr(memory, "_footprint", lambda *arguments: counted.append(real(*arguments)) or counted[-1])
    model, drafter = tiny, {"method": "ngram"} if case == "ngram" else None
    if case in METHODS:
        write_tiny_drafter(tmp_path, tiny, case)
        drafter = {"method": METHODS[case], "model": tmp_path}
    elif case.endswith("ForCausalLM"):
        drafter = {"model": (model := tiny_family(case))}
    drafter = drafter and drafter | {"num_speculative_tokens": 3, "enable_adaptive_verification": False}
    with engine_for(model, enforce_eager=True, enable_lora=case == "LoRA", speculative_config=drafter) as engine:
        capacity, all_buffers = engine.runner.capacity, tuple(each.buffers for each in engine.runner.graph_runners)
        own = engine.runner._prompt_logprobs
        tensors = [tensor for _, tensor in AddressWatch((all_buffers, own._inputs, own._samples)).tensors]
        caches = [part for each in all_buffers for cache in each.kv_caches for part in (cache.keys, cache.values)]
        states = [state.slots for each in all_buffers for state in each.states]
        (footprint,) = counted
        assert footprint.buffers == storage_bytes(tensors) - storage_bytes(caches + states)
        assert footprint.state * (capacity.max_num_seqs + capacity.num_snapshots) == storage_bytes(states)
        blocks = memory.Blocks(capacity.num_blocks, capacity.num_window_blocks)
        assert blocks.total(footprint.block) == sum(part.nbytes for part in caches)
        assert bool(states) == case.endswith("ForCausalLM")


def test_the_default_mtp_is_weighed_against_what_the_encoders_leave(tmp_path, monkeypatch):
    PlainMtp(load_with_transformers(write_vision(QWEN3_5, tmp_path))).save_into(tmp_path)
    spares, real = [], memory.plan
    monkeypatch.setattr(memory, "plan", lambda *arguments: spares.append(arguments[-1]) or real(*arguments))
    with engine_for(tmp_path, enforce_eager=True, speculative_config=None, max_num_seqs=2) as engine:
        assert engine.graph_report()["image_encoders"]["target"]["buffer_bytes"] > 0
    without, beside, given = spares
    assert without > beside == given
