"""Follows one reply through its grammar, from the token at which that starts."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surefoot.backends.request_table import mask_bits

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
        # By the part that is written: all tokens but those that would finish it and run on, unseen by the grammar.
        self._safe = {text[:cut]: self._stopping_at(text[cut:]) for cut in range(1, len(text))}

    def ends(self, reply: Sequence[int]) -> bool:
        is_piece = len(self._spellings[reply[-1]]) < len(self._text)
        return reply[-1] == self._token or (is_piece and self._tail(reply).endswith(self._text))

    def narrow(self, allowed: NDArray[np.int32], reply: Sequence[int]) -> NDArray[np.int32]:
        allowed, tail = allowed & self._going_on, self._tail(reply)
        for written, safe in self._safe.items():
            if tail.endswith(written):
                allowed = allowed & safe
        return allowed

    def _stopping_at(self, rest: bytes) -> NDArray[np.int32]:
        return mask_bits(np.array([each == rest or not each.startswith(rest) for each in self._spellings]))

    def _tail(self, reply: Sequence[int]) -> bytes:
        return b"".join(self._spellings[token] for token in reply[-len(self._text) - 1 :])


def cause_of(error: object) -> str:
    """llguidance goes on to quote the grammar, in lines of its own."""
    cause = str(error).strip().partition("\n")[0].rstrip(".:")
    if "Current row has" in cause or "Too many items" in cause:
        return (
            "Too many items for the parser, from right recursion (write a repetition with * or +), "
            "from ambiguity or from thousands of alternatives"
        )
    return cause if len(cause) <= _LONGEST_CAUSE else f"{cause[: _LONGEST_CAUSE // 2]}…{cause[-_LONGEST_CAUSE // 2 :]}"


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
        self._matcher: LLMatcher | None = None  # Copied when it is first needed, as the request may wait long.
        self._reply: list[int] = []
        self._has_begun = trigger is None

    def masks(self, first: int, tokens: Sequence[int], drafts: Sequence[int]) -> list[Mask]:
        """The mask after `tokens`, and after each draft that could be accepted.

        `tokens` are the reply from its position `first` on, which is at most `followed`.
        """
        with self._grammar.lock:
            known = self._reply[first:]
            if known != list(tokens[: len(known)]):  # A preemption has dropped some.
                tokens, known = [*self._reply[:first], *tokens], []
                self._matcher, self._reply, self._has_begun = None, [], self._trigger is None
            for token in tokens[len(known) :]:
                self._follow(token)
            masks = [self._mask()]
            settled, length = (self._matcher, self._has_begun), self.followed
            if drafts and self._matcher:
                self._matcher = self._matcher.deep_copy()
            for draft in drafts:
                if draft in self._grammar.eos_token_ids or not masks[-1][draft // 32] >> draft % 32 & 1:
                    break
                self._follow(draft)
                masks.append(self._mask())
            self._matcher, self._has_begun = settled
            del self._reply[length:]
            return masks

    @property
    def followed(self) -> int:
        return len(self._reply)

    @property
    def group(self) -> object:
        return self._grammar

    @property
    def group_bytes(self) -> int:
        return self._grammar.memory_bytes

    def _follow(self, token: int) -> None:
        self._reply.append(token)
        if self._has_begun:
            self._matcher = self._matcher or self._grammar.matcher.deep_copy()
            self._grammar.consume(self._matcher, token)
        elif self._trigger:
            self._has_begun = self._trigger.ends(self._reply)

    def _mask(self) -> Mask:
        if self._trigger and not self._has_begun:
            return self._trigger.narrow(self._allowed, self._reply)
        if self._matcher is None:
            return self._grammar.first_mask & self._allowed
        mask = self._grammar.mask(self._matcher)
        if self._matcher.is_error():
            self.failure = cause_of(self._matcher.get_error())
        return mask & self._allowed
