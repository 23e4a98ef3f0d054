"""`/v1/completions`."""

from collections.abc import Mapping
from typing import Any

from surefoot.errors import RequestError
from surefoot.frontend.client import EngineClient
from surefoot.frontend.output_processor import Update
from surefoot.server.answer import Caller, with_default_that_fits
from surefoot.server.openai.base import ChoicesAnswer
from surefoot.server.openai.requests import CompletionFields
from surefoot.server.wire import Json

MAX_CHOICES_IN_ALL = 1024


class CompletionAnswer(ChoicesAnswer):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    fields: CompletionFields

    def __init__(self, engine: EngineClient, caller: Caller, given: Mapping[str, Any]) -> None:
        fields = CompletionFields.parse(given)
        wanted = [
            count for count in (fields.prompt_logprobs, fields.logprobs if fields.echo else None) if count is not None
        ]
        decided = {"logprobs": fields.logprobs, "prompt_logprobs": max(wanted, default=None)}
        params = engine.inputs.sampling_params(fields.sampling() | decided)
        self._prompts = _each_prompt(fields.prompt, params.n)
        encoded = (
            engine.inputs.encode(prompt, fields.add_special_tokens) if isinstance(prompt, str) else prompt
            for prompt in self._prompts
        )
        params = with_default_that_fits(params, fields.asked_tokens, engine.info.max_model_len, len(self._prompts))
        states = engine.inputs.requests(
            encoded, params, caller.options(fields.priority, fields.cache_salt), constraint=fields.constraint()
        )
        super().__init__(engine, caller, fields, states)
        self._truncates = params.truncate_prompt_tokens is not None
        self._text_offsets = [0] * self.num_choices
        self._not_begun = set(range(self.num_choices))

    def _content(self, update: Update) -> Json:
        begins = (index := self._index(update)) in self._not_begun
        self._not_begun.discard(index)
        echoes = begins and self.fields.echo
        text = self._prompt_text(update) + update.delta.text if echoes else update.delta.text
        content = {"text": text, "logprobs": self._logprobs(update, echoes)}
        return content | self._about_prompt(update.state) if begins else content

    def _says_something(self, choice: Json) -> bool:
        return bool(choice["text"])

    def _prompt_text(self, update: Update) -> str:
        request = update.state.request
        given = self._prompts[self._index(update) // request.params.n]
        if isinstance(given, str) and not self._truncates:
            return given
        # A text does not show the tokens that were added to it.
        return self._tokenizer.decode(request.prompt_token_ids, skip_special_tokens=isinstance(given, str))

    def _logprobs(self, update: Update, echoes: bool) -> Json | None:
        if self.fields.logprobs is None:
            return None
        state, output, index = update.state, update.delta, self._index(update)
        prompt = [(state.request.prompt_token_ids, state.prompt_logprobs or ())] if echoes else []
        columns, self._text_offsets[index] = self._logprob_writer.columns(
            [*prompt, (output.token_ids, output.logprobs or ())], self.fields.logprobs, self._text_offsets[index]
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
