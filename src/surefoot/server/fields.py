"""The fields of a request: which are taken, which are ignored, and which are refused."""

import dataclasses
import json
import reprlib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError, model_validator

from surefoot.engine.sampling_params import SamplingParams
from surefoot.errors import RequestError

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
        "store",
        "user",
    }
)
# Not implemented, so taken only with a value that asks for nothing. Any other field is taken only as null.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "bad_words": ([],),
    "best_of": (1,),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "priority": (0,),
    "response_format": ({"type": "text"},),
    "spaces_between_special_tokens": (True,),
    "structured_outputs": ({},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False  # Padding, which cannot change an answer. None is sent.


class Fields(_Object):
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
        try:
            fields = cls.model_validate(given)
        except ValidationError as error:
            raise _explain(error) from None
        for name, value in (fields.model_extra or {}).items():
            if name not in _SAMPLING and name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
                raise _unsupported(name)
        return fields

    def sampling_params(self, defaults: Mapping[str, Any], logprobs: int | None) -> SamplingParams:
        given = {name: value for name, value in (self.model_extra or {}).items() if name in _SAMPLING}
        if max_tokens := self.max_completion_tokens or self.max_tokens:
            given["max_tokens"] = max_tokens
        return SamplingParams(**{**defaults, **given}, logprobs=logprobs)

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
    prompt: Any
    logprobs: NonNegativeInt | None = None
    add_special_tokens: bool = True


class ChatFields(Fields):
    messages: Any
    logprobs: bool = False
    top_logprobs: NonNegativeInt = 0
    add_special_tokens: bool = False  # The template writes them.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


def _unsupported(name: str) -> RequestError:
    neutral = f", or send {json.dumps(_NEUTRAL[name][0])}" if name in _NEUTRAL else ""
    return RequestError(f"The field {name[:100]} is not supported. Leave it out{neutral}.", name[:100])


def _explain(error: ValidationError) -> RequestError:
    first = error.errors()[0]
    name = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        return _unsupported(name)
    if first["type"] == "missing":
        return RequestError(f"{name} is required.", name)
    wanted = "must be an object" if first["type"] == "model_type" else first["msg"].replace("Input should", "must")
    return RequestError(f"{name} {wanted}, not {reprlib.repr(first['input'])}.", name)
