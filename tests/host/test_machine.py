import os

import pytest

from surefoot.host import machine

V1 = "5:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n2:cpuset:/other\n1:name=systemd:/other\n"
V2 = "0::/pod/app\n"


@pytest.fixture(autouse=True)
def no_overrides(monkeypatch):
    monkeypatch.delenv("SUREFOOT_THREADS", raising=False)


def made_up_root(root, membership, group_files):
    files = {
        "proc/self/cgroup": membership,
        "proc/meminfo": "MemTotal:  900 kB\nMemAvailable:  100 kB\nHugePages_Total: 0",
    }
    for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in group_files.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text.strip()}\n")
    return root


def v1_quota(group, quota):
    return {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": str(quota), f"cpu,cpuacct/{group}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        pytest.param(V2, {"pod/app/cpu.max": "max 100000"}, 16, id="v2 unlimited"),
        pytest.param(V2, {"pod/app/cpu.max": "250000 100000"}, 3, id="v2 rounds up"),
        pytest.param(V2, {"pod/app/cpu.max": "1000 100000"}, 1, id="v2 a sliver"),
        pytest.param(V2, {"pod/app/cpu.max": "6400000 100000"}, 16, id="v2 above the mask"),
        pytest.param(V2, {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "200000 50000"}, 4, id="v2 parent"),
        pytest.param(V2, {"other/cpu.max": "100000 100000"}, 16, id="v2 another group"),
        pytest.param("0::/", {"cpu.max": "200000 100000"}, 2, id="v2 in a namespace"),
        pytest.param(V1, v1_quota("pod/app", -1), 16, id="v1 unlimited"),
        pytest.param(V1, v1_quota("pod/app", 350000), 4, id="v1"),
        pytest.param(V1, v1_quota(".", 200000), 2, id="v1 mounted at the container's group"),
        pytest.param(V1 + V2, v1_quota("pod", 500000), 5, id="hybrid"),
    ],
)
def test_threads_follow_the_quota(tmp_path, monkeypatch, membership, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert machine.thread_count(made_up_root(tmp_path, membership, files)) == threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="This system has no affinity masks.")
def test_threads_follow_the_affinity_mask(tmp_path):
    cores = os.sched_getaffinity(0)
    assert machine.thread_count(tmp_path) == len(cores)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert machine.thread_count(tmp_path) == 1
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    ("membership", "files", "available"),
    [
        pytest.param(V2, {"pod/app/memory.max": "max"}, 102_400, id="v2 unlimited"),
        pytest.param(V2, {"pod/app/memory.max": "5000", "pod/app/memory.stat": "anon 1000\nfile 3000"}, 4000, id="v2"),
        pytest.param(
            V2,
            {"pod/app/memory.max": "5000", "pod/memory.max": "6000", "pod/memory.stat": "anon 4000"},
            2000,
            id="v2 parent",
        ),
        pytest.param(V2, {"pod/app/memory.max": "5000", "pod/app/memory.stat": "anon 6000"}, 0, id="v2 over the limit"),
        pytest.param(V1, {"memory/pod/app/memory.limit_in_bytes": "9223372036854771712"}, 102_400, id="v1 unlimited"),
        pytest.param(
            V1, {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "rss 1\ntotal_rss 2000"}, 3000, id="v1"
        ),
    ],
)
def test_memory_follows_the_limit(tmp_path, membership, files, available):
    assert machine.available_bytes(made_up_root(tmp_path, membership, files)) == available


def test_without_proc_all_physical_memory_counts(tmp_path):
    assert machine.available_bytes(tmp_path) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
