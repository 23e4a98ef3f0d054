"""Logprobs on the wire. There are three forms: a completion's, a chat's and a prompt's."""

from collections.abc import Iterable, Sequence

from surefoot.checkpoint import Tokenizer
from surefoot.engine.outputs import Logprob
from surefoot.server.wire import Json

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.

_Scores = dict[int, Logprob]


class ScoreWriter:
    def __init__(self, tokenizer: Tokenizer, spell_as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._spell_as_ids = spell_as_ids

    def columns(self, scored: Iterable[tuple[int, _Scores | None]], alternatives: int, offset: int) -> tuple[Json, int]:
        """Also returns the offset that follows. The first token of a prompt has no scores."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, scores in scored:
            text = scores[token_id].decoded_token if scores else self._tokenizer.token_text(token_id)
            top: dict[str, float] = {}
            for candidate, score in _trimmed(scores, token_id, alternatives).items() if scores else ():
                # Parts of characters are all spelled alike.
                top.setdefault(self._spelled(candidate, score.decoded_token), _finite(score))
            columns["tokens"].append(self._spelled(token_id, text))
            columns["token_logprobs"].append(_finite(scores[token_id]) if scores else None)
            columns["top_logprobs"].append(top or None)
            columns["text_offset"].append(offset)
            offset += len(text)
        return columns, offset

    def entries(self, scored: Iterable[tuple[int, _Scores]], alternatives: int) -> list[Json]:
        return [
            self._entry(token_id, scores[token_id])
            | {"top_logprobs": [self._entry(*candidate) for candidate in _likeliest(scores, alternatives)]}
            for token_id, scores in scored
        ]

    def _entry(self, token_id: int, score: Logprob) -> Json:
        token, data = self._spelled(token_id, score.decoded_token), self._tokenizer.token_bytes(token_id)
        return {"token": token, "logprob": _finite(score), "bytes": list(data)}

    def _spelled(self, token_id: int, text: str) -> str:
        return f"token_id:{token_id}" if self._spell_as_ids else text


def prompt_entries(token_ids: Sequence[int], scored: Sequence[_Scores | None], alternatives: int) -> list[Json | None]:
    return [
        {
            str(candidate): {"logprob": _finite(score), "rank": score.rank, "decoded_token": score.decoded_token}
            for candidate, score in _trimmed(scores, token_id, alternatives).items()
        }
        if scores
        else None
        for token_id, scores in zip(token_ids, scored, strict=True)
    ]


def _likeliest(scores: _Scores, count: int) -> list[tuple[int, Logprob]]:
    return sorted(scores.items(), key=lambda item: (item[1].rank, item[0]))[:count]


def _trimmed(scores: _Scores, token_id: int, alternatives: int) -> _Scores:
    """A prompt is scored once, though `echo` and `prompt_logprobs` may ask for different numbers of alternatives."""
    if len(scores) <= alternatives:
        return scores
    return {token_id: scores[token_id], **dict(_likeliest(scores, alternatives))}


def _finite(score: Logprob) -> float:
    return max(_LOWEST_LOGPROB, score.logprob)
