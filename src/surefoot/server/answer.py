"""What the answers of all routes share: the envelope, the usage, and the order of a stream's chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from pydantic_core import to_json

from surefoot.engine.core import Engine
from surefoot.engine.grammar.params import PARAM
from surefoot.engine.outputs import CompletionOutput, append_delta
from surefoot.engine.prompt import Prompt
from surefoot.engine.request import Request, Update
from surefoot.engine.sampling_params import SamplingParams
from surefoot.errors import RequestError
from surefoot.server.adapters import Served
from surefoot.server.fields import Fields
from surefoot.server.formats import Constraint, blaming
from surefoot.server.scores import ScoreWriter, prompt_entries
from surefoot.server.wire import Json

MAX_PROMPT_SCORES = 1 << 21  # Each is an object in memory, and one prefill can ask for millions.


class Answer(ABC):
    """One HTTP request: the engine's requests for its choices, and the wire form of what they produce."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_field: ClassVar[str]
    media_type = "application/json"

    def __init__(
        self,
        engine: Engine,
        served: Served,
        fields: Fields,
        prompts: Iterable[Sequence[int] | Prompt],
        params: SamplingParams,
        constraint: Constraint | None,
    ) -> None:
        self.fields = fields
        self.requests: list[Request] = []
        each_prompt = engine.intake.requests_for_each(
            prompts,
            params,
            self.prompt_field,
            priority=fields.priority,
            cache_salt=fields.cache_salt,
            grammar_after_token=constraint.after_token if constraint else None,
            adapter=served.adapter,
        )
        with blaming(constraint.field if constraint else PARAM):
            for choices in each_prompt:
                self.requests += choices
                fields.check_room(len(choices[0].prompt_token_ids), engine.max_model_len)
        _check_prompt_scores(self.requests, params)
        self._indexes = {request: index for index, request in enumerate(self.requests)}
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": served.name,
            "system_fingerprint": engine.fingerprint,
        }
        self._tokenizer = engine.tokenizer
        self._scores = ScoreWriter(engine.tokenizer, fields.return_tokens_as_token_ids)
        self._generated = dict.fromkeys(self.requests, 0)

    def whole(self, updates: Iterable[Update]) -> Json:
        outputs = {request: CompletionOutput(request.reply.index) for request in self.requests}
        for update in updates:
            append_delta(outputs[update.request], update.delta)
            self._generated[update.request] += len(update.delta.token_ids)
        choices = [self._choice(request, output) for request, output in outputs.items()]
        return {**self._envelope, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def body(self, updates: Iterable[Update]) -> bytes:
        """The encoder holds the GIL, so it gets one choice at a time."""
        reply = self.whole(updates)
        choices = b",".join([to_json(choice) for choice in reply.pop("choices")])
        return b'%b,"choices":[%b]}' % (to_json(reply).removesuffix(b"}"), choices)

    def opening_chunks(self) -> list[Json]:
        return []

    def is_long_to_write(self, request: Request) -> bool:
        """Whether its next chunk is better made off the event loop."""
        return False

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


def _check_prompt_scores(requests: Sequence[Request], params: SamplingParams) -> None:
    if params.prompt_logprobs is not None:
        scores = (1 + params.prompt_logprobs) * sum(len(request.prompt_token_ids) for request in requests)
        if scores > MAX_PROMPT_SCORES:
            raise RequestError(
                f"The reply would hold {scores:,} logprobs of prompt tokens, and the limit is {MAX_PROMPT_SCORES:,}. "
                "Split the request, or ask for fewer alternatives.",
                "prompt_logprobs",
            )


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
