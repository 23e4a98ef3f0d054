"""What the answers of all routes share: the envelope, the usage, and the order of a stream's chunks."""

import hashlib
import logging
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from pydantic_core import to_json

from surefoot.engine.core import EngineCore
from surefoot.errors import RequestError
from surefoot.multimodal.inputs import Prompt
from surefoot.outputs import CompletionOutput
from surefoot.sampling_params import PARAM, SamplingParams
from surefoot.scheduler.request import Request, Update
from surefoot.server.lora import Served
from surefoot.server.openai.requests import Constraint, Fields, blaming
from surefoot.server.openai.responses import ScoreWriter, logprobs_per_token, prompt_entries
from surefoot.server.wire import Json, json_pieces

_log = logging.getLogger(__name__)

# Of all the choices of one request.
MAX_REPLY_TOKENS = 1 << 24
MAX_REPLY_LOGPROBS = 1 << 23
MAX_PROMPT_LOGPROBS = 1 << 21
MAX_ECHOED_TOKENS = 1 << 19  # Not counting each prompt's first choice.
MAX_PROMPT_TOKENS = 1 << 25  # With their logprobs. It is also the limit of all open requests together.

_SHORT_PROMPT = 4096


@dataclass(frozen=True)
class Caller:
    """What is known of a request beside its fields."""

    served: Served
    key: int | None  # The place of its API key among the server's, if that has several.
    left: threading.Event  # Set once its client has gone.

    def cache_salt(self, given: str | None) -> str | None:
        if self.key is None:
            return given
        return hashlib.sha256(f"{self.key}:{given or ''}".encode()).hexdigest()  # No longer than a salt may be.

    def priority(self, given: int) -> int:
        """A key may let others go first. If it could overtake them, it could keep them waiting for ever."""
        if self.key is None or given >= 0:
            return given
        _warn_of_priority()
        return 0


class Answer(ABC):
    """One HTTP request: the engine's requests for its choices, and the wire form of what they produce."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_field: ClassVar[str]
    media_type = "application/json"
    dropped_bytes = 0  # Of the request's body: those of which nothing is kept.

    def __init__(
        self,
        engine: EngineCore,
        caller: Caller,
        fields: Fields,
        prompts: Iterable[Sequence[int] | Prompt],
        params: SamplingParams,
        constraint: Constraint | None,
        num_prompts: int = 1,
    ) -> None:
        self.caller = caller
        self.fields = fields
        self.requests: list[Request] = []
        self._grammar_field = constraint.field if constraint else PARAM
        if fields.asked_tokens is None:
            params = _with_default_that_fits(params, num_prompts, engine.max_model_len)
        each_prompt = engine.intake.requests_for_each(
            prompts,
            params,
            self.prompt_field,
            priority=caller.priority(fields.priority),
            cache_salt=caller.cache_salt(fields.cache_salt),
            grammar_after_token=constraint.after_token if constraint else None,
            lora=caller.served.lora,
        )
        self.prompt_tokens = 0  # Each choice has a copy of its prompt.
        with self.blaming():
            for choices in each_prompt:
                self.requests += choices
                length = len(choices[0].prompt_token_ids)
                fields.check_room(length, engine.max_model_len)
                self.prompt_tokens += length * (params.n + logprobs_per_token(params.prompt_logprobs))
                _check_size(self.prompt_tokens, MAX_PROMPT_TOKENS, "prompt tokens, counted for each choice", "n")
        self._check_reply_size(params)
        if fields.model_extra:
            fields.model_extra.clear()  # Parsed, an ignored field may take many times the bytes that it is counted as.
        self._indexes = {request: index for index, request in enumerate(self.requests)}
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": caller.served.name,
            "system_fingerprint": engine.fingerprint,
        }
        self._tokenizer = engine.tokenizer
        self._scores = ScoreWriter(engine.tokenizer, fields.return_tokens_as_token_ids)
        self._generated = dict.fromkeys(self.requests, 0)

    def blaming(self) -> AbstractContextManager[None]:
        return blaming(self._grammar_field)

    def body(self, updates: Iterable[Update]) -> Iterator[bytes]:
        """Given one update for each choice, which has all of its reply."""
        outputs = {update.request: update.delta for update in updates}
        self._generated = {request: len(output.token_ids) for request, output in outputs.items()}
        yield to_json({**self._envelope, "object": self.whole_object, "usage": self._usage()}).removesuffix(b"}")
        for name, value in self._beside_choices().items():
            yield b",%b:" % to_json(name)
            yield from json_pieces(value)
        for index, request in enumerate(self.requests):
            yield b"," if index else b',"choices":['
            yield from json_pieces(self._choice(request, outputs[request]))
        yield b"]}"

    def opening_chunks(self) -> Iterable[Json]:
        return []

    def is_long_to_write(self, request: Request) -> bool:
        """Whether its next chunk is better made off the event loop."""
        has_many_ids = self.fields.return_token_ids and len(request.prompt_token_ids) > _SHORT_PROMPT
        return (self.fields.echo or has_many_ids) and not self._generated[request]

    def chunks(self, update: Update) -> list[Json]:
        delta = update.delta
        self._generated[update.request] += len(delta.token_ids)
        choice = self._choice(update.request, delta)
        if self._says_something(choice) or delta.finish_reason or delta.logprobs or self.fields.return_token_ids:
            return [self._chunk(update.request, choice)]
        return []

    def closing_chunks(self) -> list[Json]:
        if not self.fields.stream_options.include_usage:
            return []
        return [{**self._envelope, "object": self.chunk_object, "choices": [], "usage": self._usage()}]

    @abstractmethod
    def _content(self, request: Request, output: CompletionOutput) -> Json:
        """The route's own part of a choice. In a stream, `output` is one step's share."""

    @abstractmethod
    def _says_something(self, choice: Json) -> bool:
        """False while all of a step's text is held back."""

    def _beside_choices(self) -> Json:
        """The route's own fields of a whole reply."""
        return {}

    def _check_reply_size(self, params: SamplingParams) -> None:
        prompts = sum(len(request.prompt_token_ids) for request in self.requests)
        replies = sum(request.max_len for request in self.requests) - prompts
        _check_size(replies, MAX_REPLY_TOKENS, "tokens in all its choices", "max_tokens")
        logprobs = replies * logprobs_per_token(params.logprobs)
        _check_size(logprobs, MAX_REPLY_LOGPROBS, "logprobs, alternatives included", "max_tokens")
        logprobs = prompts * logprobs_per_token(params.prompt_logprobs)
        _check_size(logprobs, MAX_PROMPT_LOGPROBS, "logprobs of prompt tokens", "prompt_logprobs")
        if self.fields.echo:
            _check_size(prompts - prompts // params.n, MAX_ECHOED_TOKENS, "tokens that echo gives again", "n")

    def _choice(self, request: Request, output: CompletionOutput) -> Json:
        choice = {
            "index": self._indexes[request],
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            **self._content(request, output),
        }
        if self.fields.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _chunk(self, request: Request, choice: Json) -> Json:
        chunk = {**self._envelope, "object": self.chunk_object, "choices": [choice]}
        if self.fields.stream_options.include_usage:
            running = self.fields.stream_options.continuous_usage_stats
            chunk["usage"] = _counts(len(request.prompt_token_ids), self._generated[request]) if running else None
        return chunk

    def _usage(self) -> Json:
        firsts = [request for request in self.requests if request.reply.index == 0]  # A prompt counts once.
        prompt_tokens = sum(len(request.prompt_token_ids) for request in firsts)
        return {
            **_counts(prompt_tokens, sum(self._generated.values())),
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)},
        }

    def _about_prompt(self, request: Request) -> Json:
        about: Json = {"prompt_token_ids": request.prompt_token_ids} if self.fields.return_token_ids else {}
        if (alternatives := self.fields.prompt_logprobs) is not None:
            assert request.prompt_logprobs is not None
            about["prompt_logprobs"] = prompt_entries(request.prompt_token_ids, request.prompt_logprobs, alternatives)
        return about


def _with_default_that_fits(params: SamplingParams, num_prompts: int, max_model_len: int) -> SamplingParams:
    """A length that nobody asked for gives way to the limits of a reply, as it does to the context."""
    most = MAX_REPLY_TOKENS if params.logprobs is None else MAX_REPLY_LOGPROBS // (1 + params.logprobs)
    most = max(most // (num_prompts * params.n), params.min_tokens, 1)
    if most >= (max_model_len if params.max_tokens is None else params.max_tokens):
        return params
    fitting = copy(params)
    fitting.max_tokens = most
    if params.truncate_prompt_tokens == -1:  # Or the prompt would make room for all of them.
        fitting.truncate_prompt_tokens = max(1, max_model_len - (params.max_tokens or 1))
    return fitting


def _check_size(count: int, limit: int, what: str, param: str) -> None:
    if count > limit:
        raise RequestError(
            f"The request asks for {count:,} {what}, and the limit is {limit:,}. Split it, or lower {param}.", param
        )


@cache
def _warn_of_priority() -> None:
    _log.warning("A priority below 0 counts as 0, as the server has several API keys. Give the urgent requests 0.")


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
