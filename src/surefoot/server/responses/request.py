"""The body of `/v1/responses`, and the chat that it stands for."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeInt

from surefoot.server.http import NotFoundError
from surefoot.server.openai.requests import MAX_TOOLS, ReasoningEffort
from surefoot.server.responses.schemas import AllowedTools, FunctionTool, InputItem, Namespace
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
from surefoot.server.wire import Json, Lacking, WireObject, described_as, ignore

MAX_METADATA_KEYS = 256

_LOGPROBS = "message.output_text.logprobs"
_STATELESS = "This server stores nothing, so send the whole conversation in input"
# A custom tool takes one text. The model calls it as a function with this schema.
CUSTOM_INPUT = "input"
_CUSTOM_SCHEMA = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}

_ToolList = Annotated[list[Any], described_as(list[FunctionTool | Namespace])]
_ToolChoice = Annotated[Any, described_as(Literal["none", "auto", "required"] | FunctionTool | AllowedTools)]


class TextFormat(WireObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    def for_chat(self) -> Json | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": self.type}
        if self.json_schema is None:
            raise refusal("text.format.schema", "is required for this type")
        return {"type": self.type, "json_schema": {"schema": self.json_schema}}


class Text(WireObject):
    lacking: ClassVar = {"verbosity": TranslatedFields.lacking["verbosity"]}

    format: TextFormat = TextFormat(type="text")


class Reasoning(WireObject):
    effort: ReasoningEffort | None = None


class Callee(NamedTuple):
    """A tool as the client knows it. The model knows it as a function, by one name."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class ResponsesFields(TranslatedFields):
    own_names: ClassVar = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
    lacking: ClassVar = {
        **TranslatedFields.lacking,
        "background": Lacking((False,), "This server stores nothing, so wait for the reply or stream it"),
        "conversation": Lacking((), _STATELESS),
        "messages": Lacking(([],), "Send them as input"),
        "prompt": Lacking((), "This server stores no prompts, so send its text in instructions"),
    }

    input: Annotated[Any, described_as(str | list[InputItem])] = Field(default=[])
    instructions: str | None = None
    max_output_tokens: NonNegativeInt | None = None
    tools: _ToolList = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field(default=[], fail_fast=True)
    top_logprobs: NonNegativeInt = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = Field(default={}, max_length=MAX_METADATA_KEYS)
    previous_response_id: str | None = Field(default=None, description="No response is stored, so any gets a 404.")

    @cached_property
    def offered(self) -> "Tools":
        tools = Tools()
        tools.add_all(self.tools, "tools")
        for place, item in enumerate(self.input if isinstance(self.input, list) else ()):
            if isinstance(item, dict) and item.get("type") == "additional_tools":
                tools.add_all(item.get("tools"), f"input[{place}].tools")
        return tools

    @property
    def asks_for_logprobs(self) -> bool:
        return _LOGPROBS in self.include or self.top_logprobs > 0

    def echoed(self) -> Json:
        """What a response repeats of its request."""
        names = {"instructions", "max_output_tokens", "parallel_tool_calls", "reasoning", "top_logprobs", "truncation"}
        return self.model_dump(include=names) | {
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "metadata": {name: value for name, value in self.metadata.items() if isinstance(value, str)},
            "previous_response_id": None,
            "store": False,
            "background": False,
        }

    def _translated(self) -> Json:
        if self.previous_response_id:
            raise NotFoundError(f"previous_response_id was not found. {_STATELESS}.", "previous_response_id")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not isinstance(items, list):
            raise refusal("input", "must be a string or a list of items")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += _messages(items)
        if not messages:
            raise refusal("input", "must have at least one message")
        continues = bool(items) and _is_unfinished(items[-1]) and "tool_calls" not in messages[-1]
        return {
            "messages": messages,
            "tools": self.offered.functions,
            "tool_choice": self.offered.choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format.for_chat(),
            "logprobs": self.asks_for_logprobs,
            "top_logprobs": self.top_logprobs,
            **(CONTINUING if continues else {}),
        }


class Tools:
    def __init__(self) -> None:
        self.functions: list[Json] = []  # For the chat.
        self.callees: dict[str, Callee] = {}  # By the names of those.

    def add_all(self, tools: object, where: str, namespace: str | None = None, about: str = "") -> None:
        if not isinstance(tools, list):
            raise refusal(where, "must be a list")
        for place, tool in enumerate(tools):
            self._add(tool, f"{where}[{place}]", namespace, about)

    def choice(self, given: object) -> str | Json:
        match given:
            case "none" | "auto" | "required":
                return str(given)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
                if len(tools) > MAX_TOOLS:
                    raise refusal("tool_choice.tools", f"has more than the limit of {MAX_TOOLS} tools. Send fewer")
                allowed = {"mode": mode, "tools": list(map(self._chosen, tools))}
                return {"type": "allowed_tools", "allowed_tools": allowed}
        return self._chosen(given)

    def _chosen(self, given: object) -> Json:
        match given:
            case {"type": "function" | "custom", "name": str(name), **rest}:
                names = [Callee(name, _namespace_of(rest)).function_name]
                if names[0] not in self.callees:
                    names = [full for full, callee in self.callees.items() if callee.name == name] or names
                if len(names) > 1:
                    raise refusal("tool_choice", f"names a tool of several namespaces. Name one, as {names[0]}")
                return {"type": "function", "function": {"name": names[0]}}
        raise refusal(
            "tool_choice", 'must be "none", "auto", "required", {"type": "function", "name": ...} or allowed_tools'
        )

    def _add(self, tool: object, where: str, namespace: str | None, about: str) -> None:
        match tool:
            case {"type": "namespace", "name": str(name), **rest} if namespace is None:
                about = description if isinstance(description := rest.get("description"), str) else ""
                self.add_all(rest.get("tools"), f"{where}.tools", name, about)
            case {"type": "custom", "format": {"type": "grammar"}}:
                raise refusal(where, "has a grammar as its format, which cannot be enforced in a call. Use text")
            case {"type": "function" | "custom" as kind, "name": str(name), **rest}:
                function = {key: rest.get(key) for key in ("description", "parameters", "strict", "output_schema")}
                # A namespace's description stands once, before that of its first tool.
                is_first = not self.callees or next(reversed(self.callees.values())).namespace != namespace
                if about and is_first:
                    function["description"] = f"{about}\n{function['description'] or ''}".rstrip()
                self._add_function(Callee(name, namespace, kind == "custom"), function, where)
            # Codex sends the first by default: a search of the server's own copies of pages, and it has none.
            # The second would find the deferred tools, which the model is shown anyway.
            case {"type": "web_search", "external_web_access": False}:
                ignore("tools.web_search")
            case {"type": "tool_search", **rest} if rest.get("execution") != "client":
                ignore("tools.tool_search")
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                advice = ' (in Codex, set web_search = "disabled")' if kind == "web_search" else ""
                raise refusal(
                    where,
                    f"has the type {kind[:60]!r}, a tool that is built into OpenAI's models or servers. "
                    f"Remove it{advice}, or describe it as a function and run it in the client",
                )
            case _:
                raise refusal(where, 'must have the form {"type": "function", "name": ..., "parameters": ...}')

    def _add_function(self, callee: Callee, function: Json, where: str) -> None:
        if len(self.functions) == MAX_TOOLS:
            raise refusal(where, f"is past the limit of {MAX_TOOLS} tools. Send fewer")
        if callee.is_custom:
            function["parameters"] = _CUSTOM_SCHEMA
        self.functions.append(function_tool(where, {"name": callee.function_name, **function}))
        self.callees[callee.function_name] = callee


def _messages(items: list[object]) -> list[Json]:
    """One turn of the assistant comes as several items: its reasoning, its text and its calls."""
    messages: list[Json] = []

    def turn(begins_after_text: bool) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (begins_after_text and last["content"] and "tool_calls" not in last):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    def add_call(call_id: str, callee: Callee, arguments: str | Json) -> None:
        call = tool_call(call_id, callee.function_name, arguments)
        turn(begins_after_text=False).setdefault("tool_calls", []).append(call)

    for place, item in enumerate(items):
        where = f"input[{place}]"
        match _kind(item), item:
            case "message", {"role": "assistant", "content": content}:
                turn(begins_after_text=True)["content"] += _texts(content, f"{where}.content")
            case "message", {"role": "user" | "system" | "developer" as role, "content": content}:
                messages.append({"role": role, "content": _parts(content, f"{where}.content")})
            case "reasoning", {**rest}:  # An encrypted_content could be read only by the model that wrote it.
                name = "content" if rest.get("content") else "summary"
                if texts := _texts(rest.get(name) or [], f"{where}.{name}"):
                    turn(begins_after_text=True).setdefault("reasoning", []).append("\n".join(texts))
            case "function_call", {"call_id": str(call_id), "name": str(name), "arguments": str(text), **rest}:
                add_call(call_id, Callee(name, _namespace_of(rest)), text)
            case "custom_tool_call", {"call_id": str(call_id), "name": str(name), "input": str(text), **rest}:
                add_call(call_id, Callee(name, _namespace_of(rest)), {CUSTOM_INPUT: text})
            case "function_call_output" | "custom_tool_call_output", {"call_id": str(call_id), "output": output}:
                messages.append(tool_result(call_id, _parts(output, f"{where}.output")))
            case "additional_tools", _:
                pass
            case kind, _:
                raise refusal(where, _fault_of(kind))
    return list(map(joined, messages))


def _kind(item: object) -> object:
    if not isinstance(item, dict):
        return "message"
    return item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")


def _fault_of(kind: object) -> str:
    match kind:
        case "message":
            return "must be an object with a content and the role user, assistant, system or developer"
        case "function_call" | "custom_tool_call":
            return f"must have the strings call_id, name and {'arguments' if kind == 'function_call' else 'input'}"
        case "function_call_output" | "custom_tool_call_output":
            return "must have a call_id and an output"
        case "item_reference":
            return f"is an item_reference. {_STATELESS}, as clients do if store is false"
    return f"has the type {str(kind)[:60]!r}, which the model cannot be shown. Remove it, or send it as a message"


def _is_unfinished(item: object) -> bool:
    match item:
        case {"role": "assistant", "status": "incomplete" | "in_progress"}:
            return _kind(item) == "message"
    return False


def _namespace_of(fields: dict[Any, Any]) -> str | None:
    return namespace if isinstance(namespace := fields.get("namespace"), str) else None


def _parts(content: object, where: str) -> list[str | Json]:
    """Where there may be images too."""

    def read(part: object, place: str) -> str | Json:
        match part:
            case {"type": "input_image", "image_url": str(url) | {"url": str(url)}}:
                return image_part(url)
            case {"type": "input_image"}:
                raise refusal(place, "must have an image_url, such as a data: URL. This server stores no files")
        return _text(part, place)

    return [read(*each) for each in _listed(content, where)]


def _texts(content: object, where: str) -> list[str]:
    return [_text(*each) for each in _listed(content, where)]


def _listed(content: object, where: str) -> Iterator[tuple[object, str]]:
    if not isinstance(content, str | list):
        raise refusal(where, "must be a string or a list of parts")
    return (
        (part, f"{where}[{place}]") for place, part in enumerate([content] if isinstance(content, str) else content)
    )


def _text(part: object, where: str) -> str:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            raise refusal(where, f"has the type {kind[:60]!r}, which the model cannot be shown there. Send text")
    raise refusal(where, 'must have the form {"type": "input_text", "text": "..."}')
