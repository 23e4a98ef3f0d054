"""The tools of a request, and what its `tool_choice` asks of them."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from surefoot.errors import RequestError
from surefoot.server.schemas import described_as
from surefoot.server.wire import Json, WireObject

MAX_TOOLS = 512

# Hints for other providers' caches and tool searches.
_HARMLESS_FIELDS = ("cache_control", "defer_loading")
# Where other APIs have the schema. It would not be enforced there.
_MISPLACED_SCHEMAS = ("parameters", "input_schema", "inputSchema")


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
