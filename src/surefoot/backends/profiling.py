"""Timing of single ops, which only the CPU backend has."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from surefoot.backends.devices import resolve_device
from surefoot.errors import ConfigError


@dataclass(frozen=True)
class OpTime:
    """Both times are means over the threads, so they add up to the time that passed."""

    calls: int
    working_seconds: float
    waiting_seconds: float  # Without a task, while the op ran on other threads.


@dataclass
class OpTimes:
    ops: dict[str, OpTime] = field(default_factory=dict)
    python_seconds: float = 0  # In eager steps and breaks, less the ops that they called.


class ProfiledBackend(Protocol):
    def time_ops(self) -> AbstractContextManager[OpTimes]:
        """Times what is queued inside the block. The result is filled at its end."""


def check_profiled(device: str) -> None:
    """Passes only if this choice of `--device` opens a `ProfiledBackend`."""
    if device == "cuda" or resolve_device(device) == "cuda":
        raise ConfigError(
            "--profile times the CPU's kernels, and a GPU's graph cannot be timed op by op from the host. "
            "Use --device cpu, or leave out --profile and run the command under Nsight Systems or rocprof."
        )
