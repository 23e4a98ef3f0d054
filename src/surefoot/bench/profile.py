"""Where the time of a step goes."""

from dataclasses import dataclass

from surefoot.backends.profiling import OpTimes


@dataclass(frozen=True)
class OpShare:
    op: str
    calls: float
    working_ms: float
    waiting_ms: float


@dataclass(frozen=True)
class Profile:
    """Of the mean step. The ops' times, `python_ms` and `host_ms` add up to `step_ms`."""

    steps: int
    step_ms: float
    ops: list[OpShare]  # The costliest first.
    python_ms: float  # In eager steps and breaks.
    host_ms: float  # The rest, when the device had nothing to run.

    @classmethod
    def of(cls, times: OpTimes, steps: int, seconds: float) -> "Profile":
        scale = 1000 / steps
        ops = [
            OpShare(name, time.calls / steps, time.working_seconds * scale, time.waiting_seconds * scale)
            for name, time in times.ops.items()
        ]
        ops.sort(key=lambda op: op.working_ms + op.waiting_ms, reverse=True)
        step_ms, python_ms = seconds * scale, times.python_seconds * scale
        return cls(
            steps, step_ms, ops, python_ms, step_ms - python_ms - sum(op.working_ms + op.waiting_ms for op in ops)
        )
