"""The fields of a request: which are taken, which are ignored, and which are refused."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import ConfigDict, NonNegativeInt, PositiveInt

from surefoot.engine.sampling_params import SamplingParams
from surefoot.errors import RequestError
from surefoot.server.conversation import Conversation
from surefoot.server.schemas import described_as
from surefoot.server.tools import ToolChoice
from surefoot.server.wire import WireObject, unsupported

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
    "bad_words": ([],),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "priority": (0,),
    "response_format": ({"type": "text"},),
    "spaces_between_special_tokens": (True,),
    "structured_outputs": ({},),
    "suffix": ("",),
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
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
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
        return fields

    def sampling_params(self, defaults: Mapping[str, Any], **decided: Any) -> SamplingParams:
        """The request's fields win over `defaults`, and what the route has `decided` wins over both."""
        given = {name: value for name, value in (self.model_extra or {}).items() if name in _SAMPLING}
        if max_tokens := self.max_completion_tokens or self.max_tokens:
            given["max_tokens"] = max_tokens
        return SamplingParams(**{**defaults, **given, **decided})

    def check_room(self, prompt_tokens: int, max_model_len: int) -> None:
        """A default length gives way to the context, but one that was asked for must fit."""
        name = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        room = max_model_len - prompt_tokens
        if (self.max_completion_tokens or self.max_tokens or 0) > room:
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
