"""Compares two replies that should be equal, and tells a changed answer from another way of writing the same one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from surefoot.verify.url.server import Reply, Token

_EXCERPT = 40
_NO_TOKEN = Token(None, None, None)


@dataclass(frozen=True)
class Difference:
    round: str
    reply: int
    kind: str  # "text", "tokens" (that spell the same text) or "logprobs".
    position: int | None  # Of the first token that differs in any way. None if the tokens do not show it.
    token_id: int | None
    token: str | None
    logprob: float | None
    reference_token_id: int | None
    reference_token: str | None
    reference_logprob: float | None
    other_token_at: int | None  # The first position with another token, and not just another logprob.
    character: int | None  # Where the texts part. The excerpts begin there.
    text: str | None
    reference_text: str | None


@dataclass(frozen=True)
class Comparison:
    difference: Difference | None
    gap: float  # The largest between the logprobs of a token that both replies have after the same tokens.
    limit: str | None  # What could not be compared.


def compare(name: str, index: int, found: Reply, reference: Reply, across_forms: bool = False) -> Comparison:
    """Two forms of a reply, such as streamed and whole, may list its tokens and round its logprobs differently."""
    ours, theirs, limit = found.tokens, reference.tokens, None
    pairs = list(zip(ours, theirs, strict=False))
    shared = _shared(map(_same_token, ours, theirs))
    parted = bool(pairs) and shared < max(len(ours), len(theirs))
    # A stream may leave out the tokens of a chunk that has no text.
    if parted and (across_forms or found.body.get("stream")) and found.text == reference.text:
        by_id = len(ours) == len(theirs) and None not in (ours[shared].id, theirs[shared].id)
        if not by_id:
            parted, limit = False, "The server listed other tokens for the same text, so some were not compared."

    scored = {
        position: (one.logprob, other.logprob)
        for position, (one, other) in enumerate(pairs[:shared])
        if one.logprob is not None and other.logprob is not None
    }
    gaps = {position: abs(one - other) for position, (one, other) in scored.items() if one != other}
    if gaps and across_forms and _is_rounding(list(scored.values())):
        gaps, limit = {}, "The two forms round logprobs differently. They are equal at the coarser precision."
    elif not scored:
        limit = "No logprobs came, so only text was compared."
    elif len(scored) < shared:
        limit = "Some tokens came without a logprob."

    kind = "text" if found.text != reference.text else "tokens" if parted else "logprobs" if gaps else None
    if kind is None:
        return Comparison(None, 0, limit)
    other_token_at = shared if parted else None
    first = min(gaps, default=other_token_at)
    one, other = (each[first] if first is not None and first < len(each) else _NO_TOKEN for each in (ours, theirs))
    at = _shared(map(str.__eq__, found.text, reference.text)) if kind == "text" else None
    text, reference_text = (None if at is None else each.text[at : at + _EXCERPT] for each in (found, reference))
    difference = Difference(name, index, kind, first, *one, *other, other_token_at, at, text, reference_text)
    return Comparison(difference, max(gaps.values(), default=0), limit)


def _shared(equal: Iterable[bool]) -> int:
    return sum(takewhile(bool, equal))


def _same_token(one: Token, other: Token) -> bool:
    return one.text == other.text if None in (one.id, other.id) else one.id == other.id


def _is_rounding(pairs: Sequence[tuple[float, float]]) -> bool:
    """Whether one way of rounding turns all the numbers of one side into the other's. It is no tolerance."""

    def explained_by(rounded: Callable[[float], float]) -> bool:
        return all(rounded(one) == other for one, other in pairs) or all(rounded(other) == one for one, other in pairs)

    forms = (f".{digits}{notation}" for digits in range(2, 16) for notation in "fg")
    with np.errstate(over="ignore"):
        one_float32 = all(np.float32(one) == np.float32(other) for one, other in pairs)
    return one_float32 or any(explained_by(lambda value: float(format(value, form))) for form in forms)  # noqa: B023
