"""`/v1/completions`."""

from collections.abc import Mapping
from typing import Any

from surefoot.engine.core import EngineCore
from surefoot.errors import RequestError
from surefoot.outputs import CompletionOutput
from surefoot.scheduler.request import Request
from surefoot.server.openai.base import Answer, Caller
from surefoot.server.openai.requests import CompletionFields
from surefoot.server.wire import Json

MAX_CHOICES_IN_ALL = 1024


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    prompt_field = "prompt"
    fields: CompletionFields

    def __init__(self, engine: EngineCore, caller: Caller, given: Mapping[str, Any]) -> None:
        fields = CompletionFields.parse(given)
        constraint = fields.constraint()
        wanted = [
            count for count in (fields.prompt_logprobs, fields.logprobs if fields.echo else None) if count is not None
        ]
        params = fields.sampling_params(
            engine.sampling_defaults, constraint, logprobs=fields.logprobs, prompt_logprobs=max(wanted, default=None)
        )
        self._prompts = _each_prompt(fields.prompt, params.n)
        encoded = (
            engine.intake.encode(prompt, fields.add_special_tokens) if isinstance(prompt, str) else prompt
            for prompt in self._prompts
        )
        super().__init__(engine, caller, fields, encoded, params, constraint, len(self._prompts))
        self._text_offsets = dict.fromkeys(self.requests, 0)
        self._not_begun = set(self.requests)

    def _content(self, request: Request, output: CompletionOutput) -> Json:
        begins = request in self._not_begun
        self._not_begun.discard(request)
        echoes = begins and self.fields.echo
        text = self._prompt_text(request) + output.text if echoes else output.text
        content = {"text": text, "logprobs": self._logprobs(request, output, echoes)}
        return content | self._about_prompt(request) if begins else content

    def _says_something(self, choice: Json) -> bool:
        return bool(choice["text"])

    def _prompt_text(self, request: Request) -> str:
        given, kept = self._prompts[self._indexes[request] // request.params.n], request.params.truncate_prompt_tokens
        if isinstance(given, str) and kept is None:
            return given
        # A text does not show the tokens that were added to it.
        return self._tokenizer.decode(request.prompt_token_ids, skip_special_tokens=isinstance(given, str))

    def _logprobs(self, request: Request, output: CompletionOutput, echoes: bool) -> Json | None:
        if self.fields.logprobs is None:
            return None
        prompt = [(request.prompt_token_ids, request.prompt_logprobs or ())] if echoes else []
        columns, self._text_offsets[request] = self._scores.columns(
            [*prompt, (output.token_ids, output.logprobs or ())], self.fields.logprobs, self._text_offsets[request]
        )
        return columns


def _each_prompt(given: object, choices_each: int) -> list[Any]:
    several = isinstance(given, list) and len(given) > 0 and isinstance(given[0], str | list)
    prompts = given if several and isinstance(given, list) else [given]
    if len(prompts) * choices_each > MAX_CHOICES_IN_ALL:
        raise RequestError(
            f"{len(prompts):,} prompts with n = {choices_each} are more than the limit of {MAX_CHOICES_IN_ALL:,} "
            "choices in one request. Split the request.",
            "prompt",
        )
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise RequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    if "" in prompts:  # A tokenizer that adds a first token would hide this.
        raise RequestError("The prompt is empty. Give at least one character.", "prompt")
    return prompts
