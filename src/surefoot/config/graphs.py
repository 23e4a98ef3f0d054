"""What the user asked of graphs. The resolver decides what they get."""

from dataclasses import dataclass
from enum import StrEnum


class StepPath(StrEnum):
    """How a step runs."""

    FULL = "full"
    PIECEWISE = "piecewise"
    EAGER = "eager"


class GraphMode(StrEnum):
    NONE = "NONE"
    PIECEWISE = "PIECEWISE"
    FULL = "FULL"
    FULL_DECODE_ONLY = "FULL_DECODE_ONLY"
    FULL_AND_PIECEWISE = "FULL_AND_PIECEWISE"

    @property
    def decode_path(self) -> StepPath:
        return _PATHS[self][0]

    @property
    def mixed_path(self) -> StepPath:
        return _PATHS[self][1]


_PATHS = {
    GraphMode.NONE: (StepPath.EAGER, StepPath.EAGER),
    GraphMode.PIECEWISE: (StepPath.PIECEWISE, StepPath.PIECEWISE),
    GraphMode.FULL: (StepPath.FULL, StepPath.FULL),
    GraphMode.FULL_DECODE_ONLY: (StepPath.FULL, StepPath.EAGER),
    GraphMode.FULL_AND_PIECEWISE: (StepPath.FULL, StepPath.PIECEWISE),
}


@dataclass(frozen=True)
class GraphSettings:
    mode: GraphMode = GraphMode.FULL
    enforce_eager: bool = False
    sizes: tuple[int, ...] | None = None  # Token counts, ascending.
    largest_size: int | None = None
