"""How many threads and how much memory this process may use, in a container or out of one."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from surefoot.errors import ConfigError

THREADS_VARIABLE = "SUREFOOT_THREADS"
MOST_THREADS = 1024


def thread_count(root: Path = Path("/"), local_ranks: int = 1) -> int:
    if given := os.environ.get(THREADS_VARIABLE):
        if not (given.isdecimal() and len(given) < 10 and 1 <= int(given) <= MOST_THREADS):
            raise ConfigError(f"{THREADS_VARIABLE} must be an integer from 1 to {MOST_THREADS}, not {given!r}.")
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return max(1, cores // local_ranks)


def available_bytes(root: Path = Path("/")) -> int:
    kibibytes = _table(root / "proc/meminfo").get("MemAvailable:")
    available = kibibytes * 1024 if kibibytes else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _control_groups(root, "memory"):
        if limit := _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes"):
            # Cached files count towards the limit too, but they give way.
            stat = _table(group / "memory.stat")
            available = min(available, limit[0] - stat.get("anon", stat.get("total_rss", 0)))
    return max(0, available)


def processor_name(root: Path = Path("/")) -> str:
    """Its maker and model, as Linux lists them for the first core."""
    naming = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    lines = [line.partition(":") for line in _text(root / "proc/cpuinfo").partition("\n\n")[0].splitlines()]
    return " ".join([os.uname().machine, *(value.strip() for name, _, value in lines if name.strip() in naming)])


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, in either version of the interface."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (relative, *relative.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(*paths: Path) -> list[int]:
    """Empty if there is no limit, which is spelled "max" or -1."""
    words = [word for path in paths for word in _text(path).split()]
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _text(path).splitlines())}
