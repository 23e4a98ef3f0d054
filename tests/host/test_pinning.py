"""Cores and the threads' places, on made-up machines."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from surefoot.errors import ConfigError
from surefoot.host import machine
from surefoot.host.pinning import Pinning

TWO_SOCKETS = {"cores": [(core, core + 8) for core in range(8)], "nodes": ["0-3,8-11", "4-7,12-15"]}
HYBRID = [(0, 1), (2, 3), (4,), (5,), (6,), (7,)]


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    def make(cores, nodes=(), allowed=None, capacities=(), atoms="", l3=(), quota="max"):
        cpu_folder = machine.CPU_FOLDER
        files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{quota} 1", "sys/devices/cpu_atom/cpus": atoms}
        for core in cores:
            files |= {f"{cpu_folder}/cpu{cpu}/topology/thread_siblings_list": ",".join(map(str, core)) for cpu in core}
        files |= {f"sys/devices/system/node/node{node}/cpulist": cpus for node, cpus in enumerate(nodes)}
        files |= {f"{cpu_folder}/cpu{cpu}/cpu_capacity": capacity for cpu, capacity in enumerate(capacities)}
        files |= {f"{cpu_folder}/cpu{cpu}/cache/index3/level": 3 for cpu in l3}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed or sum(cores, ())))
        return tmp_path

    for name in ("SUREFOOT_THREADS", "SUREFOOT_PIN_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return make


def place(root, threads=None, rank=0, ranks=1, accepted=99):
    masks = {}

    def confine(thread, cpus):
        if thread < accepted:
            masks[thread] = cpus
        return thread < accepted

    return Pinning(confine, threads or machine.thread_count(root, ranks), rank, ranks, root), list(masks.values())


@pytest.mark.parametrize(
    ("shape", "cores"),
    [
        pytest.param(TWO_SOCKETS, TWO_SOCKETS["cores"], id="two sockets"),
        pytest.param({"cores": [(0, 1), (2, 3)]}, [(0, 1), (2, 3)], id="siblings as vCPUs"),
        pytest.param(TWO_SOCKETS | {"allowed": [1, 9, 10, 5]}, [(1, 9), (10,), (5,)], id="cpuset"),
        pytest.param(
            {"cores": [(0,), (1,), (2,), (3,)], "nodes": ["0,2", "1,3", ""]},
            [(0,), (2,), (1,), (3,)],
            id="nodes that alternate, and one of memory alone",
        ),
        pytest.param({"cores": HYBRID, "atoms": "4-7"}, [(0, 1), (4,), (5,), (2, 3), (6,), (7,)], id="hybrid"),
        pytest.param(
            {"cores": HYBRID, "atoms": "4-7", "l3": range(6)}, [(0, 1), (4,), (2, 3), (5,)], id="low-power cores"
        ),
        pytest.param(
            {"cores": HYBRID, "atoms": "4-7", "l3": range(6), "allowed": [6, 7]}, [(6,), (7,)], id="only those"
        ),
        pytest.param(
            {"cores": [(0,), (1,), (2,), (3,), (4,)], "capacities": [400, 400, 800, 800, 1024]},
            [(4,), (2,), (3,)],
            id="big.LITTLE",
        ),
    ],
)
def test_each_core_that_is_worth_it_gets_a_pinned_thread(made_up, shape, cores):
    pinning, masks = place(made_up(**shape))
    assert masks == [list(core) for core in cores]
    assert pinning.summary.startswith("pinned, one to each physical core")
    pinning.release()


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_get_disjoint_cores(made_up, ranks):
    root = made_up(**TWO_SOCKETS)
    placed = [place(root, rank=rank, ranks=ranks) for rank in range(ranks)]
    cpus = [cpu for _, masks in placed for mask in masks for cpu in mask]
    assert len(set(cpus)) == len(cpus) == 8 // ranks * 2 * ranks
    assert placed[0][0].summary.endswith("NUMA node 0)")
    assert placed[-1][0].summary.endswith("NUMA node 1)")
    for pinning, _ in placed:
        pinning.release()


def test_a_thread_for_each_sibling(made_up):
    pinning, masks = place(made_up([(0, 2), (1, 3)]), threads=4)
    assert (pinning.summary, masks) == ("pinned, one to each of CPUs 0-3, NUMA node 0", [[0], [2], [1], [3]])
    pinning.release()


@pytest.mark.parametrize(("quota", "threads"), [(3, None), ("max", 3), ("max", 12)])
def test_a_part_of_the_machine_is_never_chosen(made_up, quota, threads):
    pinning, masks = place(made_up(**TWO_SOCKETS, quota=quota), threads)
    assert masks == []
    assert pinning.summary == (
        "free to move among CPUs 0-15, NUMA nodes 0-1, as there is not one for each of the 8 physical cores"
    )


def test_a_rank_with_few_threads_keeps_to_its_node(made_up):
    pinning, masks = place(made_up(**TWO_SOCKETS), threads=2, rank=1, ranks=2)
    assert [sorted(mask) for mask in masks] == 2 * [[4, 5, 6, 7, 12, 13, 14, 15]]
    assert pinning.summary.startswith("free to move among CPUs 4-7,12-15, NUMA node 1,")


def test_only_one_engine_at_a_time_is_pinned(made_up):
    root = made_up(**TWO_SOCKETS)
    (first, _), (second, masks) = place(root), place(root)
    assert masks == []
    assert "another engine" in second.summary
    first.release()
    third, masks = place(root)
    assert len(masks) == 8
    third.release()


def test_what_prevents_pinning_is_told(made_up, monkeypatch):
    root = made_up([(0,), (1,)])
    for arguments, masks, reason in (
        ({"threads": 3}, [], "they outnumber the 2 CPUs for them"),
        ({"rank": 2, "ranks": 3}, [], "they outnumber the 0 CPUs for them"),
        ({"accepted": 1}, [[0, 1]], "the system refuses that"),
    ):
        pinning, found = place(root, **arguments)
        assert (pinning.summary, found) == (f"not pinned, as {reason}", masks)
    monkeypatch.setenv("SUREFOOT_PIN_THREADS", "0")
    assert place(root)[1] == []
    monkeypatch.setenv("SUREFOOT_PIN_THREADS", "no")
    with pytest.raises(ConfigError, match="must be 0 or 1"):
        place(root)


@pytest.mark.skipif(len(machine.allowed_cpus()) < 2, reason="One CPU leaves nowhere to go.")
def test_the_scheduling_thread_keeps_off_the_first_core(tmp_path):
    cpus, policy = machine.allowed_cpus(), os.sched_getscheduler(0)
    pinning, _ = place(tmp_path, len(cpus))

    def where():
        pinning.give_way()
        return sorted(os.sched_getaffinity(0)), os.sched_getscheduler(0)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(where).result() == (cpus[1:], os.SCHED_BATCH if policy == os.SCHED_OTHER else policy)
    assert (machine.allowed_cpus(), os.sched_getscheduler(0)) == (cpus, policy)
