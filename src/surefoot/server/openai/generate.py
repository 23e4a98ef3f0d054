"""`/inference/v1/generate`: vLLM's route for token ids in and out."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from surefoot.errors import RequestError
from surefoot.frontend.client import EngineClient
from surefoot.frontend.output_processor import Update
from surefoot.outputs import CompletionOutput
from surefoot.server.answer import Caller, with_default_that_fits
from surefoot.server.openai.base import ChoicesAnswer
from surefoot.server.openai.logprobs import id_entries
from surefoot.server.openai.requests import CompletionFields, Fields, Sampling, StreamOptions, StructuredOutputs
from surefoot.server.wire import Json, Lacking, WireObject
from surefoot.tokenizer.absent import needs_tokenizer


class SamplingFields(Sampling):
    lacking: ClassVar[Mapping[str, Lacking]] = Fields.lacking

    max_tokens: NonNegativeInt | None = None
    logprobs: NonNegativeInt | None = None
    prompt_logprobs: NonNegativeInt | None = None
    structured_outputs: Json | None = Field(default=None, description=f"As {StructuredOutputs.__name__}.")
    detokenize: bool = True


class GenerateFields(WireObject):
    lacking: ClassVar[Mapping[str, Lacking]] = {
        **{name: Fields.lacking[name] for name in ("kv_transfer_params", "ec_transfer_params")},
        "features": Lacking(),
        "content_parts": Lacking(([],)),
    }

    token_ids: list[int] = Field(fail_fast=True)
    sampling_params: SamplingFields = SamplingFields()
    output_mode: Literal["tokens", "text"] = "tokens"
    model: str | None = None
    request_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    cache_salt: str | None = None
    return_token_ids: bool = False  # Of the prompt.


class GenerateAnswer(ChoicesAnswer):
    id_prefix = "generate-tokens-"
    whole_object = chunk_object = "generate"
    fields: CompletionFields

    def __init__(self, engine: EngineClient, caller: Caller, given: Mapping[str, Any]) -> None:
        own = GenerateFields.parse(given)
        shared = {name: getattr(own, name) for name in ("stream", "stream_options", "priority", "cache_salt")}
        shared |= own.sampling_params.model_dump(exclude={"detokenize"})
        fields = CompletionFields.parse(shared | {"prompt": "", "return_token_ids": own.return_token_ids})
        self._has_text = own.output_mode == "text"
        if self._has_text and not own.sampling_params.detokenize:
            raise RequestError("The output_mode text needs detokenize. Leave one of them out.", "output_mode")
        if self._has_text and engine.options.skip_tokenizer_init:
            raise needs_tokenizer("The output_mode text", "output_mode")
        decided = {"logprobs": fields.logprobs, "prompt_logprobs": fields.prompt_logprobs}
        params = engine.inputs.sampling_params(fields.sampling() | decided, max_tokens=None)
        params = with_default_that_fits(params, fields.asked_tokens, engine.info.max_model_len)
        options = caller.options(fields.priority, fields.cache_salt)
        states = engine.inputs.requests([own.token_ids], params, options, "token_ids", fields.constraint())
        super().__init__(engine, caller, fields, states)
        self._envelope |= {"request_id": self.id, "output_mode": own.output_mode}
        self._has_begun = False

    def chunks(self, update: Update) -> list[Json]:
        about, self._has_begun = {} if self._has_begun else self._beside_choices(), True
        return [chunk | about for chunk in super().chunks(update)]

    def _beside_choices(self) -> Json:
        return self._about_prompt(self.prepared.states[0])

    def _content(self, update: Update) -> Json:
        output = update.delta
        content = {"token_ids": output.token_ids, "logprobs": self._logprobs(output)}
        return content | {"text": output.text} if self._has_text else content

    def _says_something(self, choice: Json) -> bool:
        return True

    def _logprobs(self, output: CompletionOutput) -> Json | None:
        if output.logprobs is None:
            return None
        positions, count = zip(output.token_ids, output.logprobs, strict=True), self.fields.logprobs or 0
        return {"content": self._logprob_writer.entries(positions, count) if self._has_text else id_entries(positions)}
