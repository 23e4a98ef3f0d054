"""The key: the only thing that the host tells a step."""

from dataclasses import dataclass

from surefoot.graphs.batch import Batch


@dataclass(frozen=True)
class GraphKey:
    tokens: int  # With padding, as `requests` is.
    requests: int
    query_len: int | None  # The tokens planned for every request of a decode step; None for a mixed one.
    adapters: int = 0  # Padded too: none, or as many as there are slots.

    @classmethod
    def exact(cls, batch: Batch, max_adapters: int = 0) -> "GraphKey":
        """A prompt chunk makes a step mixed, even if it has the length of the decodes beside it."""
        lens = batch.planned_lens.tolist()
        uniform = min(lens) == max(lens) and not batch.prefill.any()
        return cls(sum(lens), len(lens), lens[0] if uniform else None, max_adapters * batch.adapted)

    def __str__(self) -> str:
        lens = "mixed" if self.query_len is None else f"{self.query_len} each"
        return f"{self.tokens} tokens of {self.requests} requests ({lens})" + ", with adapters" * bool(self.adapters)
