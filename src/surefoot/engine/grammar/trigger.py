"""The token after which a grammar begins, such as the end of reasoning."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from surefoot.backends.request_table import mask_bits


class Trigger:
    """A model may also spell its text in pieces, which is the same to whoever reads the reply."""

    def __init__(self, token: int, spellings: Sequence[bytes]) -> None:
        self._token = token
        self._spellings = spellings
        self._text = text = spellings[token]
        # By the part that is written: all tokens but those that would finish it and run on, unseen by the grammar.
        self._safe = {text[:cut]: self._stopping_at(text[cut:]) for cut in range(1, len(text))}

    def ends(self, reply: Sequence[int]) -> bool:
        is_piece = len(self._spellings[reply[-1]]) < len(self._text)
        return reply[-1] == self._token or (is_piece and self._tail(reply).endswith(self._text))

    def narrow(self, allowed: NDArray[np.int32], reply: Sequence[int]) -> NDArray[np.int32]:
        tail = self._tail(reply)
        for written, safe in self._safe.items():
            if tail.endswith(written):
                allowed = allowed & safe
        return allowed

    def _stopping_at(self, rest: bytes) -> NDArray[np.int32]:
        return mask_bits(np.array([each == rest or not each.startswith(rest) for each in self._spellings]))

    def _tail(self, reply: Sequence[int]) -> bytes:
        return b"".join(self._spellings[token] for token in reply[-len(self._text) - 1 :])
