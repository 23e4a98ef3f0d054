"""`/v1/chat/completions`."""

from collections.abc import Iterable, Mapping
from typing import Any

from surefoot.engine.core import Engine
from surefoot.engine.outputs import CompletionOutput, Logprob
from surefoot.engine.request import Request, Update
from surefoot.errors import RequestError
from surefoot.server.answer import Answer, Json
from surefoot.server.fields import ChatFields


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_field = "messages"

    def __init__(self, engine: Engine, model_name: str, given: Mapping[str, Any]) -> None:
        fields = ChatFields.parse(given)
        defaults = {"max_tokens": None, **engine.sampling_defaults}
        params = fields.sampling_params(defaults, _alternatives(fields, engine.options.max_logprobs))
        text = engine.tokenizer.render_chat(
            fields.messages, fields.add_generation_prompt, fields.continue_final_message, fields.chat_template_kwargs
        )
        prompt = engine.intake.encode(text, fields.add_special_tokens, self.prompt_field)
        super().__init__(engine, model_name, fields, [prompt], params)
        self._tokenizer = engine.tokenizer
        self._returned_prompt = {"prompt_token_ids": prompt} if fields.return_token_ids else {}

    def whole(self, updates: Iterable[Update]) -> Json:
        return super().whole(updates) | self._returned_prompt

    def opening_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        chunks = [self._chunk([{"index": index, **opening}]) for index in range(len(self.requests))]
        chunks[0] |= self._returned_prompt
        return chunks

    def _content(self, request: Request, output: CompletionOutput) -> Json:
        logprobs = self._logprobs(output, request.params.logprobs or 0)
        if self.fields.stream:
            return {"delta": {"content": output.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": output.text}, "logprobs": logprobs}

    def _logprobs(self, output: CompletionOutput, alternatives: int) -> Json | None:
        if output.logprobs is None:
            return None
        content = []
        for token_id, scores in zip(output.token_ids, output.logprobs, strict=True):
            likeliest = sorted(scores.items(), key=lambda item: (item[1].rank, item[0]))[:alternatives]
            top = [self._entry(*candidate) for candidate in likeliest]
            content.append(self._entry(token_id, scores[token_id]) | {"top_logprobs": top})
        return {"content": content}

    def _entry(self, token_id: int, score: Logprob) -> Json:
        token, logprob = self._scored(token_id, score)
        return {"token": token, "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(token_id))}


def _alternatives(fields: ChatFields, most: int) -> int | None:
    if fields.top_logprobs and not fields.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if fields.top_logprobs > most:
        raise RequestError(f"top_logprobs must be at most {most} (see --max-logprobs).", "top_logprobs")
    return fields.top_logprobs if fields.logprobs else None
