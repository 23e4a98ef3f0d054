import pytest
import torch

from support.engines import crowd, engine_for, play, reference
from support.tiny import write_tiny_llama


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_threads_on_every_instruction_set(tmp_path, monkeypatch, isa, dtype):
    # Wide enough that a matmul is cut into several tasks.
    model = write_tiny_llama(tmp_path, dtype=dtype, hidden_size=136, intermediate_size=520, num_hidden_layers=1)
    monkeypatch.setenv("SUREFOOT_ISA", isa)
    monkeypatch.setenv("SUREFOOT_THREADS", "1")
    expected = reference(model, crowd(5), device="cpu")
    for threads in (2, 5):
        monkeypatch.setenv("SUREFOOT_THREADS", str(threads))
        with engine_for(model, device="cpu", max_num_seqs=8) as engine:
            assert play(engine, crowd(5)) == expected
            assert engine.graph_report()["kernels"] == f"{isa}, {threads} threads"
