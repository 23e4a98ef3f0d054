"""Where the threads of the CPU kernels may run.

Engines cannot see each other across containers, so two that each chose a part of the machine would choose the same one.
Threads are therefore pinned only when there is nothing to choose: when there is one for every core.
"""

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
        self.summary = self._place(threads, local_rank, local_ranks, root)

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
        elif threads == len(cores):
            done = self._apply([list(core.cpus) for core in cores], allowed)
            return f"pinned, one to each physical core ({where})" if done else _REFUSED
        else:
            return f"pinned, one to each of {where}" if self._apply([[cpu] for cpu in cpus], allowed) else _REFUSED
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
