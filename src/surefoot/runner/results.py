"""Reads what a step sampled, once it has reached the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, NamedTuple

from numpy.typing import NDArray

from surefoot.backends.interface import Download
from surefoot.ops.input_batch import NO_TOKEN


class SampledToken(NamedTuple):
    id: int
    logprobs: Sequence[float] = ()  # Its row of `Samples`, as is the next. Empty unless asked for.
    logprob_ids: Sequence[int] = ()


class Outcome(NamedTuple):
    """One request's share of a step."""

    tokens: list[SampledToken]
    drafted: int
    accepted: int
    broken: bool  # After `tokens` came logits that are not finite.
    taps: NDArray[Any] | None = None  # A row for each token computed.
    scores: Sequence[SampledToken] = ()  # Of its prompt. They end early at logits that are not finite.


class PendingScores(NamedTuple):
    slabs: list[Download]
    spans: list[tuple[int, int]]  # The length of each, and its number of alternatives.

    def wait(self) -> Iterator[list[SampledToken]]:
        slabs = (slab.wait() for slab in self.slabs)
        rows = ((token, row, arrays) for ids, *arrays in slabs for row, token in enumerate(ids.tolist()))
        for length, count in self.spans:
            finite = takewhile(lambda found: found[0] != NO_TOKEN, list(islice(rows, length)))
            yield [_scored(token, row, count, arrays) for token, row, arrays in finite]


@dataclass(frozen=True)
class PendingStep:
    download: Download
    num_logprobs: list[int]  # For each request; -1 for none.
    taps: Download | None
    scores: PendingScores | None

    def finished(self) -> bool:
        return self.download.finished()

    def wait(self) -> list[Outcome]:
        outcomes, sampled, *logprob_arrays = self.download.wait()
        token_ids = sampled.tolist()
        results = []
        for (first, emitted, drafted, accepted), count in zip(outcomes.tolist(), self.num_logprobs, strict=True):
            tokens = [
                _scored(token, row, count, logprob_arrays) if count >= 0 else SampledToken(token)
                for row in range(first, first + emitted)
                if (token := token_ids[row]) != NO_TOKEN
            ]
            results.append(Outcome(tokens, drafted, accepted, broken=len(tokens) < emitted))
        for index, scores in enumerate(self.scores.wait() if self.scores else ()):
            results[index] = results[index]._replace(scores=scores)
        if self.taps is None:
            return results
        starts, taps = self.taps.wait()
        return [result._replace(taps=taps[starts[i] : starts[i + 1]].copy()) for i, result in enumerate(results)]


def _scored(token: int, row: int, count: int, arrays: Sequence[NDArray[Any]]) -> SampledToken:
    return SampledToken(token, *(array[row, : 1 + count].tolist() for array in arrays))
