"""The order of requests: by priority, and then by arrival."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator

from surefoot.engine.request import Request


def rank(request: Request) -> tuple[int, int]:
    return request.priority, request.serial


class WaitingLine:
    def __init__(self) -> None:
        self._requests: list[Request] = []

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        """Requests may come and go meanwhile."""
        place = 0
        while place < len(self._requests):
            yield (request := self._requests[place])
            place = bisect_right(self._requests, rank(request), key=rank)

    def add(self, request: Request) -> None:
        insort(self._requests, request, key=rank)

    def discard(self, request: Request) -> None:
        place = bisect_left(self._requests, rank(request), key=rank)
        if self._requests[place : place + 1] == [request]:
            del self._requests[place]
