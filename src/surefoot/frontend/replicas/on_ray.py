"""Cores on a Ray cluster. An actor holds each one's resources and is its parent. No request goes through Ray."""

import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from surefoot.config.options import EngineOptions
from surefoot.engine.channel import Address, CoreSetup
from surefoot.errors import ConfigError, one_line
from surefoot.frontend.replicas.local import LocalCore
from surefoot.frontend.replicas.replica import Ending
from surefoot.host import machine
from surefoot.host.threads import in_daemon_thread

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
try:
    import ray
except ImportError:
    raise ConfigError("--data-parallel-backend ray needs Ray. Run: pip install 'surefoot[ray]'") from None

JOIN_SECONDS = 30
_POLL_SECONDS = 0.02
_PASSED_VARIABLES = ("SUREFOOT_", "HF_", "NCCL_")  # Unless the node has them.


class _Parent:
    """The actor."""

    def start(self, setup: CoreSetup, folder: str, cpus: int | None) -> Address | None:
        """`cpus` are those that it holds, if the model runs on them."""
        with suppress(OSError):
            os.chdir(folder)
        environment = {name: value for name, value in setup.environment.items() if name not in os.environ}
        keywords = setup.keywords
        if cpus:
            node = ray.get_runtime_context().get_node_id()
            (resources,) = (each["Resources"] for each in ray.nodes() if each["NodeID"] == node)
            share = cpus / resources["CPU"]
            environment[machine.MEMORY_VARIABLE] = str(int(resources["memory"] * share))
            if not (keywords["threads"] or (os.environ | environment).get(machine.THREADS_VARIABLE)):
                cores = min(cpus, int(machine.usable_cores() * share))  # Ray counts SMT siblings.
                keywords = keywords | {"threads": max(1, cores // keywords["tensor_parallel_size"])}
        host = ray.util.get_node_ip_address()
        self._core = LocalCore(setup._replace(keywords=keywords, environment=environment, host=host))
        while not (address := self._core.address()) and not self._core.ending():
            time.sleep(_POLL_SECONDS)
        return address

    def wait(self) -> Ending:
        while not (ending := self._core.ending()):
            time.sleep(_POLL_SECONDS)
        return ending


class RayCore:
    def __init__(self, actor: Any, setup: CoreSetup, cpus: int | None) -> None:
        self._actor = actor
        self._address = actor.start.remote(setup, str(Path.cwd()), cpus)
        self._waiting = actor.wait.remote()
        self._ending: Ending | None = None

    def address(self) -> Address | None:
        address: Address | None = self._result(self._address)
        return address

    def ending(self) -> Ending | None:
        self.address()  # If the actor could not start the core, that has the cause.
        self._ending = self._ending or self._result(self._waiting) or self._ending
        return self._ending

    def kill(self) -> None:
        self._ending = self._ending or Ending("It was killed.", is_crash=False)  # Ray knows when its room is free.
        with suppress(ray.exceptions.RayError):
            ray.kill(self._actor)

    def _result(self, reference: Any) -> Any:
        try:
            return ray.get(reference) if ray.wait([reference], timeout=0)[0] else None
        except ray.exceptions.RayError as error:
            last_line = str(error).strip().splitlines()[-1]
            cause = f"Its Ray actor has failed: {one_line(Exception(last_line))}. Each node needs this Surefoot."
            self._ending = self._ending or Ending(cause, is_crash=False)
            return None


class RayPlacement:
    no_address = "Ray may have no node with room for it; see `ray status`."

    def __init__(self, options: EngineOptions) -> None:
        try:
            # Ray would try an address for minutes.
            nodes = [node["Resources"] for node in in_daemon_thread(_join).result(JOIN_SECONDS) if node["Alive"]]
        except Exception as error:
            cause = f"none answered within {JOIN_SECONDS} s" if isinstance(error, TimeoutError) else one_line(error)
            raise ConfigError(
                f"There is no Ray cluster to join ({cause}). Run `ray start` on this machine, or leave out "
                "--data-parallel-backend."
            ) from None
        self._device, self._resources = plan_resources(options, nodes)

    def start(self, index: int, setup: CoreSetup) -> RayCore:
        environment = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_VARIABLES)}
        setup = setup._replace(keywords=setup.keywords | {"device": self._device}, environment=environment)
        actor = ray.remote(scheduling_strategy="SPREAD", **self._resources)(_Parent).remote()
        return RayCore(actor, setup, self._resources["num_cpus"] if self._device == "cpu" else None)

    def close(self) -> None:
        ray.shutdown()


def plan_resources(options: EngineOptions, nodes: Sequence[Mapping[str, float]]) -> tuple[str, dict[str, Any]]:
    """The device, and what each actor asks for. On CPUs that is as much as lets all replicas fit."""
    count, ranks = options.data_parallel_size, options.tensor_parallel_size

    def places(kind: str, each: int) -> int:
        return sum(int(node.get(kind, 0) // each) for node in nodes)

    if options.device == "cuda" or (options.device == "auto" and places("GPU", 1)):
        device, kind, each = "cuda", "GPU", ranks
    elif options.threads:
        device, kind, each = "cpu", "CPU", options.threads * ranks
    else:
        most = math.floor(max(node.get("CPU", 0) for node in nodes))
        device, kind, each = "cpu", "CPU", next((n for n in range(most, 1, -1) if places("CPU", n) >= count), 1)
    if (room := places(kind, each)) < count:
        raise ConfigError(
            f"The Ray cluster has room for {room} replica(s) with {each} {kind}(s) on one node, and {count} were asked "
            "for. Add nodes, or lower --data-parallel-size."
        )
    return device, {"num_cpus": 0, f"num_{kind.lower()}s": each}


def _join() -> list[dict[str, Any]]:
    ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.ERROR)
    return list(ray.nodes())
