"""`/v1/responses`."""

import itertools
import time
import uuid
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from surefoot.errors import RequestError
from surefoot.frontend.client import EngineClient
from surefoot.frontend.input_processor import InputProcessor
from surefoot.frontend.output_processor import Finished, Update
from surefoot.frontend.parsers.base import ReasoningDelta, TextDelta, ToolCallDelta
from surefoot.multimodal.inputs import TooMuchMediaError
from surefoot.outputs import CompletionOutput, append_delta
from surefoot.server.answer import Caller
from surefoot.server.http import error_body, explain
from surefoot.server.openai.chat import chat_request
from surefoot.server.openai.logprobs import LogprobWriter
from surefoot.server.openai.requests import ChatFields
from surefoot.server.responses.request import CUSTOM_INPUT, Callee, ResponsesFields
from surefoot.server.translation import Block, BlocksAnswer
from surefoot.server.wire import Json

_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesAnswer(BlocksAnswer):
    id_prefix = "resp_"

    def __init__(self, engine: EngineClient, caller: Caller, given: Mapping[str, Any]) -> None:
        fields = ResponsesFields.parse(given)
        self._truncates = fields.truncation == "auto"
        super().__init__(engine, caller, fields)
        layout, params = self._state.layout, self._state.request.params
        if fields.asks_for_logprobs and (layout.reasoning or layout.tools):
            raise RequestError(
                "This API has logprobs only for text, and the reply may have reasoning or tool calls. "
                "Leave them out of include and top_logprobs, or use /v1/chat/completions.",
                "include",
            )
        self._callees = fields.offered.callees
        self._numbers = itertools.count()
        self._output: list[Json] = []
        as_ids = fields.spells_tokens_as_ids(default=caller.server.return_tokens_as_token_ids)
        self._logprob_writer = LogprobWriter(engine.tokenizer, as_ids)
        self._top_logprobs = fields.top_logprobs
        self._reply = CompletionOutput(0)  # So far, and only if logprobs are asked for.
        self._num_logprobs_sent = 0
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": caller.served.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "temperature": params.temperature,
            "top_p": float(params.top_p),
            **fields.echoed(),
        }

    def chunks(self, update: Update) -> Iterator[Json]:
        if update.delta.logprobs:
            append_delta(self._reply, update.delta)
        yield from super().chunks(update)

    def error_chunks(self, error: Exception) -> Iterator[Json]:
        status, message, param = explain(error)
        detail = {"code": _FAILURE_CODES.get(status, "server_error"), "message": message}
        yield from self._begin_once()
        # OpenAI's SDKs raise on an event that has `error`. Codex reads only the second.
        yield {"type": "error", "sequence_number": next(self._numbers), **detail, "param": param} | error_body(
            status, message, param
        )
        self._response |= {"status": "failed", "error": detail}
        yield self._event("failed", response=self._whole())

    def is_long_to_write(self, update: Update) -> bool:
        return (update.final and self._reply.logprobs is not None) or super().is_long_to_write(update)

    def _fitted(self, engine: EngineClient, inputs: InputProcessor, caller: Caller, chat: ChatFields) -> ChatFields:
        """Drops the oldest turns. Cutting tokens instead would take the instructions and the tools first."""
        if not self._truncates:
            return chat
        context, messages = engine.info.max_model_len, chat.messages
        most = context - max(1, min(chat.asked_tokens or context, context // 4))
        roles = [message["role"] for message in messages]
        opening = sum(1 for _ in itertools.takewhile(("system", "developer").__contains__, roles))

        def beginning_at(start: int) -> ChatFields:
            return chat.model_copy(update={"messages": messages[:opening] + messages[start:]})

        def fits(start: int) -> bool:
            rendered = chat_request(engine, caller.server, beginning_at(start)).render(engine.tokenizer)
            is_far_too_long = len(rendered.text) > context * engine.tokenizer.max_token_chars
            with suppress(TooMuchMediaError):
                return not is_far_too_long and len(inputs.tokenize(rendered, cancelled=caller.left)) <= most
            return False

        starts = [place for place, role in enumerate(roles) if role == "user" and place > opening]
        if not starts or fits(opening):
            return chat
        return beginning_at(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])

    def _whole(self) -> Json:
        return self._response | self._origin | {"output": list(map(self._with_logprobs, self._output))}

    def _begin(self) -> Iterator[Json]:
        yield self._event("created", response=self._whole())
        yield self._event("in_progress", response=self._whole())

    def _open(self, block: Block) -> Iterator[Json]:
        item: Json
        match block.first:
            case ReasoningDelta():
                prefix, item = "rs", {"type": "reasoning", "summary": [], "content": []}
            case TextDelta():
                prefix, item = "msg", {"type": "message", "role": "assistant", "content": []}
            case ToolCallDelta(id=call_id, name=str(name)):
                callee = self._callees.get(name, Callee(name))
                if callee.is_custom:
                    prefix, item = "ctc", {"type": "custom_tool_call", "input": ""}
                else:
                    prefix, item = "fc", {"type": "function_call", "arguments": ""}
                item |= {"call_id": call_id, "name": callee.name}
                if callee.namespace:
                    item["namespace"] = callee.namespace
        self._item = {"id": f"{prefix}_{uuid.uuid4().hex}", **item, "status": "in_progress"}
        yield self._event("output_item.added", output_index=block.index, item=self._item)
        if "content" in item:
            yield self._item_event(block, "content_part.added", part=self._part(""))

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        match self._item["type"]:
            case "reasoning":
                yield self._item_event(block, "reasoning_text.delta", delta=text)
            case "message":
                start, self._num_logprobs_sent = self._num_logprobs_sent, len(self._reply.token_ids)
                yield self._item_event(block, "output_text.delta", delta=text, logprobs=self._logprobs(start))
            case "function_call":
                yield self._item_event(block, "function_call_arguments.delta", delta=text)

    def _close(self, block: Block) -> Iterator[Json]:
        text, item = block.text, self._item | {"status": "incomplete" if block.is_cut else "completed"}
        match item["type"]:
            case "reasoning":
                yield self._item_event(block, "reasoning_text.done", text=text)
            case "message":
                yield self._item_event(block, "output_text.done", text=text, logprobs=self._logprobs())
            case "function_call":
                item["arguments"] = text
                yield self._item_event(block, "function_call_arguments.done", name=item["name"], arguments=text)
            case "custom_tool_call":
                item["input"] = _custom_input(text)
                yield self._item_event(block, "custom_tool_call_input.delta", delta=item["input"])
                yield self._item_event(block, "custom_tool_call_input.done", input=item["input"])
        if "content" in item:
            item["content"] = [self._part(text)]
            yield self._item_event(block, "content_part.done", part=self._with_logprobs(item)["content"][0])
        self._output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=self._with_logprobs(item))

    def _end(self, end: Finished) -> Iterator[Json]:
        usage = {
            "input_tokens": self._input_tokens,
            "input_tokens_details": {"cached_tokens": self._state.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
            "total_tokens": self._input_tokens + self._output_tokens,
        }
        if end.reason == "length":
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        self._response["usage"] = usage
        yield self._event(self._response["status"], response=self._whole())

    def _event(self, kind: str, **content: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **content}

    def _item_event(self, block: Block, kind: str, **content: object) -> Json:
        place = {"content_index": 0} if "content" in self._item else {}
        return self._event(kind, item_id=self._item["id"], output_index=block.index, **place, **content)

    def _part(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _with_logprobs(self, item: Json) -> Json:
        """Each use gets its own, as they are made while they are written."""
        if self._reply.logprobs is None:
            return item
        return item | {"content": [item["content"][0] | {"logprobs": self._logprobs()}]}

    def _logprobs(self, start: int = 0) -> Iterator[Json] | list[Json]:
        token_ids, logprobs = self._reply.token_ids, self._reply.logprobs
        if logprobs is None:
            return []
        positions = ((token_ids[place], logprobs[place]) for place in range(start, len(token_ids)))
        return self._logprob_writer.entries(positions, self._top_logprobs)


def _custom_input(arguments: str) -> str:
    """What the model wrote in another form goes to the tool as it is, for the tool to refuse."""
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments), dict) and isinstance(text := parsed.get(CUSTOM_INPUT), str):
            return text
    return arguments
