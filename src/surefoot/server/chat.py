"""`/v1/chat/completions`."""

from collections.abc import Iterable, Mapping
from typing import Any

from surefoot.engine.core import Engine
from surefoot.engine.outputs import CompletionOutput, Logprob
from surefoot.engine.request import Request, Update
from surefoot.errors import RequestError
from surefoot.server.answer import Answer
from surefoot.server.chat_plan import layout_of
from surefoot.server.fields import ChatFields
from surefoot.server.options import ServerOptions
from surefoot.server.parsing.calls import CallPiece
from surefoot.server.parsing.message import MessageParser, Parts
from surefoot.server.tools import ToolUse
from surefoot.server.wire import Json


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_field = "messages"
    fields: ChatFields

    def __init__(self, engine: Engine, options: ServerOptions, given: Mapping[str, Any]) -> None:
        fields = ChatFields.parse(given)
        self._tool_use = ToolUse.of(fields.tools, fields.tool_choice)
        text = fields.render(engine.tokenizer)
        layout = layout_of(options, fields, self._tool_use, text)
        decided: Json = {"logprobs": _alternatives(fields, engine.options.max_logprobs)}
        if any(map(engine.tokenizer.is_special, layout.markers)):
            decided["skip_special_tokens"] = False  # Or the parser would never see them.
        params = fields.sampling_params({"max_tokens": None, **engine.sampling_defaults}, **decided)
        prompt = engine.intake.encode(text, fields.add_special_tokens, self.prompt_field)
        super().__init__(engine, options, fields, [prompt], params)
        self._parsers = {request: MessageParser(layout) for request in self.requests}
        self._returned_prompt = {"prompt_token_ids": prompt} if fields.return_token_ids else {}

    def whole(self, updates: Iterable[Update]) -> Json:
        return super().whole(updates) | self._returned_prompt

    def opening_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        chunks = [self._chunk(request, {"index": index, **opening}) for index, request in enumerate(self.requests)]
        chunks[0] |= self._returned_prompt
        return chunks

    def _content(self, request: Request, output: CompletionOutput) -> Json:
        parser = self._parsers[request]
        parts = parser.push(output.text, last=output.finish_reason is not None)
        content: Json = {"logprobs": self._logprobs(output, request.params.logprobs or 0)}
        if self.fields.stream:
            content["delta"] = self._written(parts)
        else:
            nothing = None if parts.reasoning or parts.calls else ""
            content["message"] = {"role": "assistant", "content": nothing, **self._written(parts)}
        if parser.has_calls and output.finish_reason == "stop" and self._tool_use.mode != "named":
            content["finish_reason"] = "tool_calls"
        return content

    def _says_something(self, choice: Json) -> bool:
        return bool(choice["delta"])

    def _written(self, parts: Parts) -> Json:
        """Only the fields that have something in them."""
        calls = [piece for piece in parts.calls if self.fields.parallel_tool_calls or piece.index == 0]
        written = {
            "reasoning": parts.reasoning if self.fields.include_reasoning else "",
            "content": parts.content,
            "tool_calls": [self._call(piece) for piece in calls],
        }
        return {name: value for name, value in written.items() if value}

    def _call(self, piece: CallPiece) -> Json:
        call: Json = {"index": piece.index} if self.fields.stream else {}
        arguments = "".join(piece.arguments)
        if piece.id is None:
            return call | {"function": {"arguments": arguments}}
        return call | {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": arguments}}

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
