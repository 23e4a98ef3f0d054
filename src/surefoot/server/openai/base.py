"""What the answers with `choices` share: the envelope, the usage, and the order of a stream's chunks."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar

from pydantic_core import to_json

from surefoot.frontend.client import EngineClient
from surefoot.frontend.output_processor import RequestState, Update
from surefoot.sampling_params import SamplingParams
from surefoot.server.answer import Answer, Caller, check_size
from surefoot.server.http import error_body, explain
from surefoot.server.openai.logprobs import LogprobWriter, prompt_entries
from surefoot.server.openai.requests import Fields, StreamOptions
from surefoot.server.wire import Json, json_pieces

MAX_ECHOED_TOKENS = 1 << 19  # Of all the choices of one request, not counting each prompt's first.

_SHORT_PROMPT = 4096


class ChoicesAnswer(Answer):
    end_of_stream = b"data: [DONE]\n\n"
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, engine: EngineClient, caller: Caller, fields: Fields, states: Iterable[RequestState]) -> None:
        self.fields = fields
        if caller.server.enable_force_include_usage:
            fields.stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        super().__init__(engine, caller, states, fields.stream)
        fields.allowed_token_ids = None  # Parsed, they take many times the bytes that they are counted as.
        self._envelope: Json = {"id": self.id, "created": int(time.time()), "model": caller.served.name}
        self._tokenizer = engine.tokenizer
        as_ids = fields.spells_tokens_as_ids(default=caller.server.return_tokens_as_token_ids)
        self._logprob_writer = LogprobWriter(engine.tokenizer, as_ids, fields.logprob_token_ids)
        self._generated = [0] * self.num_choices
        self._metrics: Json = {}  # The field of that name, if the reply has it.

    def body(self, updates: Iterable[Update]) -> Iterator[bytes]:
        for state in self.prepared.states:
            self._envelope["system_fingerprint"] = self._system_fingerprint(state)
        yield to_json({**self._envelope, "object": self.whole_object}).removesuffix(b"}")
        for name, value in self._beside_choices().items():
            yield b",%b:" % to_json(name)
            yield from json_pieces(value)
        for index, update in enumerate(sorted(updates, key=self._index)):
            self._generated[index] = len(update.delta.token_ids)
            yield b"," if index else b',"choices":['
            yield from json_pieces(self._choice(update))
        yield b"]," + to_json(self._totals()).removeprefix(b"{")

    def is_long_to_write(self, update: Update) -> bool:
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
        return [{**self._envelope, "object": self.chunk_object, "choices": [], **self._totals()}]

    def error_chunks(self, error: Exception) -> list[Json]:
        return [error_body(*explain(error))]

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
        super()._check_reply_size(params)
        if self.fields.echo:
            prompts = sum(len(state.request.prompt_token_ids) for state in self._first_index)
            check_size(prompts * (params.n - 1), MAX_ECHOED_TOKENS, "tokens that echo gives again", "n")

    def _index(self, update: Update) -> int:
        return self._first_index[update.state] + update.delta.index

    def _choice(self, update: Update) -> Json:
        output = update.delta
        if output.spec_decode_metrics and self.num_choices == 1:
            self._metrics = {"metrics": {"speculative_decoding": output.spec_decode_metrics.to_dict()}}
        choice = {
            "index": self._index(update),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            **self._content(update),
        }
        if self.fields.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice | self._seed(update.state) | self._weight_versions(update) if output.finish_reason else choice

    def _chunk(self, state: RequestState, choice: Json) -> Json:
        self._envelope["system_fingerprint"] = self._system_fingerprint(state)
        chunk = {**self._envelope, "object": self.chunk_object, "choices": [choice]}
        if self.fields.stream_options.include_usage:
            running = self.fields.stream_options.continuous_usage_stats
            prompt_tokens = len(state.request.prompt_token_ids)
            chunk["usage"] = _counts(prompt_tokens, self._generated[choice["index"]]) if running else None
        return chunk

    def _totals(self) -> Json:
        return {"usage": self._usage(), **self._metrics}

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


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
