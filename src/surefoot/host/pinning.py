"""Where the threads of the CPU kernels may run.

Engines cannot see each other across containers, so two that each chose a part of the machine would choose the same one.
Threads are therefore pinned only when there is nothing to choose: when there is one for every core.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable
from pathlib import Path

from surefoot.errors import ConfigError
from surefoot.host import machine

PIN_VARIABLE = "SUREFOOT_PIN_THREADS"
_REFUSED = "not pinned, as the system refuses that"


class Pinning:
    """Places a rank's threads when it is made. `confine` limits one to some CPUs, and tells whether it could."""

    def __init__(
        self,
        confine: Callable[[int, list[int]], bool],
        threads: int,
        local_rank: int = 0,
        local_ranks: int = 1,
        root: Path = Path("/"),
    ) -> None:
        self._confine = confine
        self._lock: int | None = None
        self._host_cpus: list[int] = []  # Once pinned: all but those of thread 0, which runs a step's serial parts.
        self.summary = self._place(threads, local_rank, local_ranks, root)

    def give_way(self) -> None:
        """For a thread that only plans steps. The next step has begun when it wakes, and it must not hold that up.

        As a batch thread it does not preempt a helper in the middle of a task, but waits until the helper has none.
        """
        if self._host_cpus:
            with contextlib.suppress(OSError):  # Only speed depends on it.
                os.sched_setaffinity(0, self._host_cpus)
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def release(self) -> None:
        """Lets another engine pin its threads."""
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _place(self, threads: int, local_rank: int, local_ranks: int, root: Path) -> str:
        if (wanted := os.environ.get(PIN_VARIABLE) or "1") not in ("0", "1"):
            raise ConfigError(f"{PIN_VARIABLE} must be 0 or 1, not {wanted!r}.")
        if wanted == "0":
            return f"not pinned, as {PIN_VARIABLE} is 0"
        every, allowed = machine.physical_cores(root), machine.allowed_cpus()
        cores = every[local_rank * len(every) // local_ranks :][: len(every) // local_ranks]
        cpus = [cpu for core in cores for cpu in core.cpus]
        if threads > len(cpus):
            return f"not pinned, as they outnumber the {_count(len(cpus), 'CPU')} for them"
        nodes = sorted({core.node for core in cores})
        where = f"CPUs {_listed(cpus)}, NUMA node{'s' * (len(nodes) > 1)} {_listed(nodes)}"
        if threads not in (len(cores), len(cpus)):
            reason = f"there is not one for each of the {_count(len(cores), 'physical core')}"
        elif not self._claim(root / machine.CPU_FOLDER / f"cpu{cpus[0]}"):
            reason = "another engine has pinned its own there"
        else:
            by_core = threads == len(cores)
            masks = [list(core.cpus) for core in cores] if by_core else [[cpu] for cpu in cpus]
            if not self._apply(masks, allowed):
                return _REFUSED
            self._host_cpus = [cpu for cpu in cpus if cpu not in masks[0]]
            return f"pinned, one to each physical core ({where})" if by_core else f"pinned, one to each of {where}"
        if len(cpus) < len(allowed) and not self._apply([cpus] * threads, allowed):
            return _REFUSED
        return f"free to move among {where}, as {reason}"

    def _claim(self, folder: Path) -> bool:
        """Two pinned engines would do all their serial work on the same core. The lock ends with its process."""
        try:
            self._lock = os.open(folder, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            return False
        except OSError:  # A sandbox without /sys hides other engines as well.
            pass
        return True

    def _apply(self, masks: list[list[int]], allowed: list[int]) -> bool:
        """To all threads or to none."""
        if all(self._confine(thread, cpus) for thread, cpus in enumerate(masks)):
            return True
        for thread in range(len(masks)):
            self._confine(thread, allowed)
        self.release()
        return False


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _listed(numbers: list[int]) -> str:
    """As Linux writes them: 0-3,8."""
    given = set(numbers)
    firsts, lasts = (sorted(number for number in given if number + step not in given) for step in (-1, 1))
    return ",".join(
        f"{first}-{last}" if first < last else str(first) for first, last in zip(firsts, lasts, strict=True)
    )
