"""The body of `/v1/messages`, and the chat that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from surefoot.errors import RequestError
from surefoot.server.anthropic.schemas import CustomTool, InputMessage, TextBlock
from surefoot.server.openai.requests import MAX_TOOLS
from surefoot.server.translation import (
    CONTINUING,
    TranslatedFields,
    function_tool,
    image_part,
    joined,
    refusal,
    tool_call,
    tool_result,
)
from surefoot.server.wire import Json, Lacking, WireObject, described_as

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_Effort = Literal["low", "medium", "high", "xhigh", "max"]


class ToolChoice(WireObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type == "tool" and self.name is None:
            raise refusal("tool_choice.name", "is required for the type tool")
        return _TOOL_CHOICES.get(self.type) or {"type": "function", "function": {"name": self.name}}


class Thinking(WireObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(WireObject):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(WireObject):
    effort: _Effort | None = None
    format: OutputFormat | None = None


class MessagesFields(TranslatedFields):
    own_names: ClassVar = {"response_format": "output_config.format", "stop": "stop_sequences"}
    lacking: ClassVar = {
        **TranslatedFields.lacking,
        "mcp_servers": Lacking(([],), "Connect to them in the client, and send their tools"),
        "container": Lacking((), "This server runs no code"),
        "compaction": Lacking((), "Ask for a summary in a message"),
        **dict.fromkeys(("thread", "resumption"), Lacking((), "This server stores nothing, so send all messages")),
    }

    messages: Annotated[list[Any], described_as(list[InputMessage])]
    system: Annotated[Any, described_as(str | list[TextBlock])] = ""
    stop_sequences: list[str] | None = Field(default=None, fail_fast=True)
    tools: Annotated[list[Any], Field(max_length=MAX_TOOLS), described_as(list[CustomTool])] = Field(default=[])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The earlier name of output_config.format.

    def _translated(self) -> Json:
        conversation = _Conversation(self)
        messages, effort, variables = conversation.messages, conversation.effort, self.chat_template_kwargs
        last = messages[-1]
        continues = last["role"] == "assistant" and "tool_calls" not in last
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        elif self.thinking:
            after_a_tool = last["role"] == "tool"
            variables = {"enable_thinking": self.thinking.type != "between_tools" or after_a_tool, **variables}
        form = self.output_config.format or self.output_format
        return {
            "messages": messages,
            "tools": conversation.tools,
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "stop": self.stop_sequences or None,
            "reasoning_effort": effort,
            "chat_template_kwargs": variables,
            "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.json_schema}},
            **(CONTINUING if continues else {}),
        }


class _Conversation:
    """The messages of the chat, and the tools and the effort that hold at its end."""

    def __init__(self, fields: MessagesFields) -> None:
        self.messages: list[Json] = []
        self.effort: object = fields.output_config.effort
        self._tools: dict[str, Json] = {}
        for place, given in enumerate(fields.tools):
            for tool in _functions(given, f"tools[{place}]"):
                if self._tools.setdefault(tool["function"]["name"], tool) is not tool:
                    raise refusal(f"tools[{place}]", "has the name of another tool. Give each its own")
        self._removed: set[str] = set()
        self._add_system(fields.system, "system")
        num_opening = len(self.messages)
        roles = [message.get("role") if isinstance(message, dict) else None for message in fields.messages]
        last_user = max((place for place, role in enumerate(roles) if role == "user"), default=-1)
        for place, message in enumerate(fields.messages):
            self._add(message, f"messages[{place}]", is_past=place < last_user)
        self.messages = list(map(joined, self.messages))
        if self.messages[-1:] == [{"role": "assistant", "content": ""}]:  # There is nothing to continue.
            self.messages.pop()
        if len(self.messages) == num_opening:
            raise RequestError("messages must have at least one message with content.", "messages")

    @property
    def tools(self) -> list[Json]:
        return [tool for name, tool in self._tools.items() if name not in self._removed]

    def _add(self, message: object, where: str, is_past: bool) -> None:
        match message:
            case {"role": "user" | "assistant" as role, "content": content}:
                add = self._add_user_block if role == "user" else self._add_assistant_block
                for block, place in _blocks(content, f"{where}.content"):
                    add(block, place)
            case {"role": "system", **rest}:
                is_cleared = is_past and rest.get("clear_at") == "next_user_message"
                self._add_system(rest.get("content") or [], f"{where}.content", is_cleared)
                match rest.get("output_config"):
                    case {"effort": str(effort)}:
                        self.effort = effort
            case _:
                raise refusal(where, "must be an object with a content and the role user, assistant or system")

    def _add_system(self, content: object, where: str, is_cleared: bool = False) -> None:
        texts = []
        for block, place in _blocks(content, where):
            match block:
                case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                    self._removed.add(name)
                case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                    self._removed.discard(name)
                case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as definition}}:
                    self._define(name, definition, f"{place}.tool.definition")
                case _:
                    texts += _texts(block, place)
        if any(texts) and not is_cleared:
            self.messages.append({"role": "system", "content": texts})

    def _define(self, name: str, definition: object, where: str) -> None:
        self._removed.discard(name)
        for tool in _functions(definition, where):
            self._tools[name] = tool
        if len(self._tools) > MAX_TOOLS:
            raise refusal(where, f"is past the limit of {MAX_TOOLS} tools. Send fewer")

    def _add_user_block(self, block: object, where: str) -> None:
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id), **rest}:
                blocks = _blocks(rest.get("content") or "", f"{where}.content")
                parts = [part for each, place in blocks for part in _parts(each, place)]
                if rest.get("is_error") or rest.get("status") == "failed":  # Chat templates have no such field.
                    first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
                    parts.insert(0, f"Error: {first}")
                self.messages.append(tool_result(call_id, parts))
            case {"type": "tool_result"}:
                raise refusal(where, "must have a tool_use_id")
            case _:
                self._turn("user")["content"] += _parts(block, where)

    def _add_assistant_block(self, block: object, where: str) -> None:
        turn = self._turn("assistant")
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                turn.setdefault("reasoning", []).append(text)
            case {"type": "redacted_thinking"}:  # Only the model that wrote it could read it.
                pass
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                turn.setdefault("tool_calls", []).append(tool_call(call_id, name, arguments))
            case {"type": "thinking" | "tool_use" as kind}:
                raise refusal(
                    where, f"must have {'a thinking' if kind == 'thinking' else 'an id, a name and an input'}"
                )
            case _:
                turn["content"] += _texts(block, where)

    def _turn(self, role: str) -> Json:
        """Messages of one role that follow each other are one turn."""
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]


def _functions(tool: object, where: str) -> Iterator[Json]:
    match tool:
        case {"type": str(kind)} if kind.startswith("tool_search_tool_"):
            pass  # The model is shown the deferred tools too, so there is nothing to search for.
        case {"type": str(kind)} if kind != "custom":
            raise refusal(
                where,
                f"has the type {kind[:60]!r}, a tool that is built into Anthropic's models or servers. "
                "Remove it, or describe it with an input_schema and run it in the client",
            )
        case {"input_schema": dict(schema), **rest}:
            kept = {name: rest.get(name) for name in ("name", "description", "strict", "input_examples")}
            yield function_tool(where, kept | {"parameters": schema})
        case _:
            raise refusal(where, "must be an object with a name and an input_schema")


def _blocks(content: object, where: str) -> Iterator[tuple[object, str]]:
    if isinstance(content, str):
        return iter([({"type": "text", "text": content}, where)])
    if not isinstance(content, list):
        raise refusal(where, "must be a string or a list of blocks")
    return ((block, f"{where}[{place}]") for place, block in enumerate(content))


def _parts(block: object, where: str) -> list[str | Json]:
    """Where there may be images too."""
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return [image_part(f"data:,{data}")]
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return [image_part(url)]
        case {"type": "image"}:
            raise refusal(where, 'must have a source of the form {"type": "base64", "data": "..."}. No file is stored')
    return [*_texts(block, where)]


def _all_texts(content: object, where: str) -> list[str]:
    return [text for block, place in _blocks(content, where) for text in _texts(block, place)]


def _texts(block: object, where: str) -> list[str]:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
            return [text]
        case {"type": "document" | "search_result", "citations": {"enabled": True}}:
            raise refusal(where, "asks for citations, which are not supported. Turn them off")
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        }:
            return [*_labels(block, "title", "context"), *_all_texts(content, f"{where}.source")]
        case {"type": "search_result", "content": content}:
            return [*_labels(block, "title", "source"), *_all_texts(content, f"{where}.content")]
        case {"type": "document"}:
            raise refusal(where, "is a document that is not plain text. Send its text")
        case {"type": str(kind)} if kind != "text":
            raise refusal(where, f"has the type {kind[:60]!r}, which the model cannot be shown there. Send text")
    raise refusal(where, 'must have the form {"type": "text", "text": "..."}')


def _labels(block: Any, *names: str) -> list[str]:
    return [text for name in names if isinstance(text := block.get(name), str) and text]
