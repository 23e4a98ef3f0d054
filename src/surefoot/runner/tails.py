"""Reads the ends of requests from the device: what the steps in flight add to them, and their drafts."""

from collections.abc import Sequence
from typing import NamedTuple

from surefoot.backends.interface import Backend
from surefoot.backends.request_table import RequestRows


class TailSpan(NamedTuple):
    row: int
    first: int
    most: int


class Tail(NamedTuple):
    tokens: list[int]
    drafts: list[int]


class PendingTails:
    """As they are once all that has been queued so far has run."""

    def __init__(self, backend: Backend, requests: RequestRows, spans: Sequence[TailSpan]) -> None:
        self._spans = spans
        tokens = [requests.table.tokens[row, first : first + most] for row, first, most in spans]
        self._download = backend.download([requests.scalars[: 1 + max(span.row for span in spans)], *tokens])

    def wait(self) -> list[Tail]:
        scalars, *windows = self._download.wait()
        tails = []
        for (row, first, _), window in zip(self._spans, windows, strict=True):
            length, drafts = RequestRows.lengths_in(scalars[row])
            tails.append(Tail(window[: length - first].tolist(), window[length - first :][:drafts].tolist()))
        return tails
