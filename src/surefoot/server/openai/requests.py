"""The fields of a request: which are taken, which are ignored, and which are refused."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from surefoot.errors import RequestError
from surefoot.frontend.chat import ChatRequest, Constraint, blaming
from surefoot.frontend.input_processor import MAX_CACHE_SALT_LENGTH
from surefoot.sampling_params import PARAM, SamplingParams, StructuredOutputsParams
from surefoot.server.wire import Json, WireObject, described_as, unsupported

MAX_TOOLS = 512

# Hints for other providers' caches and tool searches.
_HARMLESS_FIELDS = ("cache_control", "defer_loading")
# Where other APIs have the schema. It would not be enforced there.
_MISPLACED_SCHEMAS = ("parameters", "input_schema", "inputSchema")
# SamplingParams checks these itself.
_SAMPLING = frozenset(field.name for field in dataclasses.fields(SamplingParams))
# These cannot change an answer.
_IGNORED = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "user",
    }
)
# Not implemented, so taken only with a value that asks for nothing. Any other field is taken only as null.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
}


class _ForTheTemplate(WireObject):
    """As in vLLM, the template gets other fields too, such as a function's `return`."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _drop_harmless_fields(self) -> Self:
        for name in _HARMLESS_FIELDS:
            (self.model_extra or {}).pop(name, None)
        return self


def _fit_for_markup(name: str) -> str:
    if not name.isprintable() or any(character in name for character in ' "\\<>'):
        raise ValueError("It should have no space, quote, backslash or angle bracket")
    return name


class Function(_ForTheTemplate):
    name: Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_fit_for_markup)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(_ForTheTemplate):
    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="after")
    def _refuse_misplaced_schema(self) -> Self:
        others = {*(self.model_extra or ()), *(self.function.model_extra or ())}
        if self.function.parameters is None and others.intersection(_MISPLACED_SCHEMAS):
            raise ValueError("It should have its schema in function.parameters")
        return self


ToolChoice = Annotated[Any, described_as(Literal["none", "auto", "required"] | Tool)]


class NamedSchema(WireObject):
    """Only the schema has an effect. It is always enforced."""

    json_schema: Json = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(WireObject):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    structures: list[Json] = Field(default=[], fail_fast=True)
    triggers: list[str] = Field(default=[], fail_fast=True)


def constraint_of(response_format: ResponseFormat | None, structured_outputs: Json) -> Constraint | None:
    direct = _direct(structured_outputs)
    if response_format is None or response_format.type == "text":
        return direct
    if direct:
        raise RequestError(f"response_format and {PARAM} both constrain the reply. Give one.", "response_format")
    with blaming("response_format"):
        return Constraint("response_format", _from_format(response_format))


def _direct(given: Json) -> Constraint | None:
    # vLLM's clients may send all of its switches, each turned off.
    asked = {name: value for name, value in given.items() if value is not None and value is not False}
    if unknown := asked.keys() - StructuredOutputsParams.__dataclass_fields__.keys():
        raise unsupported(f"{PARAM}.{min(unknown)}")
    return Constraint(PARAM, StructuredOutputsParams(**asked)) if asked else None


def _from_format(given: ResponseFormat) -> StructuredOutputsParams:
    if given.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if given.type == "structural_tag":
        return StructuredOutputsParams(structural_tag={"structures": given.structures, "triggers": given.triggers})
    if given.json_schema is None:
        raise RequestError("response_format.json_schema is required for this type.", "response_format.json_schema")
    return StructuredOutputsParams(json=given.json_schema.json_schema)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class InputAudioPart(BaseModel):
    type: Literal["input_audio"]
    input_audio: dict[Literal["data", "format"], str] = Field(description="`data` is a file in base64.")


class AudioUrlPart(BaseModel):
    type: Literal["audio_url"]
    audio_url: dict[Literal["url"], str] = Field(description="Only a data: URL is taken.")


class Message(BaseModel):
    """Fields of media, such as `images`, are refused. Others reach the chat template as they are."""

    role: str = Field(examples=["system", "user", "assistant", "tool"])
    content: str | list[TextPart | InputAudioPart | AudioUrlPart] | None = None
    reasoning: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None


class Conversation(WireObject):
    messages: Annotated[Any, described_as(list[Message])]  # The tokenizer checks them, as it does for `LLM.chat`.
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    documents: list[Json] = Field(default=[], fail_fast=True)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_special_tokens: bool = False  # The template writes them.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field(default={})

    def chat(self) -> ChatRequest:
        variables = dict(self.chat_template_kwargs)
        if self.documents:
            variables["documents"] = self.documents
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
        return ChatRequest(
            messages=self.messages,
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            template_kwargs=variables,
        )


class StreamOptions(WireObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # Padding, which cannot change an answer. None is sent.


class Fields(WireObject):
    """What every route that generates takes, beside the fields of SamplingParams."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: NonNegativeInt | None = None
    max_completion_tokens: NonNegativeInt | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Annotated[Json, described_as(StructuredOutputsParams)] = Field(default={})
    echo: bool = False
    prompt_logprobs: NonNegativeInt | None = None
    priority: int = 0
    cache_salt: Annotated[str, Field(min_length=1, max_length=MAX_CACHE_SALT_LENGTH)] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        fields = super().parse(given)
        for name, value in (fields.model_extra or {}).items():
            neutral = _NEUTRAL.get(name, ())
            if name not in _SAMPLING and name not in _IGNORED and value not in neutral:
                raise unsupported(
                    name, f"Leave it out, or send {json.dumps(neutral[0])}" if neutral else "Leave it out"
                )
        if fields.stream and fields.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Leave out one of the two.", "prompt_logprobs")
        return fields

    @property
    def asked_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def constraint(self) -> Constraint | None:
        return constraint_of(self.response_format, self.structured_outputs)

    def sampling(self) -> Json:
        """The fields of SamplingParams that the request gives."""
        given = {name: value for name, value in (self.model_extra or {}).items() if name in _SAMPLING}
        return given if self.asked_tokens is None else given | {"max_tokens": self.asked_tokens}

    def check_room(self, prompt_tokens: int, max_model_len: int) -> None:
        """A default length gives way to the context, but one that was asked for must fit."""
        name = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        room = max_model_len - prompt_tokens
        if (self.asked_tokens or 0) > room:
            raise RequestError(
                f"The maximum context length is {max_model_len:,} tokens and the prompt has {prompt_tokens:,}, "
                f"so {name} can be at most {room:,}. Lower it, or shorten the prompt.",
                name,
            )


class CompletionFields(Fields):
    prompt: Annotated[Any, described_as(str | list[int] | list[str | list[int]])]
    logprobs: NonNegativeInt | None = None
    add_special_tokens: bool = True


class ChatFields(Conversation, Fields):
    model_config = ConfigDict(extra="allow")

    logprobs: bool = False
    top_logprobs: NonNegativeInt = 0
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
