"""What the scheduler keeps about a running request."""

from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot.engine.request import Request
from surefoot.multimodal.inputs import AudioWindow


@dataclass(eq=False)
class Seat:
    """A request's stay on the device. Preemption ends it, and a later admission makes a new one."""

    request: Request
    row: int
    blocks: list[int]
    prefill_len: int
    computed: int  # Settled positions.
    published_blocks: int
    unheard: list[AudioWindow] = field(default_factory=list)  # Audio that has yet to be encoded, the last first.
    tokens_in_flight: int = 0  # An upper bound.
    samples_in_flight: int = 0  # A lower bound.
    snapshots_due: list[int] = field(default_factory=list)  # Positions at which a chunk must end, the last first.
    drafter_lag: int = 0  # At most this many positions are missing from a draft model's cache, once all queued has run.
    drafted_blocks: int = 0  # Those that the pool knows the drafter to have filled.


class Turn(NamedTuple):
    """One seat's share of one step."""

    seat: Seat
    tokens: int
    prefill: bool
    samples: bool
    scored: range = range(0)  # The positions whose logits score the prompt.
