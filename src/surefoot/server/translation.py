"""What the APIs that are translated to a chat share: the making of its fields, and a reply as a row of blocks."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from pydantic import Field

from surefoot.errors import RequestError
from surefoot.frontend.client import EngineClient
from surefoot.frontend.input_processor import InputProcessor
from surefoot.frontend.output_processor import Finished, Update
from surefoot.frontend.parsers.base import Delta, TextDelta, ToolCallDelta
from surefoot.server.answer import Answer, Caller, aborted
from surefoot.server.openai.chat import chat_state
from surefoot.server.openai.requests import ChatFields, Fields, Function
from surefoot.server.wire import Json, json_pieces, unsupported

CONTINUING = {"continue_final_message": True, "add_generation_prompt": False}

_FEW_TOKENS = 4096
# The replies have no place for what other values of these ask.
_ONLY_VALUES: Json = {
    "n": 1,
    "echo": False,
    "prompt_logprobs": None,
    "return_token_ids": False,
    "logprob_token_ids": [],
}


class TranslatedFields(Fields):
    """Beside the API's own fields are those of every route that generates, such as `seed` and `top_k`."""

    own_names: ClassVar[Mapping[str, str]]  # The API's names for the fields of a chat.

    chat_template_kwargs: Json = Field(default={})
    mm_processor_kwargs: Json = Field(default={})
    include_reasoning: bool = True

    @abstractmethod
    def _translated(self) -> Json:
        """The fields of a chat completion. None stands for one that was not given."""

    def chat_fields(self) -> ChatFields:
        shared = {name: getattr(self, name) for name in self.model_fields_set & TranslatedFields.model_fields.keys()}
        for name, only in _ONLY_VALUES.items():
            if shared.get(name, only) != only:
                raise unsupported(name, "Leave it out, or use /v1/chat/completions")
        translated = {name: value for name, value in self._translated().items() if value is not None}
        return ChatFields.parse(shared | translated)

    @classmethod
    @contextmanager
    def in_own_names(cls) -> Iterator[None]:
        """A refusal should name the field that was sent."""
        try:
            yield
        except RequestError as error:
            if (own := cls.own_names.get(param := error.param or "")) is None:
                raise
            # Some of the names are also plain words, which only at the start stand for the field.
            message = re.sub(rf"\b{param}\b" if "_" in param else rf"^{param}\b", own, str(error), count=1)
            raise RequestError(message, own) from None


def function_tool(where: str, function: Json) -> Json:
    """A tool of a chat. It is checked here, as its place in the chat's list may be another."""
    try:
        Function.parse(function)
    except RequestError as error:
        raise RequestError(f"{where}.{error}", "tools") from None
    return {"type": "function", "function": function}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_result(call_id: str, parts: list[str | Json]) -> Json:
    texts = [part for part in parts if isinstance(part, str)]
    return {"role": "tool", "tool_call_id": call_id, "content": "\n".join(texts) if texts == parts else parts}


def joined(message: Json) -> Json:
    """The texts of an assistant's turn are pieces of one reply, so nothing comes between them."""
    if message["role"] != "assistant":
        return message
    return message | {name: "".join(message[name]) for name in ("content", "reasoning") if name in message}


def refusal(where: str, problem: str) -> RequestError:
    """`where` is a place in a field, such as `input[2].content`."""
    return RequestError(f"{where} {problem}.", re.split(r"[.[]", where)[0])


@dataclass
class Block:
    """A run of reasoning or of text, or one call."""

    index: int
    first: Delta
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksAnswer(Answer):
    """A whole reply is what its stream would leave behind, so the two agree."""

    names_events = True

    def __init__(self, engine: EngineClient, caller: Caller, fields: TranslatedFields) -> None:
        inputs = engine.inputs.remembering_images()
        with fields.in_own_names():
            chat = self._fitted(engine, inputs, caller, fields.chat_fields())
            self._state = state = chat_state(engine, inputs, caller, chat)
            state.grammar_field = state.grammar_field.replace("response_format", fields.own_names["response_format"])
            super().__init__(engine, caller, [state], fields.stream)
        self._asked_tokens = chat.asked_tokens
        self._shows_reasoning = chat.include_reasoning
        self._input_tokens = len(state.request.prompt_token_ids)
        self._output_tokens = 0
        self._has_begun = False
        self._block: Block | None = None
        self._origin: Json = {}  # The fields that say how to get the reply again.

    def body(self, updates: Iterable[Update]) -> Iterator[bytes]:
        (update,) = updates
        for _ in self.chunks(update):
            pass
        yield from json_pieces(self._whole())

    def chunks(self, update: Update) -> Iterator[Json]:
        if update.delta.finish_reason == "abort":
            raise aborted()
        self._output_tokens += len(update.delta.token_ids)
        self._origin = {"system_fingerprint": self._system_fingerprint(update.state), **self._seed(update.state)}
        self._origin |= self._weight_versions(update)
        yield from self._begin_once()
        for event in update.events():
            if isinstance(event, Finished):
                yield from self._finish(event)
            elif self._shows_reasoning or isinstance(event, TextDelta | ToolCallDelta):
                yield from self._add(event)

    def is_long_to_write(self, update: Update) -> bool:
        """The first and the last events may repeat the instructions, the tools and all of the reply."""
        return (update.final or not self._has_begun) and self._input_tokens + self._output_tokens > _FEW_TOKENS

    def _fitted(self, engine: EngineClient, inputs: InputProcessor, caller: Caller, chat: ChatFields) -> ChatFields:
        """For an API that may shorten a conversation."""
        return chat

    def _begin_once(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from self._begin()

    def _add(self, delta: Delta) -> Iterator[Json]:
        block = self._block
        if block is None or type(delta) is not type(block.first) or (isinstance(delta, ToolCallDelta) and delta.id):
            if block:
                yield from self._close(block)
            block = self._block = Block(block.index + 1 if block else 0, delta)
            yield from self._open(block)
        if delta.text:
            block.pieces.append(delta.text)
            yield from self._extend(block, delta.text)

    def _finish(self, end: Finished) -> Iterator[Json]:
        if self._block is None:  # Clients take the first block without looking.
            yield from self._add(TextDelta(""))
        block = self._block
        assert block is not None
        block.is_cut = end.reason == "length" or (isinstance(block.first, ToolCallDelta) and not end.has_calls)
        yield from self._close(block)
        yield from self._end(end)

    @abstractmethod
    def _begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, end: Finished) -> Iterator[Json]: ...

    @abstractmethod
    def _whole(self) -> Json: ...
