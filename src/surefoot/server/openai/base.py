"""What the answers of all routes share: the envelope, the usage, and the order of a stream's chunks."""

import hashlib
import logging
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from pydantic_core import to_json

from surefoot.errors import RequestError
from surefoot.frontend.client import EngineClient
from surefoot.frontend.input_processor import RequestOptions
from surefoot.frontend.output_processor import RequestState, Update
from surefoot.outputs import logprobs_per_token
from surefoot.sampling_params import SamplingParams
from surefoot.server.lora import Served
from surefoot.server.openai.logprobs import LogprobWriter, prompt_entries
from surefoot.server.openai.requests import Fields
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

    def options(self, fields: Fields) -> RequestOptions:
        priority, cache_salt = fields.priority, fields.cache_salt
        if self.key is not None:
            cache_salt = hashlib.sha256(f"{self.key}:{cache_salt or ''}".encode()).hexdigest()
            if priority < 0:  # A key may let others go first. If it could overtake them, they might wait for ever.
                _warn_of_priority()
                priority = 0
        return RequestOptions(priority, cache_salt, self.served.lora, self.left)


class Answer(ABC):
    """One HTTP request: the engine's requests for its choices, and the wire form of what they produce."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    media_type = "application/json"
    dropped_bytes = 0  # Of the request's body: those of which nothing is kept.

    def __init__(self, engine: EngineClient, caller: Caller, fields: Fields, states: Iterable[RequestState]) -> None:
        """`states` has one for each prompt. The limits are checked as they are made."""
        self.caller = caller
        self.fields = fields
        self.num_choices = 0
        self.prompt_tokens = 0  # Each choice has a copy of its prompt.
        self._first_index: dict[RequestState, int] = {}  # Of each prompt's choices, among all.
        for state in states:
            params, length = state.request.params, len(state.request.prompt_token_ids)
            fields.check_room(length, engine.info.max_model_len)
            self._first_index[state] = self.num_choices
            self.num_choices += params.n
            self.prompt_tokens += length * (params.n + logprobs_per_token(params.prompt_logprobs))
            _check_size(self.prompt_tokens, MAX_PROMPT_TOKENS, "prompt tokens, counted for each choice", "n")
        self._check_reply_size(params)
        self.prepared = engine.prepare(self._first_index)
        if fields.model_extra:
            fields.model_extra.clear()  # Parsed, an ignored field may take many times the bytes that it is counted as.
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": caller.served.name,
            "system_fingerprint": engine.info.fingerprint,
        }
        self._tokenizer = engine.tokenizer
        self._logprob_writer = LogprobWriter(engine.tokenizer, fields.return_tokens_as_token_ids)
        self._generated = [0] * self.num_choices

    def body(self, updates: Iterable[Update]) -> Iterator[bytes]:
        """Given one update for each choice, which has all of its reply."""
        yield to_json({**self._envelope, "object": self.whole_object}).removesuffix(b"}")
        for name, value in self._beside_choices().items():
            yield b",%b:" % to_json(name)
            yield from json_pieces(value)
        for index, update in enumerate(sorted(updates, key=self._index)):
            self._generated[index] = len(update.delta.token_ids)
            yield b"," if index else b',"choices":['
            yield from json_pieces(self._choice(update))
        yield b'],"usage":%b}' % to_json(self._usage())

    def opening_chunks(self) -> Iterable[Json]:
        return []

    def is_long_to_write(self, update: Update) -> bool:
        """Whether its chunk is better made off the event loop."""
        has_many_ids = self.fields.return_token_ids and len(update.state.request.prompt_token_ids) > _SHORT_PROMPT
        return (self.fields.echo or has_many_ids) and not self._generated[self._index(update)]

    def chunks(self, update: Update) -> list[Json]:
        delta, choice = update.delta, self._choice(update)
        self._generated[choice["index"]] += len(delta.token_ids)
        if self._says_something(choice) or delta.finish_reason or delta.logprobs or self.fields.return_token_ids:
            return [self._chunk(update.state, choice)]
        return []

    def closing_chunks(self) -> list[Json]:
        if not self.fields.stream_options.include_usage:
            return []
        return [{**self._envelope, "object": self.chunk_object, "choices": [], "usage": self._usage()}]

    @abstractmethod
    def _content(self, update: Update) -> Json:
        """The route's own part of a choice. In a stream, the update is that of a step or a few."""

    @abstractmethod
    def _says_something(self, choice: Json) -> bool:
        """False while all of a step's text is held back."""

    def _beside_choices(self) -> Json:
        """The route's own fields of a whole reply."""
        return {}

    def _check_reply_size(self, params: SamplingParams) -> None:
        prompts = params.n * sum(len(state.request.prompt_token_ids) for state in self._first_index)
        replies = params.n * sum(max(1, state.request.max_tokens) for state in self._first_index)
        _check_size(replies, MAX_REPLY_TOKENS, "tokens in all its choices", "max_tokens")
        logprobs = replies * logprobs_per_token(params.logprobs)
        _check_size(logprobs, MAX_REPLY_LOGPROBS, "logprobs, alternatives included", "max_tokens")
        logprobs = prompts * logprobs_per_token(params.prompt_logprobs)
        _check_size(logprobs, MAX_PROMPT_LOGPROBS, "logprobs of prompt tokens", "prompt_logprobs")
        if self.fields.echo:
            _check_size(prompts - prompts // params.n, MAX_ECHOED_TOKENS, "tokens that echo gives again", "n")

    def _index(self, update: Update) -> int:
        return self._first_index[update.state] + update.delta.index

    def _choice(self, update: Update) -> Json:
        output = update.delta
        choice = {
            "index": self._index(update),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            **self._content(update),
        }
        if self.fields.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _chunk(self, state: RequestState, choice: Json) -> Json:
        chunk = {**self._envelope, "object": self.chunk_object, "choices": [choice]}
        if self.fields.stream_options.include_usage:
            running = self.fields.stream_options.continuous_usage_stats
            prompt_tokens = len(state.request.prompt_token_ids)
            chunk["usage"] = _counts(prompt_tokens, self._generated[choice["index"]]) if running else None
        return chunk

    def _usage(self) -> Json:
        states = self.prepared.states  # A prompt counts once.
        return {
            **_counts(sum(len(state.request.prompt_token_ids) for state in states), sum(self._generated)),
            "prompt_tokens_details": {"cached_tokens": sum(state.num_cached_tokens for state in states)},
        }

    def _about_prompt(self, state: RequestState) -> Json:
        token_ids = state.request.prompt_token_ids
        about: Json = {"prompt_token_ids": token_ids} if self.fields.return_token_ids else {}
        if (alternatives := self.fields.prompt_logprobs) is not None:
            assert state.prompt_logprobs is not None
            about["prompt_logprobs"] = prompt_entries(token_ids, state.prompt_logprobs, alternatives)
        return about


def with_default_that_fits(
    params: SamplingParams, fields: Fields, max_model_len: int, num_prompts: int = 1
) -> SamplingParams:
    """A length that nobody asked for gives way to the limits of a reply, as it does to the context."""
    most = MAX_REPLY_TOKENS if params.logprobs is None else MAX_REPLY_LOGPROBS // (1 + params.logprobs)
    most = max(most // (num_prompts * params.n), params.min_tokens, 1)
    if fields.asked_tokens is not None or most >= (max_model_len if params.max_tokens is None else params.max_tokens):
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
