"""The fields that make a chat prompt, which `/tokenize` shares."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from surefoot.server.schemas import described_as
from surefoot.server.tools import MAX_TOOLS, Tool
from surefoot.server.wire import Json, WireObject
from surefoot.tokenizer.chat import Chat
from surefoot.tokenizer.tokenizer import Tokenizer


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

    def template_variables(self) -> Json:
        variables = dict(self.chat_template_kwargs)
        if self.tools:
            variables["tools"] = [tool.model_dump(exclude_none=True) for tool in self.tools]
        if self.documents:
            variables["documents"] = self.documents
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
        return variables

    def read(self, tokenizer: Tokenizer) -> Chat:
        return tokenizer.read_chat(
            self.messages, self.add_generation_prompt, self.continue_final_message, self.template_variables()
        )
