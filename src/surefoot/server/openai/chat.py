"""`/v1/chat/completions`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from surefoot.engine.core import EngineCore
from surefoot.errors import RequestError
from surefoot.frontend.parsers.calls import CallPiece
from surefoot.frontend.parsers.message import MessageParser, Parts
from surefoot.multimodal.inputs import Clip
from surefoot.outputs import CompletionOutput
from surefoot.scheduler.request import Request
from surefoot.server.chat_plan import plan_chat
from surefoot.server.openai.base import Answer, Caller
from surefoot.server.openai.requests import ChatFields, ToolUse
from surefoot.server.options import ServerOptions
from surefoot.server.wire import Json
from surefoot.tokenizer.messages import normalize_messages


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_field = "messages"
    fields: ChatFields

    def __init__(self, engine: EngineCore, options: ServerOptions, caller: Caller, given: Mapping[str, Any]) -> None:
        fields = ChatFields.parse(given)
        self._tool_use = ToolUse.of(fields.tools, fields.tool_choice)
        chat = fields.read(engine.tokenizer)
        plan = plan_chat(engine.tokenizer, options, fields, self._tool_use, chat.text)
        decided: Json = {
            "logprobs": _alternatives(fields, engine.options.max_logprobs),
            "prompt_logprobs": fields.prompt_logprobs,
        }
        if any(map(engine.tokenizer.is_special, plan.layout.markers)):
            decided["skip_special_tokens"] = False  # Or the parser would never see them.
        params = fields.sampling_params({"max_tokens": None, **engine.sampling_defaults}, plan.constraint, **decided)
        prompt = engine.intake.encode_chat(chat, fields.add_special_tokens, cancelled=caller.left)
        super().__init__(engine, caller, fields, [prompt], params, plan.constraint)
        self._parsers = {request: MessageParser(plan.layout) for request in self.requests}
        self._echoed = _echoed(fields)
        fields.messages = None  # Their audio may be many times the size of its features, and no limit counts it now.
        self.dropped_bytes = sum(
            len(piece.data) * 4 // 3 for piece in chat.pieces if isinstance(piece, Clip)
        )  # Base64.
        self._reasoning_ends = set(map(engine.tokenizer.token_id, plan.layout.reasoning_ends))
        self._reasons = options.reasoning_parser is not None

    def opening_chunks(self) -> Iterator[Json]:
        opening = {"delta": {"role": "assistant", "content": self._echoed}, "logprobs": None, "finish_reason": None}
        for index, request in enumerate(self.requests):
            yield self._chunk(request, {"index": index, **opening}) | ({} if index else self._beside_choices())

    def _beside_choices(self) -> Json:
        return self._about_prompt(self.requests[0])

    def _content(self, request: Request, output: CompletionOutput) -> Json:
        parser = self._parsers[request]
        parts = parser.push(output.text, last=output.finish_reason is not None)
        content: Json = {"logprobs": self._logprobs(output)}
        if self.fields.stream:
            content["delta"] = self._written(parts)
        else:
            parts = replace(parts, content=self._echoed + parts.content)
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

    def _logprobs(self, output: CompletionOutput) -> Json | None:
        if output.logprobs is None:
            return None
        scored = zip(output.token_ids, output.logprobs, strict=True)
        return {"content": self._scores.entries(scored, self.fields.top_logprobs)}

    def _usage(self) -> Json:
        if not self._reasons:
            return super()._usage()
        count = sum(map(self._reasoning_tokens, self.requests)) if self._reasoning_ends else 0
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": count}}

    def _reasoning_tokens(self, request: Request) -> int:
        reply = request.token_ids[len(request.prompt_token_ids) :]
        return sum(1 for _ in takewhile(lambda token: token not in self._reasoning_ends, reply))


def _echoed(fields: ChatFields) -> str:
    """In a chat, `echo` repeats the message that the reply continues."""
    if not fields.echo or fields.messages[-1]["role"] != "assistant":
        return ""
    return str(normalize_messages(fields.messages[-1:])[0]["content"])


def _alternatives(fields: ChatFields, most: int) -> int | None:
    if fields.top_logprobs and not fields.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if fields.top_logprobs > most:
        raise RequestError(f"top_logprobs must be at most {most} (see --max-logprobs).", "top_logprobs")
    return fields.top_logprobs if fields.logprobs else None
