"""`/v1/chat/completions`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from surefoot.errors import RequestError
from surefoot.frontend.chat import ChatRequest
from surefoot.frontend.client import EngineClient
from surefoot.frontend.input_processor import InputProcessor
from surefoot.frontend.output_processor import Event, Finished, RequestState, Update
from surefoot.frontend.parsers.base import ReasoningDelta, TextDelta, ToolCallDelta
from surefoot.outputs import CompletionOutput
from surefoot.server.answer import Caller, with_default_that_fits
from surefoot.server.openai.base import ChoicesAnswer
from surefoot.server.openai.requests import ChatFields
from surefoot.server.options import ServerOptions
from surefoot.server.wire import Json
from surefoot.tokenizer.messages import normalize_messages


def chat_request(engine: EngineClient, options: ServerOptions, fields: ChatFields) -> ChatRequest:
    """All that decides the prompt is settled here, so that counting its tokens gives the same."""
    chat = fields.chat()
    return replace(
        chat,
        tools=() if fields.tool_choice == "none" and options.exclude_tools_when_tool_choice_none else chat.tools,
        tool_choice=fields.tool_choice,
        parallel_tool_calls=fields.parallel_tool_calls,
        constraint=fields.constraint(),
    ).with_parsers(engine.tokenizer, options.tool_call_parser, options.reasoning_parser)


def chat_state(engine: EngineClient, inputs: InputProcessor, caller: Caller, fields: ChatFields) -> RequestState:
    """Every API's chats come this way, so they get the same prompt, parsers and defaults."""
    chat = chat_request(engine, caller.server, fields)
    logprobs = _alternatives(fields, engine.options.max_logprobs)
    decided = {"logprobs": logprobs, "prompt_logprobs": fields.prompt_logprobs}
    params = inputs.sampling_params(fields.sampling() | decided, max_tokens=None)
    params = with_default_that_fits(params, fields.asked_tokens, engine.info.max_model_len)
    return inputs.chat(chat, params, caller.options(fields.priority, fields.cache_salt))


class ChatAnswer(ChoicesAnswer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    fields: ChatFields

    def __init__(self, engine: EngineClient, caller: Caller, given: Mapping[str, Any]) -> None:
        fields = ChatFields.parse(given)
        self._state = chat_state(engine, engine.inputs, caller, fields)
        super().__init__(engine, caller, fields, [self._state])
        self._echoed = _echoed(fields)
        last_role = fields.messages[-1]["role"].lower()
        self._role = caller.server.response_role if fields.add_generation_prompt else last_role
        fields.messages = None  # Their media may be many times the size of its features, and no limit counts it now.
        self._reasons = caller.server.reasoning_parser is not None or self._state.layout.reasoning is not None
        self._reasoning_tokens = 0

    def opening_chunks(self) -> Iterator[Json]:
        opening = {"delta": {"role": self._role, "content": self._echoed}, "logprobs": None, "finish_reason": None}
        for index in range(self.num_choices):
            yield self._chunk(self._state, {"index": index, **opening}) | ({} if index else self._beside_choices())

    def _beside_choices(self) -> Json:
        text = {"prompt_text": self._state.prompt_text} if self.fields.return_prompt_text else {}
        return self._about_prompt(self._state) | text

    def _content(self, update: Update) -> Json:
        events = update.events()
        content: Json = {"logprobs": self._logprobs(update.delta)}
        if self.fields.stream:
            content["delta"] = self._written(events)
        else:
            nothing = None if any(isinstance(event, ReasoningDelta | ToolCallDelta) for event in events) else ""
            written = self._written([TextDelta(self._echoed), *events])
            content["message"] = {"role": self._role, "content": nothing, **written}
        if events and isinstance(end := events[-1], Finished):
            self._reasoning_tokens += end.reasoning_tokens
            is_named = isinstance(choice := self.fields.tool_choice, dict) and "allowed_tools" not in choice
            if end.has_calls and end.reason == "stop" and not is_named:
                content["finish_reason"] = "tool_calls"
        return content

    def _says_something(self, choice: Json) -> bool:
        return bool(choice["delta"])

    def _written(self, events: Sequence[Event]) -> Json:
        """Only the fields that have something in them."""
        reasoning, content, calls = "", "", []
        for event in events:
            if isinstance(event, TextDelta):
                content += event.text
            elif isinstance(event, ToolCallDelta):
                calls.append(self._call(event))
            elif isinstance(event, ReasoningDelta) and self.fields.include_reasoning:
                reasoning += event.text
        written = {"reasoning": reasoning, "content": content, "tool_calls": calls}
        return {name: value for name, value in written.items() if value}

    def _call(self, delta: ToolCallDelta) -> Json:
        call: Json = {"index": delta.index} if self.fields.stream else {}
        if delta.id is None:
            return call | {"function": {"arguments": delta.text}}
        return call | {"id": delta.id, "type": "function", "function": {"name": delta.name, "arguments": delta.text}}

    def _logprobs(self, output: CompletionOutput) -> Json | None:
        if output.logprobs is None:
            return None
        positions = zip(output.token_ids, output.logprobs, strict=True)
        return {"content": self._logprob_writer.entries(positions, self.fields.top_logprobs)}

    def _usage(self) -> Json:
        if not self._reasons:
            return super()._usage()
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens}}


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
