"""`/v1/completions`."""

from collections.abc import Mapping
from typing import Any

from surefoot.engine.core import Engine
from surefoot.engine.outputs import CompletionOutput
from surefoot.engine.request import Request
from surefoot.errors import RequestError
from surefoot.server.answer import Answer
from surefoot.server.fields import CompletionFields
from surefoot.server.options import ServerOptions
from surefoot.server.wire import Json

MAX_CHOICES_IN_ALL = 1024


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    prompt_field = "prompt"

    def __init__(self, engine: Engine, options: ServerOptions, given: Mapping[str, Any]) -> None:
        fields = CompletionFields.parse(given)
        params = fields.sampling_params(engine.sampling_defaults, logprobs=fields.logprobs)
        prompts = (
            engine.intake.encode(prompt, fields.add_special_tokens) if isinstance(prompt, str) else prompt
            for prompt in _each_prompt(fields.prompt, params.n)
        )
        super().__init__(engine, options, fields, prompts, params)
        self._text_offsets = dict.fromkeys(self.requests, 0)
        self._prompts_to_return = set(self.requests if fields.return_token_ids else ())

    def _content(self, request: Request, output: CompletionOutput) -> Json:
        content: Json = {"text": output.text, "logprobs": self._logprobs(request, output)}
        if request in self._prompts_to_return:
            self._prompts_to_return.remove(request)
            content["prompt_token_ids"] = request.prompt_token_ids
        return content

    def _says_something(self, choice: Json) -> bool:
        return bool(choice["text"])

    def _logprobs(self, request: Request, output: CompletionOutput) -> Json | None:
        if output.logprobs is None:
            return None
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, scores in zip(output.token_ids, output.logprobs, strict=True):
            token, logprob = self._scored(token_id, scores[token_id])
            top: dict[str, float] = {}
            for candidate in scores.items():
                top.setdefault(*self._scored(*candidate))  # Parts of characters are all spelled alike.
            columns["tokens"].append(token)
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._text_offsets[request])
            self._text_offsets[request] += len(scores[token_id].decoded_token)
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
