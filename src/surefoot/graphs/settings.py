"""What the user asked of graphs. The resolver decides what they get."""

from dataclasses import dataclass

from surefoot.graphs.modes import GraphMode


@dataclass(frozen=True)
class GraphSettings:
    mode: GraphMode = GraphMode.FULL
    enforce_eager: bool = False
    sizes: tuple[int, ...] | None = None  # Token counts, ascending.
    largest_size: int | None = None
