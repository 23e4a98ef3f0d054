"""The forms of messages, tools and replies, for the OpenAPI description."""

from typing import Literal

from pydantic import BaseModel

from surefoot.server.schemas import Origin
from surefoot.server.wire import Json


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: dict[Literal["type", "media_type", "data", "url"], str]


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[TextBlock | ImageBlock] = ""
    is_error: bool = False


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock]


class CustomTool(BaseModel):
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class MessageUsage(BaseModel):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[Literal["thinking_tokens"], int]


class Message(Origin):
    id: str
    system_fingerprint: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    stop_reason: Literal["end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(BaseModel):
    input_tokens: int


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]
