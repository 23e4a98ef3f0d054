"""Logprobs on the wire. There are three forms: a completion's, a chat's and a prompt's.

Their lists are iterators, as a logprob takes dozens of times more memory in these forms than in the engine's.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, tee

from surefoot.outputs import Logprob
from surefoot.server.wire import Json
from surefoot.tokenizer.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_FEW_TOKENS = 64

_Scores = dict[int, Logprob]
_Scored = tuple[Sequence[int], Iterable[_Scores | None]]


def logprobs_per_token(alternatives: int | None) -> int:
    return 0 if alternatives is None else 1 + alternatives


class ScoreWriter:
    def __init__(self, tokenizer: Tokenizer, spell_as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._spell_as_ids = spell_as_ids

    def columns(self, parts: Sequence[_Scored], alternatives: int, offset: int) -> tuple[Json, int]:
        """Also returns the offset that follows. The first token of a prompt has no scores."""
        token_ids = [token_id for ids, _ in parts for token_id in ids]
        offsets = list(accumulate(map(len, map(self._tokenizer.token_text, token_ids)), initial=offset))
        end = offsets.pop()

        def scored() -> Iterator[tuple[int, _Scores | None]]:
            return chain.from_iterable(zip(ids, scores, strict=True) for ids, scores in parts)

        # Two columns read the scores. Only a few may wait for the second.
        own, top = tee(scored()) if len(token_ids) <= _FEW_TOKENS else (scored(), scored())
        columns = {
            "tokens": (self._spelled(token_id, self._tokenizer.token_text(token_id)) for token_id in token_ids),
            "token_logprobs": (_finite(scores[token_id]) if scores else None for token_id, scores in own),
            "top_logprobs": (
                scores and self._top(_trimmed(scores, token_id, alternatives)) for token_id, scores in top
            ),
            "text_offset": offsets,
        }
        return columns, end

    def entries(self, scored: Iterable[tuple[int, _Scores]], alternatives: int) -> Iterator[Json]:
        return (
            self._entry(token_id, scores[token_id])
            | {"top_logprobs": [self._entry(*candidate) for candidate in _likeliest(scores, alternatives)]}
            for token_id, scores in scored
        )

    def _top(self, scores: _Scores) -> dict[str, float]:
        top: dict[str, float] = {}
        for candidate, score in scores.items():
            # Parts of characters are all spelled alike.
            top.setdefault(self._spelled(candidate, score.decoded_token), _finite(score))
        return top

    def _entry(self, token_id: int, score: Logprob) -> Json:
        token, data = self._spelled(token_id, score.decoded_token), self._tokenizer.token_bytes(token_id)
        return {"token": token, "logprob": _finite(score), "bytes": list(data)}

    def _spelled(self, token_id: int, text: str) -> str:
        return f"token_id:{token_id}" if self._spell_as_ids else text


def prompt_entries(
    token_ids: Sequence[int], scored: Sequence[_Scores | None], alternatives: int
) -> Iterator[Json | None]:
    return (
        {
            str(candidate): {"logprob": _finite(score), "rank": score.rank, "decoded_token": score.decoded_token}
            for candidate, score in _trimmed(scores, token_id, alternatives).items()
        }
        if scores
        else None
        for token_id, scores in zip(token_ids, scored, strict=True)
    )


def _likeliest(scores: _Scores, count: int) -> list[tuple[int, Logprob]]:
    return sorted(scores.items(), key=lambda item: (item[1].rank, item[0]))[:count]


def _trimmed(scores: _Scores, token_id: int, alternatives: int) -> _Scores:
    """A prompt is scored once, though `echo` and `prompt_logprobs` may ask for different numbers of alternatives."""
    if len(scores) <= alternatives:
        return scores
    return {token_id: scores[token_id], **dict(_likeliest(scores, alternatives))}


def _finite(score: Logprob) -> float:
    return max(_LOWEST_LOGPROB, score.logprob)
