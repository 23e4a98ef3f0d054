"""Records a stage of a step as one graph, or as pieces with breaks between them."""

from collections.abc import Callable
from dataclasses import dataclass

from surefoot.backends.interface import Backend, Graph
from surefoot.errors import CaptureError
from surefoot.graphs.guard import CaptureGuard
from surefoot.ops.needs import Breakable


@dataclass(frozen=True)
class Break:
    """Work that runs eagerly on the live step."""

    layer: str
    work: Callable[[], object]

    def run(self) -> None:
        if self.work() is not None:
            raise CaptureError(
                f"The break in {self.layer} returned a value, but the graph after it reads only the addresses of "
                "the capture. Make it write into a step buffer and return nothing."
            )


def run_in_place(layer: str, work: Callable[[], object]) -> None:
    """The `Breakable` of eager steps and whole graphs."""
    Break(layer, work).run()


def queued_on(backend: Backend) -> Breakable:
    """The `Breakable` of ops that the host queues one by one, outside any graph or eager step."""
    return lambda layer, work: backend.run_eagerly(Break(layer, work).run)


@dataclass(frozen=True)
class Recording:
    parts: tuple[Graph | Break, ...]

    @property
    def breaks(self) -> list[Break]:
        return [part for part in self.parts if isinstance(part, Break)]

    def replay(self, backend: Backend) -> None:
        for part in self.parts:
            if isinstance(part, Break):
                backend.run_eagerly(part.run)
            else:
                backend.replay(part)


def capture(backend: Backend, stage: Callable[[Breakable], None], piecewise: bool) -> Recording:
    parts: list[Graph | Break] = []

    def close_piece() -> None:
        if piece := backend.end_capture():
            parts.append(piece)

    def break_here(layer: str, work: Callable[[], object]) -> None:
        close_piece()
        parts.append(Break(layer, work))
        backend.begin_capture()

    backend.begin_capture()
    try:
        with CaptureGuard(backend.records_torch_ops):
            stage(break_here if piecewise else run_in_place)
    finally:
        close_piece()
    if all(isinstance(part, Break) for part in parts):
        raise CaptureError("A capture recorded no op, so there would be no graph to replay.")
    recording = Recording(tuple(parts))
    parts.clear()  # A break's work refers to `break_here`, and that cycle would keep the weights after their engine.
    return recording
