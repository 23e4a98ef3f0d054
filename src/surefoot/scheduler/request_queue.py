"""The waiting requests, by priority and then by arrival."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator

from surefoot.scheduler.request import Request


def sort_key(request: Request) -> tuple[int, int]:
    return request.priority, request.serial


class RequestQueue:
    def __init__(self) -> None:
        self._requests: list[Request] = []

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        """Requests may come and go meanwhile."""
        index = 0
        while index < len(self._requests):
            yield (request := self._requests[index])
            index = bisect_right(self._requests, sort_key(request), key=sort_key)

    def snapshot(self) -> list[Request]:
        """Any thread may take one."""
        return self._requests.copy()

    def add(self, request: Request) -> None:
        insort(self._requests, request, key=sort_key)

    def discard(self, request: Request) -> None:
        index = bisect_left(self._requests, sort_key(request), key=sort_key)
        if self._requests[index : index + 1] == [request]:
            del self._requests[index]
