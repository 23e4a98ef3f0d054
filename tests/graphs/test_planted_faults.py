"""The checks can fail: each fault is planted in a real model on the real backend, and start-up stops."""

from dataclasses import replace

import pytest
import torch

from support.engines import crowd, engine_for, play, reference
from surefoot.engine import startup
from surefoot.errors import CaptureError, EngineError
from surefoot.graphs.buffers import StepBuffers
from surefoot.layers.attention import Attention
from surefoot.layers.mlp import GatedMLP
from surefoot.models.decoder import Decoder

GRAPH_MODES = ["FULL", "PIECEWISE"]
# These faults are plain torch ops, which a GPU would record and so make sound. tests/gpu plants its own.
not_recorded = pytest.mark.cpu_backend


def start(model, mode, **flags):
    with engine_for(model, mode, max_num_seqs=4, max_num_batched_tokens=16, **flags) as engine:
        return engine.graph_report()


def plant_in_mlp(monkeypatch, fault):
    real = GatedMLP.__call__
    monkeypatch.setattr(
        GatedMLP, "__call__", lambda self, hidden, step: (fault(hidden, step), real(self, hidden, step))[1]
    )


def frozen(tensor):
    """A copy made behind the guard's back, as a kernel's launcher would make it."""
    with torch._C.DisableTorchFunction():
        return tensor.clone()


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("item", lambda hidden, step: step.live.item()),
        ("tolist", lambda hidden, step: step.batch.token_ids.tolist()),
        ("numpy", lambda hidden, step: step.batch.positions.numpy()),
        ("__bool__", lambda hidden, step: 1 if step.live else 0),
        ("__int__", lambda hidden, step: int(step.live)),
        ("__getitem__", lambda hidden, step: hidden[: step.live]),
    ],
)
def test_a_layer_that_reads_a_tensor_on_the_host(tiny, monkeypatch, mode, name, read):
    plant_in_mlp(monkeypatch, read)
    line = read.__code__.co_firstlineno
    with pytest.raises(CaptureError, match=rf"`{name}` at .*test_planted_faults.py:{line} reads a tensor on the host"):
        start(tiny, mode)


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("mul_", lambda hidden, step: hidden.mul_(2)),
        ("add", lambda hidden, step: hidden + 1),
        ("__setitem__", lambda hidden, step: hidden.__setitem__(0, 0)),
        ("__getitem__", lambda hidden, step: hidden[step.batch.positions]),
        ("zeros", lambda hidden, step: torch.zeros(3)),
        ("contiguous", lambda hidden, step: hidden[:, ::2].contiguous()),
    ],
)
@not_recorded
def test_an_op_that_is_not_recorded(tiny, monkeypatch, mode, name, op):
    plant_in_mlp(monkeypatch, op)
    with pytest.raises(CaptureError, match=rf"`{name}` at .*test_planted_faults.py:\d+ is not an op that this backend"):
        start(tiny, mode)


def test_views_pass_the_guard(tiny, monkeypatch):
    plant_in_mlp(monkeypatch, lambda hidden, step: hidden.reshape(len(hidden), 2, -1)[:, 0].T.shape)
    assert start(tiny, "FULL")["runners"]["target"]["graphs"] > 0


@pytest.mark.parametrize("mode", GRAPH_MODES)
@not_recorded
def test_a_kernel_that_bakes_in_token_ids(tiny, monkeypatch, mode):
    real = Decoder.embed

    def embed(self, step):
        return real(self, replace(step, batch=replace(step.batch, token_ids=frozen(step.batch.token_ids))))

    monkeypatch.setattr(Decoder, "embed", embed)
    assert start(tiny, "NONE")["runners"]["target"]["graphs"] == 0
    with pytest.raises(CaptureError, match=r"target: the graph for .* its replay and the eager step differ"):
        start(tiny, mode)


@pytest.mark.parametrize("mode", GRAPH_MODES)
@not_recorded
def test_a_kernel_that_bakes_in_query_starts(tiny, monkeypatch, mode):
    real = Attention.__call__

    def attend(self, hidden, step):
        batch = replace(step.batch, query_starts=frozen(step.batch.query_starts))
        return real(self, hidden, replace(step, kv_caches=[view._replace(batch=batch) for view in step.kv_caches]))

    monkeypatch.setattr(Attention, "__call__", attend)
    with pytest.raises(CaptureError, match="its replay and the eager step differ"):
        start(tiny, mode)


@not_recorded
@pytest.mark.parametrize(("op", "operand", "runner"), [("lookup", 3, "target"), ("append_draft", 2, "drafter")])
def test_a_fault_in_a_drafter_is_found_too(tiny, monkeypatch, op, operand, runner):
    real = startup.open_backend

    def with_a_baked_operand(*arguments):
        backend = real(*arguments)
        run = getattr(backend.ops, op)
        setattr(backend.ops, op, lambda *given: run(*given[:operand], frozen(given[operand]), *given[operand + 1 :]))
        return backend

    monkeypatch.setattr(startup, "open_backend", with_a_baked_operand)
    with pytest.raises(CaptureError, match=rf"{runner}: the graph for .* failed its self-check"):
        start(tiny, "FULL", speculative_config={"model": tiny, "num_speculative_tokens": 3})


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_buffer_rebound_during_start_up(tiny, monkeypatch, mode):
    real = StepBuffers.fill

    def regrow_then_fill(self, batch, key):
        scratch = min(self.scratch)
        self.scratch[scratch] = torch.zeros_like(self.scratch[scratch])
        real(self, batch, key)

    monkeypatch.setattr(StepBuffers, "fill", regrow_then_fill)
    with pytest.raises(CaptureError, match="the step buffer activated has been rebound"):
        start(tiny, mode)


def test_a_buffer_rebound_while_serving(tiny):
    with engine_for(tiny) as engine:
        assert play(engine, crowd(2)) == reference(tiny, crowd(2))
        token_ids = engine.runner.graph_runners[0].buffers.input_batch.token_ids
        token_ids.set_(token_ids.clone())
        with pytest.raises(EngineError, match="the step buffer token_ids has been rebound"):
            play(engine, crowd(2))


@pytest.mark.parametrize("mode", GRAPH_MODES)
@not_recorded
def test_a_layer_that_passes_on_a_copy_of_its_output(tiny, monkeypatch, mode):
    real = GatedMLP.__call__

    def stale_output(self, hidden, step):
        return frozen(real(self, hidden, step))

    monkeypatch.setattr(GatedMLP, "__call__", stale_output)
    with pytest.raises(CaptureError, match="its replay and the eager step differ"):
        start(tiny, mode)


def test_a_break_that_returns_a_fresh_tensor(tiny, monkeypatch):
    plant_in_mlp(monkeypatch, lambda hidden, step: step.breakable("doubling", lambda: hidden * 2))
    with pytest.raises(CaptureError, match="The break in doubling returned a value"):
        start(tiny, "PIECEWISE")


@not_recorded
def test_a_break_that_writes_in_place_is_sound_and_is_reported(tiny, monkeypatch):
    def double(hidden):
        hidden.mul_(2)

    plant_in_mlp(monkeypatch, lambda hidden, step: step.breakable("doubling", lambda: double(hidden)))
    assert start(tiny, "PIECEWISE")["runners"]["target"]["breaks"] == {"attention": 2, "doubling": 2}
    with pytest.raises(CaptureError, match="`mul_`"):
        start(tiny, "FULL")


@pytest.mark.parametrize("slot", [0, -1])
def test_padding_that_writes_to_the_cache(tiny, monkeypatch, slot):
    real = Attention.__call__

    def attend(self, hidden, step):
        def write_every_row():
            keys = step.kv_caches[0].cache.keys
            for padded in step.batch.slots[step.batch.slots < 0]:
                keys[slot // 16, slot % 16] = padded

        step.breakable("careless write", write_every_row)
        return real(self, hidden, step)

    monkeypatch.setattr(Attention, "__call__", attend)
    with pytest.raises(CaptureError, match=f"cache slot {slot % 160} was written, which belongs to no live token"):
        start(tiny, "PIECEWISE", num_gpu_blocks_override=10)


@pytest.mark.cpu_backend
def test_a_captured_kernel_that_writes_padding_to_slot_zero(tiny, monkeypatch):
    real = Attention.__call__
    slot_zero, one_row = torch.zeros(1, dtype=torch.int32), torch.ones(1, dtype=torch.int32)

    def attend(self, hidden, step):
        # Only a padded step has the fault, so the eager step is clean. Its last row is never live.
        if len(hidden) in (4, 8):
            padding = replace(step.batch, live_tokens=one_row, slots=slot_zero, positions=slot_zero)
            step.ops.rope_cache(self.qkv_proj(hidden, step)[-1:], self._rope_table, step.kv_caches[0].cache, padding)
        return real(self, hidden, step)

    monkeypatch.setattr(Attention, "__call__", attend)
    with pytest.raises(CaptureError, match="cache slot 0 was written"):
        start(tiny, "FULL")


@not_recorded
def test_checking_all_graphs_finds_a_fault_in_just_one(tiny, monkeypatch):
    real = Decoder.embed

    def embed(self, step):
        baked = replace(step, batch=replace(step.batch, token_ids=frozen(step.batch.token_ids)))
        return real(self, baked if len(step.batch.token_ids) == 64 else step)

    monkeypatch.setattr(Decoder, "embed", embed)
    with engine_for(tiny, max_num_seqs=4) as engine, pytest.raises(CaptureError, match="the graph for 64 tokens"):
        engine.runner.graph_runners[0].check_all()
