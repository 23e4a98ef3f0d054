"""Decides where finished replies go in the device's `ReplyCache`, and whose lookups may read them."""

import hashlib
import itertools
from collections import OrderedDict

from surefoot.ops.lookup import KEY_LENS, NO_OWNER
from surefoot.runner.io import FinishedReply
from surefoot.scheduler.request import RunningRequest

MOST_OWNERS = 16_384
LONGEST_REPLY = 16_384  # Of a longer one, the beginning is kept.
_LARGEST_OWNER = (1 << 31) - 1


class ReplyCacheManager:
    """The oldest replies are overwritten. A draft that is accepted shows in the time that a reply takes, so only
    requests with the same `cache_salt`, which the server derives from the API key, share replies.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._next_start = 0
        self._serials = itertools.count()
        self._owners: OrderedDict[bytes, int] = OrderedDict()
        self._finished: list[FinishedReply] = []

    def owner(self, cache_salt: str) -> int:
        """A salt that has been forgotten gets a new one, and so loses its replies."""
        if self._size == 0:
            return NO_OWNER
        key = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()
        self._owners[key] = owner = self._owners.pop(key, None) or 1 + next(self._serials) % _LARGEST_OWNER
        if len(self._owners) > MOST_OWNERS:
            self._owners.popitem(last=False)
        return owner

    def add(self, running: RunningRequest) -> None:
        """Its row must keep its tokens until the next step."""
        request = running.request
        # With the prompt's last token, so that the reply's first makes a key.
        positions = range(len(request.prompt_token_ids) - 1, len(request.token_ids))
        positions = positions[: max(0, min(LONGEST_REPLY, self._size - 2))]
        if len(positions) > min(KEY_LENS):
            start = self._next_start if self._next_start + len(positions) + 2 <= self._size else 0
            self._finished.append(FinishedReply(running.row, positions, running.reply_owner, start))
            self._next_start = start + 1 + len(positions)

    def take_finished(self) -> list[FinishedReply]:
        finished, self._finished = self._finished, []
        return finished

    def clear(self) -> None:
        self._owners.clear()
        self._finished.clear()
