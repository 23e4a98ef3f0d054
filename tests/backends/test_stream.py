import gc
import subprocess
import sys
import threading
import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from support.kernels import UNTOUCHED, ints, untouched
from surefoot.errors import CaptureError
from surefoot.quantization.weight import FLOAT32

PATIENCE = 60  # Seconds, waited only by a test that fails.


@contextmanager
def held(backend):
    """Nothing that is queued inside starts before the end."""
    gate = threading.Event()
    backend.run_eagerly(gate.wait)
    try:
        yield
    finally:
        gate.set()


def record(backend, work):
    backend.begin_capture()
    work()
    return backend.end_capture()


def add(backend, addend, total):
    backend.ops.fused_add_rms_norm(
        addend, total, torch.ones(total.shape[1]), 1.0, torch.empty_like(total), ints(len(total))
    )


def test_uploads_ops_callbacks_replays_and_downloads_run_in_order(cpu):
    total, one = torch.zeros(1, 1), torch.ones(1, 1)
    increment = record(cpu, lambda: add(cpu, one, total))
    with held(cpu):
        cpu.upload(total, np.array([5], np.float32))
        add(cpu, one, total)
        cpu.run_eagerly(lambda: total.mul_(10))
        early = cpu.download([total])
        cpu.replay(increment)
        late = cpu.download([total, one])
        assert not early.finished()
    assert [array.item() for array in late.wait()] == [61, 1]
    assert early.finished()
    assert early.wait()[0].item() == 60


def test_an_upload_takes_the_values_as_they_were_when_it_was_queued(cpu):
    destination, values = ints(0, 0), np.array([1, 2], np.int32)
    with held(cpu):
        cpu.upload(destination, values)
        values[:] = 9
    assert cpu.download([destination]).wait()[0].tolist() == [1, 2]


def test_copies_refuse_other_sizes_and_strides(cpu):
    with pytest.raises(ValueError, match="sizes must be equal"):
        cpu.upload(ints(0, 0), np.zeros(3, np.int32))
    with pytest.raises(ValueError, match="Only contiguous"):
        cpu.download([ints(0, 0, 0)[::2]])


def test_ops_inside_a_callback_finish_before_its_next_line(cpu):
    total = torch.zeros(1, 1)

    def work():
        add(cpu, torch.ones(1, 1), total)
        total.mul_(10)

    cpu.run_eagerly(work)
    cpu.synchronize()
    assert total.item() == 10


def test_recording_computes_nothing(cpu):
    total = torch.zeros(1, 1)
    graph = record(cpu, lambda: [add(cpu, torch.ones(1, 1), total) for _ in range(3)])
    cpu.synchronize()
    assert (len(graph), total.item()) == (3, 0)
    cpu.replay(graph)
    cpu.synchronize()
    assert total.item() == 3


def test_a_replay_reads_its_buffers_when_it_runs(cpu):
    source, indices, out, live = torch.zeros(3, 1), ints(0, 0, 0), untouched(3, 1), ints(0)
    graph = record(cpu, lambda: cpu.ops.gather(source, indices, out, live))
    with held(cpu):
        cpu.replay(graph)
        source[:, 0], indices[:], live[:] = torch.tensor([10, 11, 12]), ints(2, 1, 0), 2
    cpu.synchronize()
    assert out.flatten().tolist() == [12, 11, UNTOUCHED]


@pytest.mark.parametrize(
    "action",
    [
        pytest.param(lambda cpu: cpu.upload(ints(0), np.zeros(1, np.int32)), id="upload"),
        pytest.param(lambda cpu: cpu.download([ints(0)]), id="download"),
        pytest.param(lambda cpu: cpu.run_eagerly(print), id="run_eagerly"),
        pytest.param(lambda cpu: cpu.synchronize(), id="synchronize"),
        pytest.param(lambda cpu: cpu.begin_capture(), id="begin_capture"),
    ],
)
def test_a_capture_refuses_what_a_replay_would_not_repeat(cpu, action):
    cpu.begin_capture()
    with pytest.raises(CaptureError, match="during a capture"):
        action(cpu)


@pytest.mark.parametrize("recorded", [False, True])
def test_queued_work_keeps_its_tensors_alive_and_then_lets_go(cpu, recorded):
    memory, total = np.full((1, 1), 7, np.float32), torch.zeros(1, 1)
    alive = weakref.ref(memory)
    with held(cpu):
        if recorded:
            cpu.begin_capture()
        add(cpu, torch.from_numpy(memory), total)
        if recorded:
            cpu.replay(cpu.end_capture())
        del memory
        gc.collect()
        assert alive() is not None
    cpu.synchronize()
    assert total.item() == 7
    assert alive() is None


def test_replays_proceed_while_python_holds_the_gil(cpu):
    total = torch.zeros(64, 1024)
    graph, watched = record(cpu, lambda: add(cpu, torch.ones_like(total), total)), memoryview(total.numpy())
    interval, deadline = sys.getswitchinterval(), time.monotonic() + PATIENCE
    # Nothing below gives the GIL up by itself, and now no other thread may ask for it.
    sys.setswitchinterval(10 * PATIENCE)
    try:
        for _ in range(100):
            cpu.replay(graph)
        while watched[63, 1023] < 100 and time.monotonic() < deadline:
            pass
        reached = watched[63, 1023]
    finally:
        sys.setswitchinterval(interval)
    assert reached == 100


def test_a_failure_surfaces_as_itself_and_skips_later_work_until_drained(cpu):
    total = torch.zeros(1, 1)
    before = cpu.download([total])
    cpu.run_eagerly(lambda: {}["missing"])
    add(cpu, torch.ones(1, 1), total)
    for wait in (cpu.download([total]).wait, cpu.synchronize):
        with pytest.raises(KeyError, match="missing"):
            wait()
    assert before.wait()[0].item() == total.item() == 0
    cpu.drain()
    add(cpu, torch.ones(1, 1), total)
    assert cpu.download([total]).wait()[0].item() == 1


def test_a_failure_in_one_of_many_tasks_surfaces(backends):
    source, out = torch.zeros(1, 8192), torch.empty(50, 8192)
    for backend in backends:
        for bad_row in (0, 25, 49):
            backend.ops.gather(source, (torch.arange(50) == bad_row).int(), out, ints(50))
            with pytest.raises(RuntimeError, match="the gathered row 1 is outside"):
                backend.synchronize()
            backend.drain()


def start_long_graph(backend):
    """Returns, once minutes of work have begun, a tensor that the last op would raise to 1."""
    rows, out, total = torch.ones(512, 2048), torch.zeros(512, 2048), torch.zeros(1, 1)
    weight = backend.pack(torch.ones(2048, 2048), FLOAT32)
    backend.begin_capture()
    for _ in range(5000):
        backend.ops.linear(rows, weight, None, out, ints(512))
    add(backend, torch.ones(1, 1), total)
    backend.replay(backend.end_capture())
    deadline = time.monotonic() + PATIENCE
    while out[0, 0] == 0:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return total


def test_close_stops_in_the_middle_of_a_graph(cpu):
    total = start_long_graph(cpu)
    cpu.close()
    assert total.item() == 0
    with pytest.raises(RuntimeError, match="the stream is closed"):
        cpu.download([total])


def test_drain_stops_in_the_middle_of_a_graph(cpu):
    total = start_long_graph(cpu)
    cpu.drain()
    assert cpu.download([total]).wait()[0].item() == 0


def test_a_process_exits_cleanly_with_callbacks_still_queued():
    program = (
        "import time; from surefoot.backends.cpu.backend import CpuBackend; backend = CpuBackend(threads=2)\n"
        "for _ in range(10_000): backend.run_eagerly(lambda: time.sleep(0.1))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr) == (0, "")


def test_only_work_counts_as_busy(cpu):
    assert cpu.busy_seconds() == 0
    cpu.run_eagerly(lambda: time.sleep(0.01))
    cpu.synchronize()
    assert cpu.busy_seconds() >= 0.01
