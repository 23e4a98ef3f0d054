"""Follows one reply through its grammar, from the token at which that starts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surefoot.backends.token_masks import mask_bits

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from surefoot.structured_output.compiler import CompiledGrammar


Mask = NDArray[np.int32]  # A bit for each token.
_LONGEST_CAUSE = 300


class Trigger:
    """A model may also spell its text in pieces, which is the same to whoever reads the reply.

    The reply cannot end before it, as none of what the grammar asks for would be there.
    """

    def __init__(self, token: int, spellings: Sequence[bytes], eos_token_ids: Collection[int]) -> None:
        self._going_on = mask_bits(np.array([each not in eos_token_ids for each in range(len(spellings))]))
        self._token = token
        self._spellings = spellings
        self._text = text = spellings[token]
        self.reach = len(text) + 1  # In tokens.
        # By the part that is written: all tokens but those that would finish it and run on, unseen by the grammar.
        self._safe = {text[:cut]: self._stopping_at(text[cut:]) for cut in range(1, len(text))}

    def ends(self, reply: Sequence[int]) -> bool:
        is_piece = len(self._spellings[reply[-1]]) < len(self._text)
        return reply[-1] == self._token or (is_piece and self._tail(reply).endswith(self._text))

    def narrow(self, allowed: Mask, reply: Sequence[int]) -> Mask:
        allowed, tail = allowed & self._going_on, self._tail(reply)
        for written, safe in self._safe.items():
            if tail.endswith(written):
                allowed = allowed & safe
        return allowed

    def _stopping_at(self, rest: bytes) -> Mask:
        return mask_bits(np.array([each == rest or not each.startswith(rest) for each in self._spellings]))

    def _tail(self, reply: Sequence[int]) -> bytes:
        return b"".join(self._spellings[token] for token in reply[-self.reach :])


def cause_of(error: object) -> str:
    """llguidance goes on to quote the grammar, in lines of its own."""
    cause = str(error).strip().partition("\n")[0].rstrip(".:")
    if "Current row has" in cause or "Too many items" in cause:
        return (
            "Too many items for the parser, from right recursion (write a repetition with * or +), "
            "from ambiguity or from thousands of alternatives"
        )
    return cause if len(cause) <= _LONGEST_CAUSE else f"{cause[: _LONGEST_CAUSE // 2]}…{cause[-_LONGEST_CAUSE // 2 :]}"


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


def only_token(mask: Mask) -> int | None:
    """The token that a mask forces."""
    if np.count_nonzero(mask) != 1:
        return None
    word = int(mask.nonzero()[0][0])
    bits = int(mask[word]) & 0xFFFFFFFF
    return 32 * word + bits.bit_length() - 1 if bits.bit_count() == 1 else None


@dataclass
class _Place:
    has_begun: bool
    matcher: "LLMatcher | None" = None  # Copied when it is first needed, as the request may wait long.
    tail: list[int] = field(default_factory=list)  # The last tokens, until the grammar has begun.

    def copy(self) -> "_Place":
        return _Place(self.has_begun, self.matcher and self.matcher.deep_copy(), self.tail)


class GrammarMatcher:
    """Where the grammar fails, the mask is empty. The request fails only if it gets there: a draft may be rejected.

    It never rolls a matcher back, as llguidance may then answer with the mask that it made for the dropped tokens.
    """

    def __init__(self, grammar: "CompiledGrammar", allowed: Mask, trigger: Trigger | None) -> None:
        """With a `trigger`, the reply is free up to and including that."""
        self.failure: str | None = None
        self._grammar = grammar
        self._allowed = allowed
        self._trigger = trigger
        self._reply: list[int] = []
        self._settled = _Place(has_begun=trigger is None)
        # From there on. A model drafter asks for them a draft at a time, and the target then for all.
        self._drafts: list[int] = []
        self._after_drafts: _Place | None = None
        self._masks: list[Mask] = []

    def masks(self, first: int, tokens: Sequence[int], drafts: Sequence[int]) -> list[Mask]:
        """The mask after `tokens`, and after each draft that could be accepted.

        `tokens` are the reply from its position `first` on, which is at most `followed`.
        """
        with self._grammar.lock:
            self._settle(first, tokens)
            if self._drafts[: len(drafts)] != list(drafts[: len(self._drafts)]):
                self._drafts, self._after_drafts, self._masks = [], None, self._masks[:1]
            self._masks = self._masks or [self._mask(self._settled)]
            for draft in drafts[len(self._drafts) :]:
                if draft in self._grammar.eos_token_ids or not allows(self._masks[-1], draft):
                    break
                self._after_drafts = self._after_drafts or self._settled.copy()
                self._follow(self._after_drafts, draft)
                self._masks.append(self._mask(self._after_drafts))
                self._drafts.append(draft)
            return self._masks[: 1 + len(drafts)]

    @property
    def followed(self) -> int:
        return len(self._reply)

    @property
    def group(self) -> object:
        return self._grammar

    @property
    def group_bytes(self) -> int:
        return self._grammar.memory_bytes

    def _settle(self, first: int, tokens: Sequence[int]) -> None:
        known = self._reply[first:]
        if known == list(tokens):
            return
        self._drafts, self._after_drafts, self._masks = [], None, []
        if known != list(tokens[: len(known)]):  # A preemption has dropped some.
            tokens, known = [*self._reply[:first], *tokens], []
            self._reply, self._settled = [], _Place(has_begun=self._trigger is None)
        for token in tokens[len(known) :]:
            self._follow(self._settled, token)
            self._reply.append(token)

    def _follow(self, place: _Place, token: int) -> None:
        if place.has_begun:
            place.matcher = place.matcher or self._grammar.matcher.deep_copy()
            self._grammar.consume(place.matcher, token)
        elif self._trigger:
            place.tail = [*place.tail[-self._trigger.reach :], token]
            place.has_begun = self._trigger.ends(place.tail)

    def _mask(self, place: _Place) -> Mask:
        if self._trigger and not place.has_begun:
            return self._trigger.narrow(self._allowed, place.tail)
        if place.matcher is None:
            return self._grammar.first_mask & self._allowed
        mask = self._grammar.mask(place.matcher)
        if place.matcher.is_error():
            self.failure = cause_of(place.matcher.get_error())
        return mask & self._allowed
