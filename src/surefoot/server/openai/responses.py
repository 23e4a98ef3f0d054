"""Logprobs on the wire. There are three forms: a completion's, a chat's and a prompt's.

Their lists are iterators, as a logprob takes dozens of times more memory in these forms than in the engine's.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, tee
from typing import Literal

from pydantic import BaseModel

from surefoot.outputs import Logprob
from surefoot.server.wire import Json
from surefoot.tokenizer.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "tool_calls"]
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_FEW_TOKENS = 64
_Scores = dict[int, Logprob]
_Scored = tuple[Sequence[int], Iterable[_Scores | None]]


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class Error(BaseModel):
    error: ErrorDetail


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int] | None = None


class PromptScore(BaseModel):
    logprob: float
    rank: int
    decoded_token: str


class _AboutPrompt(BaseModel):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, PromptScore] | None] | None = None


class _Reply(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage


class _Choice(BaseModel):
    index: int
    finish_reason: FinishReason
    stop_reason: str | int | None
    token_ids: list[int] | None = None


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice, _AboutPrompt):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Reply):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None


class Candidate(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Candidate):
    top_logprobs: list[Candidate]


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: dict[Literal["content"], list[ScoredToken]] | None


class ChatCompletion(_Reply, _AboutPrompt):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class Duration(BaseModel):
    type: Literal["duration"]
    seconds: int


class Transcription(BaseModel):
    text: str
    finish_reason: FinishReason
    usage: Duration


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(BaseModel):
    prompt: str


class Version(BaseModel):
    version: str


class GraphReport(BaseModel):
    device: str
    kernels: str
    async_depth: int
    overlapped_steps: int
    drafting: Json | None
    device_busy_seconds: float | None
    runners: dict[str, Json]
    audio_encoders: dict[str, Json] | None = None
    ranks: list[Json]


class LogprobWriter:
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
