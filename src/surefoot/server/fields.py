"""The fields of a request: which are taken, which are ignored, and which are refused."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, NonNegativeInt

from surefoot.engine.intake import MAX_CACHE_SALT_LENGTH
from surefoot.errors import RequestError
from surefoot.sampling_params import PARAM, SamplingParams, StructuredOutputsParams
from surefoot.server.conversation import Conversation
from surefoot.server.formats import Constraint, ResponseFormat, blaming, constraint_of
from surefoot.server.schemas import described_as
from surefoot.server.tools import ToolChoice
from surefoot.server.wire import Json, WireObject, unsupported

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


class StreamOptions(WireObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # Padding, which cannot change an answer. None is sent.


class Fields(WireObject):
    """What both routes take, beside the fields of SamplingParams."""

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

    def sampling_params(
        self, defaults: Mapping[str, Any], constraint: Constraint | None, **decided: Any
    ) -> SamplingParams:
        """The request's fields win over `defaults`, and what the route has `decided` wins over both."""
        given = {name: value for name, value in (self.model_extra or {}).items() if name in _SAMPLING}
        if self.asked_tokens is not None:
            given["max_tokens"] = self.asked_tokens
        with blaming(constraint.field if constraint else PARAM):
            return SamplingParams(
                **{**defaults, **given, **decided}, structured_outputs=constraint.params if constraint else None
            )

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
