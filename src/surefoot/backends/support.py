"""In which steps a layer may be captured inside a whole graph."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple


class Support(IntEnum):
    NEVER = 0
    SINGLE_TOKEN_DECODE = 1
    UNIFORM_BATCH = 2  # Every request has the same number of tokens.
    ALWAYS = 3


class CaptureSupport(NamedTuple):
    """Ordered by level, so `min` finds a model's weakest layer."""

    level: Support
    layer: str


# Runs the named work of a layer that not every graph can hold. In a piecewise graph it becomes a break, so the work
# must write into buffers and return nothing.
Breakable = Callable[[str, Callable[[], object]], None]
