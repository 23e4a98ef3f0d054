"""Follows one reply through a grammar, and gives the tokens that may come next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surefoot.engine.grammar.trigger import Trigger

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.int32]  # A bit for each token.

_LONGEST_CAUSE = 300


@dataclass(frozen=True)
class Grammar:
    """Shared by requests, which copy the matcher and never advance it."""

    matcher: "LLMatcher"
    first_mask: Mask
    vocab_size: int
    eos_token_ids: frozenset[int]


def mask_of(matcher: "LLMatcher", vocab_size: int) -> Mask:
    mask = np.frombuffer(matcher.compute_bitmask(), np.int32)[: -(-vocab_size // 32)]
    # A matcher that has failed allows the end of sequence, which would pass for success.
    return np.zeros_like(mask) if matcher.is_error() else mask


def cause_of(error: object) -> str:
    """llguidance goes on to quote the grammar, in lines of its own."""
    cause = str(error).strip().partition("\n")[0].rstrip(".:")
    return cause if len(cause) <= _LONGEST_CAUSE else f"{cause[: _LONGEST_CAUSE // 2]}…{cause[-_LONGEST_CAUSE // 2 :]}"


class Cursor:
    """One thread at a time may use it.

    Where the grammar fails, the mask is empty. The request then fails only if it gets there: a draft may be rejected.
    """

    def __init__(self, grammar: Grammar, allowed: Mask, trigger: Trigger | None) -> None:
        """With a `trigger`, the reply is free up to and including that."""
        self.failure: str | None = None
        self._grammar = grammar
        self._allowed = allowed
        self._trigger = trigger
        self._start_again()

    def masks(self, first: int, tokens: Sequence[int], drafts: Sequence[int]) -> list[Mask]:
        """The mask after `tokens`, and after each draft that could be accepted.

        `tokens` are the reply from its position `first` on, which is at most `followed`.
        """
        self._rewind(first)
        masks = []
        for token in tokens:
            self._follow(token)
        for draft in (*drafts, None):
            masks.append(self._mask())
            if draft is None or draft in self._grammar.eos_token_ids or not masks[-1][draft // 32] >> draft % 32 & 1:
                break
            self._follow(draft)
        self._rewind(first + len(tokens))
        return masks

    @property
    def followed(self) -> int:
        return len(self._reply)

    def _start_again(self) -> None:
        self._matcher: LLMatcher | None = None  # Copied when it is first needed, as the request may wait long.
        self._reply: list[int] = []
        self._begins_at = 0 if self._trigger is None else None

    def _follow(self, token: int) -> None:
        self._reply.append(token)
        if self._begins_at is not None:
            self._matcher = self._matcher or self._grammar.matcher.deep_copy()
            self._matcher.consume_token(token)
        elif self._trigger and self._trigger.ends(self._reply):
            self._begins_at = self.followed

    def _mask(self) -> Mask:
        if self._trigger and self._begins_at is None:
            return self._trigger.narrow(self._allowed, self._reply)
        if self._matcher is None or self._begins_at == self.followed:
            return self._grammar.first_mask & self._allowed
        return mask_of(self._matcher, self._grammar.vocab_size) & self._allowed

    def _rewind(self, length: int) -> None:
        if self._matcher is not None and self._begins_at is not None:
            self._matcher.rollback(max(0, self.followed - max(length, self._begins_at)))
        del self._reply[length:]
        if self._begins_at is not None and length < self._begins_at:
            self._begins_at = None
        if self._matcher is not None and self._matcher.is_error():
            # A matcher never leaves that state.
            self.failure, reply = cause_of(self._matcher.get_error()), self._reply
            self._start_again()
            for token in reply:
                self._follow(token)
