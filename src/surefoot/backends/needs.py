"""What a model's layers declare as they are built, for the owner of the step buffers to provide."""

from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot.backends.ops.attention import PagedCacheSpec
from surefoot.backends.ops.state import StateSpec
from surefoot.backends.support import CaptureSupport


class Scratch(NamedTuple):
    """A buffer with a row for each token. Layers that declare the same one share it."""

    name: str
    width: int


@dataclass
class Needs:
    scratch: set[Scratch] = field(default_factory=set)
    caches: list[PagedCacheSpec] = field(default_factory=list)
    states: list[StateSpec] = field(default_factory=list)
    supports: set[CaptureSupport] = field(default_factory=set)
    rope_bytes: int = 0  # Taken already. They grow with the context, so the count of the weights leaves them out.
