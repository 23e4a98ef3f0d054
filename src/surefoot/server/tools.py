"""The tools of a request, and what its `tool_choice` asks of them."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field

from surefoot.errors import RequestError
from surefoot.server.schemas import described_as
from surefoot.server.wire import Json, WireObject

MAX_TOOLS = 512


class _Lenient(WireObject):
    """Clients add fields for other providers. The template never sees them, so they cannot change an answer."""

    model_config = ConfigDict(extra="ignore")


def _fit_for_markup(name: str) -> str:
    if not name.isprintable() or any(character in name for character in ' "\\<>'):
        raise ValueError("It should have no space, quote, backslash or angle bracket")
    return name


class Function(_Lenient):
    name: Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_fit_for_markup)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(_Lenient):
    type: Literal["function"] = "function"
    function: Function


ToolChoice = Annotated[Any, described_as(Literal["none", "auto", "required"] | Tool)]


@dataclass(frozen=True)
class ToolUse:
    mode: Literal["none", "auto", "required", "named"]
    functions: Sequence[Function] = ()  # Those that may be called.

    @classmethod
    def of(cls, tools: Sequence[Tool], choice: object) -> "ToolUse":
        by_name = {tool.function.name: tool.function for tool in tools}
        if len(by_name) < len(tools):
            raise RequestError("Two tools have the same name. Give each its own.", "tools")
        match choice:
            case "none":
                return cls("none")
            case "auto":
                return cls("auto" if tools else "none", list(by_name.values()))
            case "required" if tools:
                return cls("required", list(by_name.values()))
            case "required":
                raise RequestError('tool_choice is "required", but there are no tools. Give some.', "tool_choice")
            case {"function": {"name": str(name)}} if name in by_name:
                return cls("named", [by_name[name]])
            case {"function": {"name": str(name)}}:
                raise RequestError(f"tool_choice names {reprlib.repr(name)}, which is not in tools.", "tool_choice")
        raise RequestError(
            'tool_choice must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}, '
            f"not {reprlib.repr(choice)}.",
            "tool_choice",
        )
