"""`/v1/messages` and `/v1/messages/count_tokens`."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from surefoot.frontend.client import EngineClient
from surefoot.frontend.output_processor import Finished
from surefoot.frontend.parsers.base import ReasoningDelta, TextDelta, ToolCallDelta
from surefoot.server.answer import Caller
from surefoot.server.anthropic.request import MessagesFields
from surefoot.server.http import anthropic_error_body, explain
from surefoot.server.openai.chat import chat_request
from surefoot.server.tokenize import token_ids
from surefoot.server.translation import Block, BlocksAnswer
from surefoot.server.wire import Json


def count_tokens(engine: EngineClient, caller: Caller, given: Mapping[str, Any]) -> Json:
    with MessagesFields.in_own_names():
        chat = chat_request(engine, caller.server, MessagesFields.parse(given).chat_fields())
    rendered = chat.render(engine.tokenizer)
    return {"input_tokens": len(token_ids(engine, caller, rendered, chat.add_special_tokens, "messages"))}


class MessagesAnswer(BlocksAnswer):
    id_prefix = "msg_"

    def __init__(self, engine: EngineClient, caller: Caller, given: Mapping[str, Any]) -> None:
        fields = MessagesFields.parse(given)
        super().__init__(engine, caller, fields)
        self._stop_sequences = fields.stop_sequences or []
        self._max_model_len = engine.info.max_model_len
        self._content: list[Json] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._usage: Json = {}

    def error_chunks(self, error: Exception) -> list[Json]:
        status, message, _ = explain(error)
        return [anthropic_error_body(status, message)]

    def _whole(self) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.caller.served.name}
        return message | {"content": list(self._content), **self._ending, "usage": self._usage, **self._origin}

    def _begin(self) -> Iterator[Json]:
        cached = self._state.num_cached_tokens
        self._usage = {
            "input_tokens": self._input_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0,
        }
        yield {"type": "message_start", "message": self._whole()}

    def _open(self, block: Block) -> Iterator[Json]:
        content: Json
        match block.first:
            case ReasoningDelta():
                content = {"type": "thinking", "thinking": "", "signature": ""}
            case TextDelta():
                content = {"type": "text", "text": ""}
            case ToolCallDelta(id=call_id, name=name):
                content = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        self._content.append(dict(content))
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        match block.first:
            case ReasoningDelta():
                yield _delta(block, "thinking_delta", thinking=text)
            case TextDelta():
                yield _delta(block, "text_delta", text=text)
            case ToolCallDelta():  # Clients fail on what is no JSON, so the input waits. These show them progress.
                yield _delta(block, "input_json_delta", partial_json="")

    def _close(self, block: Block) -> Iterator[Json]:
        content, text = self._content[-1], block.text
        match block.first:
            case ReasoningDelta():  # Clients drop a block that has no signature. None is ever checked.
                content |= {"thinking": text, "signature": hashlib.sha256(text.encode()).hexdigest()}
                yield _delta(block, "signature_delta", signature=content["signature"])
            case TextDelta():
                content["text"] = text
            case ToolCallDelta():
                content["input"], written = _input(text)
                yield _delta(block, "input_json_delta", partial_json=written)
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, end: Finished) -> Iterator[Json]:
        reason = self._stop_reason(end)
        self._ending = {"stop_reason": reason, "stop_sequence": end.stop_reason if reason == "stop_sequence" else None}
        details = {"thinking_tokens": end.reasoning_tokens}
        self._usage = self._usage | {"output_tokens": self._output_tokens, "output_tokens_details": details}
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage, **self._origin}
        yield {"type": "message_stop"}

    def _stop_reason(self, end: Finished) -> str:
        if end.reason == "length":
            is_full = self._input_tokens + self._output_tokens >= self._max_model_len
            return (
                "model_context_window_exceeded"
                if is_full and self._output_tokens != self._asked_tokens
                else "max_tokens"
            )
        if end.has_calls:
            return "tool_use"
        return "stop_sequence" if end.stop_reason in self._stop_sequences else "end_turn"


def _delta(block: Block, kind: str, **content: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **content}}


def _input(arguments: str) -> tuple[Json, str]:
    """The object, and its JSON. Arguments that are cut or botched are wrapped, so that no tool runs on part of them."""
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments or "{}"), dict):
            return parsed, json.dumps(parsed, ensure_ascii=False, allow_nan=False)
    wrapped = {"INVALID_JSON": arguments}
    return wrapped, json.dumps(wrapped, ensure_ascii=False)
