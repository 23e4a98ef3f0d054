"""Replays a graph on inputs unlike those of its capture, and compares it with the eager step bit for bit."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from surefoot.errors import CaptureError
from surefoot.graphs.batch import Batch
from surefoot.graphs.key import GraphKey
from surefoot.graphs.program import Program
from surefoot.graphs.rehearsal import Rehearsal

# A graph for this many has room for a few live requests and for padding.
_ROOMY_REQUESTS = 4
_ROOMY_TOKENS = 8

Launch = Callable[[Batch, GraphKey], None]


def one_of_each_kind(keys: Iterable[GraphKey]) -> list[GraphKey]:
    """For mixed steps and each length of decode, with adapters or none: the smallest roomy key, or the roomiest."""

    def preference(key: GraphKey) -> tuple[int, ...]:
        return -min(key.requests, _ROOMY_REQUESTS), -min(key.tokens, _ROOMY_TOKENS), key.tokens, key.requests

    chosen: dict[tuple[int | None, int], GraphKey] = {}
    for key in sorted(keys, key=preference):
        chosen.setdefault((key.query_len, key.adapters), key)
    return list(chosen.values())


def check_graph(name: str, program: Program, key: GraphKey, replay: Launch) -> None:
    rehearsal = Rehearsal(program, key)

    def fault(description: str) -> CaptureError:
        return CaptureError(
            f"{name}: the graph for {key} failed its self-check: {description}. "
            "This is a fault in a layer or a kernel; enforce_eager runs without graphs."
        )

    def outcome(launch: Launch, launch_key: GraphKey) -> Mapping[str, Tensor]:
        rehearsal.set_up()
        launch(rehearsal.batch, launch_key)
        seen = rehearsal.observe()
        if (slot := rehearsal.stray_slot()) is not None:
            raise fault(f"cache slot {slot} was written, which belongs to no live token")
        return seen

    expected = outcome(program.run_eagerly, GraphKey.exact(rehearsal.batch, key.adapters))
    replayed = outcome(replay, key)
    differing = [what for what in expected if not _same_bits(expected[what], replayed[what])]
    if differing:
        more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
        raise fault(f"its replay and the eager step differ in {differing[0]}{more}")


def _same_bits(a: Tensor, b: Tensor) -> bool:
    integer = {2: torch.int16, 4: torch.int32}[a.element_size()]
    return torch.equal(a.view(integer), b.view(integer))
