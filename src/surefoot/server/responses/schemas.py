"""The forms of items, tools and responses, for the OpenAPI description."""

from typing import Literal

from pydantic import BaseModel

from surefoot.server.schemas import Origin, ScoredToken
from surefoot.server.wire import Json


class InputText(BaseModel):
    type: Literal["input_text", "output_text"]
    text: str


class InputImage(BaseModel):
    type: Literal["input_image"]
    image_url: str


class InputMessage(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[InputText | InputImage]


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"]
    text: str


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: list[ReasoningText]


class FunctionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomToolCall(BaseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutput(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | list[InputText | InputImage]


class FunctionTool(BaseModel):
    type: Literal["function", "custom"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Namespace(BaseModel):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: list[FunctionTool]


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[FunctionTool]


InputItem = InputMessage | ReasoningItem | FunctionCall | CustomToolCall | CallOutput


class OutputText(BaseModel):
    type: Literal["output_text"]
    text: str
    annotations: list[Json]
    logprobs: list[ScoredToken]


class OutputMessage(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    status: Literal["completed", "incomplete"]
    content: list[OutputText]


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponseObject(Origin):
    """It also repeats the request's fields, but for `input`."""

    id: str
    object: Literal["response"]
    system_fingerprint: str
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None
    output: list[OutputMessage | ReasoningItem | FunctionCall | CustomToolCall]
    usage: ResponseUsage
