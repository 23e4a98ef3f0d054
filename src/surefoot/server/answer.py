"""What every API's answer is to the server: the engine's requests, their limits, and the calls that write it."""

import hashlib
import logging
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from typing import ClassVar

from surefoot.errors import RequestError, UnavailableError, warn_once
from surefoot.frontend.client import EngineClient
from surefoot.frontend.input_processor import RequestOptions
from surefoot.frontend.output_processor import RequestState, Update
from surefoot.outputs import logprobs_per_token
from surefoot.sampling_params import SamplingParams
from surefoot.server.fingerprint import SystemFingerprint, system_fingerprint
from surefoot.server.lora import Served
from surefoot.server.options import ServerOptions
from surefoot.server.wire import Json

_log = logging.getLogger(__name__)

# Of all the choices of one request.
MAX_REPLY_TOKENS = 1 << 24
MAX_REPLY_LOGPROBS = 1 << 23
MAX_PROMPT_LOGPROBS = 1 << 21
MAX_PROMPT_TOKENS = 1 << 25  # With their logprobs. It is also the limit of all open requests together.

MAX_REQUEST_ID_LENGTH = 256  # Every chunk repeats it.


@dataclass(frozen=True)
class Caller:
    """What is known of a request beside its fields."""

    served: Served
    key: int | None  # The place of its API key among the server's, if that has several.
    left: threading.Event  # Set once its client has gone.
    server: ServerOptions
    fingerprint: SystemFingerprint
    request_id: str
    priority: str | None  # The header X-Vllm-Priority, by which a gateway overrules the field.

    def options(self, priority: int, cache_salt: str | None) -> RequestOptions:
        try:
            priority = priority if self.priority is None else int(self.priority)
        except ValueError:
            warn_once(_log, "An X-Vllm-Priority that is no integer has no effect.")
        if self.key is not None:
            cache_salt = hashlib.sha256(f"{self.key}:{cache_salt or ''}".encode()).hexdigest()
            if priority < 0:  # A key may let others go first. If it could overtake them, they might wait for ever.
                warn_once(
                    _log,
                    "A priority below 0 counts as 0, as the server has several API keys. Give the urgent requests 0.",
                )
                priority = 0
        return RequestOptions(priority, cache_salt, self.served.lora, self.left)


def request_id_of(header: str | None, field: object) -> str:
    """A request that gives none gets a random one. The engine has ids of its own, so two requests may give the same."""
    given = header or (str(field) if isinstance(field, str | int) else "")
    if len(given) > MAX_REQUEST_ID_LENGTH:
        name = "X-Request-Id" if header else "request_id"
        raise RequestError(f"{name} is longer than the limit of {MAX_REQUEST_ID_LENGTH} characters. Shorten it.", name)
    return given or uuid.uuid4().hex


class Answer(ABC):
    """One HTTP request: the engine's requests for its choices, and the wire form of what they produce."""

    id_prefix: ClassVar[str]
    names_events: ClassVar[bool] = False  # Whether a chunk's `type` is also the name of its event.
    end_of_stream: ClassVar[bytes] = b""
    media_type = "application/json"

    def __init__(self, engine: EngineClient, caller: Caller, states: Iterable[RequestState], streamed: bool) -> None:
        """`states` has one for each prompt. The limits are checked as they are made."""
        self.id = self.id_prefix + caller.request_id
        self.caller = caller
        self.streamed = streamed
        self.num_choices = 0
        self.prompt_tokens = 0  # Each choice has a copy of its prompt.
        self._first_index: dict[RequestState, int] = {}  # Of each prompt's choices, among all.
        for state in states:
            params, length = state.request.params, len(state.request.prompt_token_ids)
            self._first_index[state] = self.num_choices
            self.num_choices += params.n
            self.prompt_tokens += length * (params.n + logprobs_per_token(params.prompt_logprobs))
            check_size(self.prompt_tokens, MAX_PROMPT_TOKENS, "prompt tokens, counted for each choice", "n")
        self._check_reply_size(params)
        # Of the request's body: its files in base64, of which only the features may be kept.
        self.dropped_bytes = sum(state.media_bytes for state in self._first_index) * 4 // 3
        self._settings = caller.fingerprint.settings_for(state)
        self._weights: frozenset[str] = frozenset()
        self._fingerprint = ""
        self.prepared = engine.prepare(self._first_index)

    @abstractmethod
    def body(self, updates: Iterable[Update]) -> Iterator[bytes]:
        """Given one update for each choice, which has all of its reply."""

    def opening_chunks(self) -> Iterable[Json]:
        """An iterator is read once the first token is there."""
        return []

    @abstractmethod
    def chunks(self, update: Update) -> Iterable[Json]:
        """The update is that of a step or a few."""

    def closing_chunks(self) -> Iterable[Json]:
        return []

    @abstractmethod
    def error_chunks(self, error: Exception) -> Iterable[Json]:
        """They end a stream in place of the closing ones."""

    def is_long_to_write(self, update: Update) -> bool:
        """Whether its chunks are better made off the event loop."""
        return False

    def _system_fingerprint(self, state: RequestState) -> str:
        """Of all the states that it has been asked for, once they have outputs."""
        if not state.fingerprints <= self._weights:
            self._weights |= state.fingerprints
            self._fingerprint = system_fingerprint(self._settings, self._weights)
        return self._fingerprint

    def _seed(self, state: RequestState) -> Json:
        return {"seed": state.drawn_seed} if state.drawn_seed is not None and state.is_sampled else {}

    def _weight_versions(self, update: Update) -> Json:
        """Only where weights can change."""
        spans = update.delta.weight_versions
        return {"weight_versions": [span._asdict() for span in spans]} if spans and self.caller.server.dev_mode else {}

    def _check_reply_size(self, params: SamplingParams) -> None:
        prompts = params.n * sum(len(state.request.prompt_token_ids) for state in self._first_index)
        replies = params.n * sum(max(1, state.request.max_tokens) for state in self._first_index)
        check_size(replies, MAX_REPLY_TOKENS, "tokens in all its choices", "max_tokens")
        logprobs = replies * logprobs_per_token(params.logprobs)
        check_size(logprobs, MAX_REPLY_LOGPROBS, "logprobs, alternatives included", "max_tokens")
        logprobs = prompts * logprobs_per_token(params.prompt_logprobs)
        check_size(logprobs, MAX_PROMPT_LOGPROBS, "logprobs of prompt tokens", "prompt_logprobs")


def with_default_that_fits(
    params: SamplingParams, asked_tokens: int | None, max_model_len: int, num_prompts: int = 1
) -> SamplingParams:
    """A length that nobody asked for gives way to the limits of a reply, as it does to the context."""
    most = MAX_REPLY_TOKENS if params.logprobs is None else MAX_REPLY_LOGPROBS // (1 + params.logprobs)
    most = max(most // (num_prompts * params.n), params.min_tokens, 1)
    if asked_tokens is not None or most >= (max_model_len if params.max_tokens is None else params.max_tokens):
        return params
    fitting = copy(params)
    fitting.max_tokens = most
    if params.truncate_prompt_tokens == -1:  # Or the prompt would make room for all of them.
        fitting.truncate_prompt_tokens = max(1, max_model_len - (params.max_tokens or 1))
    return fitting


def aborted() -> UnavailableError:
    """For an API whose replies cannot say so."""
    return UnavailableError("The server's operator has aborted this request. Send it again.")


def check_size(count: int, limit: int, what: str, param: str) -> None:
    if count > limit:
        raise RequestError(
            f"The request asks for {count:,} {what}, and the limit is {limit:,}. Split it, or lower {param}.", param
        )
