"""Cores as processes of this machine, each with its own part of the CPU, the memory or the GPUs."""

import json
import os
import signal
from contextlib import suppress
from itertools import groupby
from multiprocessing.connection import Pipe

from surefoot.backends.devices import count_gpus, environment_of_gpus
from surefoot.config.options import EngineOptions
from surefoot.engine.channel import Address, CoreSetup
from surefoot.engine.core_process import IGNORED_SIGNALS, STEP_TIMEOUT_STATUS
from surefoot.errors import ConfigError
from surefoot.frontend.replicas.replica import Ending
from surefoot.host import children, machine
from surefoot.host.cache_folder import LIMIT_VARIABLE

_FEWER = "Lower --data-parallel-size, or use more machines with --data-parallel-backend ray."


class LocalCore:
    """The process ends with the thread that makes this."""

    def __init__(self, setup: CoreSetup) -> None:
        self._link, theirs = Pipe()
        self._oom_kills = machine.oom_kills()
        with theirs:
            self._process = children.spawn("surefoot.engine.core_process", theirs, IGNORED_SIGNALS)
        with suppress(ConnectionError):  # `ending` will say what became of it.
            self._link.send_bytes(json.dumps(setup).encode())

    def address(self) -> Address | None:
        with suppress(OSError, EOFError):
            return Address(*json.loads(self._link.recv_bytes())) if self._link.poll() else None
        return None

    def ending(self) -> Ending | None:
        if (status := self._process.poll()) is None:
            return None
        if status == -signal.SIGKILL and machine.oom_kills() > self._oom_kills:
            return Ending("It was killed, probably for want of memory.", is_crash=True)
        if status < 0:
            return Ending(f"It was ended by signal {-status} ({signal.strsignal(-status)}).", -status != signal.SIGKILL)
        hint = ", as it does when a step outlasts --engine-step-timeout" * (status == STEP_TIMEOUT_STATUS)
        return Ending(f"It has exited with status {status}{hint}. The log has more.", is_crash=True)

    def kill(self) -> None:
        self._process.kill()
        self._link.close()


class LocalPlacement:
    no_address = "The machine may be overloaded."

    def __init__(self, options: EngineOptions) -> None:
        count, ranks = options.data_parallel_size, options.local_ranks
        self._cpus: list[list[int] | None] = [None] * count
        self._environments: list[dict[str, str]] = [{}] * count
        self._keywords: list[dict[str, object]] = [{}] * count
        if count == 1:
            return
        if options.device == "cuda" or (options.device == "auto" and count_gpus()):
            if (gpus := count_gpus()) < count * ranks:
                raise ConfigError(
                    f"{count} replicas of {ranks} rank(s) need {count * ranks} GPUs, and this machine has {gpus}. "
                    f"{_FEWER}"
                )
            self._environments = [environment_of_gpus(range(i * ranks, (i + 1) * ranks)) for i in range(count)]
            self._keywords = [{"device": "cuda"}] * count
            return
        if count > (usable := machine.usable_cores()):
            raise ConfigError(f"{count} replicas need a CPU core each, and this process may use {usable}. {_FEWER}")
        cores = machine.physical_cores()
        parts = divide_cores(cores, count)
        if hasattr(os, "sched_setaffinity"):
            self._cpus = [[cpu for core in part for cpu in core.cpus] for part in parts]
        # Taken once, as each would find less when the others have loaded.
        environment = {machine.MEMORY_VARIABLE: str(machine.available_bytes() // count)}
        if len({core.node for core in cores}) > 1:  # Mapped from one file, the weights would lie on one node.
            environment[LIMIT_VARIABLE] = "0"
        self._environments = [environment] * count
        if not (options.threads or os.environ.get(machine.THREADS_VARIABLE)):
            self._keywords = [{"threads": max(1, len(part) * usable // len(cores) // ranks)} for part in parts]

    def start(self, index: int, setup: CoreSetup) -> LocalCore:
        keywords = setup.keywords | self._keywords[index]
        return LocalCore(
            setup._replace(keywords=keywords, environment=self._environments[index], cpus=self._cpus[index])
        )

    def close(self) -> None:
        pass


def divide_cores(cores: list[machine.Core], count: int) -> list[list[machine.Core]]:
    """No replica shares a NUMA node unless it lies wholly within it."""
    nodes = [list(group) for _, group in groupby(cores, lambda core: core.node)]
    if count <= len(nodes):
        groups = (nodes[index * len(nodes) // count : (index + 1) * len(nodes) // count] for index in range(count))
        return [[core for node in group for core in node] for group in groups]
    shares = [1] * len(nodes)
    for _ in range(count - len(nodes)):
        shares[max(range(len(nodes)), key=lambda node: len(nodes[node]) / (shares[node] + 1))] += 1
    return [
        node[index * len(node) // share : (index + 1) * len(node) // share]
        for node, share in zip(nodes, shares, strict=True)
        for index in range(share)
    ]
