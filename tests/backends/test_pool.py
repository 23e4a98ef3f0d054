"""Which thread runs a task, and where that thread runs."""

import os
from contextlib import closing
from pathlib import Path

import pytest
import torch
from ops.test_lora import lora, operands
from ops.test_moe import moe_topk
from ops.test_sampler import sample_one

from support.kernels import assert_same_bits, ints
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.host import machine
from surefoot.ops.moe import Routing

ROW = 8192  # A task of `add`, which has at most one for each thread.
ROUTER_ROWS = 16  # A task of `moe_topk`.
THREADS = Path("/proc/self/task")


def add_ones(backend, tasks, times, width=ROW):
    out, ones = torch.zeros(tasks, width), torch.ones(tasks, width)
    backend.begin_capture()
    backend.ops.add(out, ones, 1.0, out, ints(tasks))
    graph = backend.end_capture()
    for _ in range(times):
        backend.replay(graph)
    backend.synchronize()
    assert (out == times).all()
    return backend._stream.task_counts()


@pytest.mark.parametrize("threads", [3, 8, 19])
def test_every_task_runs_once(threads):
    with closing(CpuBackend(threads=threads)) as backend:
        sizes = (2, threads - 1, threads, threads + 1, 2 * threads + 9)
        for tasks in sizes * 20:
            logits = torch.randn(tasks * ROUTER_ROWS, 4)
            assert torch.equal(moe_topk(backend, logits, Routing(), 1)[:, 0].long(), logits.argmax(1))
        counts = backend._stream.task_counts()
        assert sum(each.own + each.taken for each in counts) == 20 * sum(sizes)


def test_a_task_goes_to_its_own_thread_or_to_one_that_is_done():
    with closing(CpuBackend(threads=5)) as backend:
        for _ in range(200):
            first, second, *others = add_ones(backend, 2, 20, width=1 << 20)
            if second.own:
                break
    assert second.own
    assert first.own + second.taken == second.own + first.taken
    assert not any(each.own or each.taken for each in others)


def test_threads_that_share_a_cpu_are_not_waited_for():
    with closing(CpuBackend(threads=4)) as backend:
        assert all(backend._stream.confine(thread, machine.allowed_cpus()[:1]) for thread in range(4))
        assert any(each.taken for each in add_ones(backend, 4, 200))
        assert not backend._stream.confine(1, [5000])


def test_threads_are_where_the_backend_says(monkeypatch):
    monkeypatch.delenv("SUREFOOT_THREADS", raising=False)
    cores, allowed, before = machine.physical_cores(), machine.allowed_cpus(), set(THREADS.iterdir())
    with closing(CpuBackend(threads=len(cores))) as backend:
        masks = [sorted(os.sched_getaffinity(int(task.name))) for task in set(THREADS.iterdir()) - before]
    if backend.placement.startswith("pinned"):
        assert sorted(masks) == sorted(list(core.cpus) for core in cores)
    else:  # Tests run side by side.
        assert "another engine" in backend.placement
        assert masks == len(cores) * [sorted(cpu for core in cores for cpu in core.cpus)]
    assert machine.allowed_cpus() == allowed


def tasks_shared(backend):
    return sum(each.own + each.taken for each in backend._stream.task_counts())


@pytest.mark.parametrize("kind", ["matrix", "embedding"])
def test_threads_share_one_requests_lora(kind):
    stack, rows = operands(kind, torch.bfloat16, 530, 20_003, 5)
    with closing(CpuBackend(threads=1)) as alone, closing(CpuBackend(threads=3)) as shared:
        assert_same_bits(lora(shared, stack, rows, [2, 4]), lora(alone, stack, rows, [2, 4]))
        assert tasks_shared(shared) == 2 * 3


@pytest.mark.parametrize(("temperature", "passes"), [(0.0, 1), (1.0, 2)])
def test_threads_share_one_requests_sampling(temperature, passes):
    with closing(CpuBackend(threads=3)) as backend:
        sample_one(backend, torch.randn(20_000), temperature=temperature)
        assert tasks_shared(backend) == passes * 3
