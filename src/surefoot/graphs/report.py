"""What a runner has captured and run. The log, `/graphs` and the metrics all print this."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class RunnerReport:
    requested_mode: str
    mode: str
    reasons: list[str]
    graphs: int
    graphs_by_path: dict[str, int]  # full, piecewise
    largest_graph_tokens: int
    breaks_per_graph: int  # In a piecewise graph; 0 if there is none.
    breaks: dict[str, int]  # The same, by layer.
    checked_graphs: int
    capture_seconds: float  # With the self-check.
    steps: dict[str, int]  # full, piecewise, eager

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        reasons = "; ".join(self.reasons)
        if self.graphs == 0:
            return f"runs eagerly: {reasons}"
        whole, piecewise = self.graphs_by_path["full"], self.graphs_by_path["piecewise"]
        kinds = [f"{whole} whole"] * bool(whole)
        kinds += [f"{piecewise} piecewise with {self.breaks_per_graph} breaks each"] * bool(piecewise)
        return (
            f"captured {self.graphs} graphs in mode {self.mode} ({', '.join(kinds)}; up to "
            f"{self.largest_graph_tokens} tokens) and checked {self.checked_graphs} against eager, "
            f"in {self.capture_seconds:.2f} s{f': {reasons}' if reasons else ''}"
        )
