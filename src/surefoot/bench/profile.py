"""Where the time of a step goes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from surefoot.backends.devices import resolve_device
from surefoot.errors import ConfigError

if TYPE_CHECKING:  # Measuring a server loads no torch.
    from surefoot.backends.interface import OpTimes


@dataclass(frozen=True)
class OpProfile:
    op: str
    calls: float
    working_ms: float
    waiting_ms: float


@dataclass(frozen=True)
class Profile:
    """Of the mean step. The ops' times, `python_ms` and `host_ms` add up to `step_ms`."""

    steps: int
    step_ms: float
    ops: list[OpProfile]  # The costliest first.
    python_ms: float  # In eager steps and breaks.
    host_ms: float  # The rest, when the device had nothing to run.

    @classmethod
    def of(cls, times: "OpTimes", steps: int, seconds: float) -> "Profile":
        scale = 1000 / steps
        ops = [
            OpProfile(name, time.calls / steps, time.working_seconds * scale, time.waiting_seconds * scale)
            for name, time in times.ops.items()
        ]
        ops.sort(key=lambda op: op.working_ms + op.waiting_ms, reverse=True)
        step_ms, python_ms = seconds * scale, times.python_seconds * scale
        return cls(
            steps, step_ms, ops, python_ms, step_ms - python_ms - sum(op.working_ms + op.waiting_ms for op in ops)
        )


def check_profiled(device: str) -> None:
    """Passes only if this choice of `--device` opens a `ProfiledBackend`."""
    if device == "cuda" or resolve_device(device) == "cuda":
        raise ConfigError(
            "--profile times the CPU's kernels, and a GPU's graph cannot be timed op by op from the host. "
            "Use --device cpu, or leave out --profile and run the command under Nsight Systems or rocprof."
        )
