"""The fields of a request: which are taken, which are ignored, and which are refused."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from surefoot.errors import RequestError
from surefoot.frontend.chat import ChatRequest, Constraint, blaming
from surefoot.frontend.input_processor import MAX_CACHE_SALT_LENGTH
from surefoot.multimodal.parts import has_media
from surefoot.sampling_params import PARAM, RELAXED, StructuredOutputsParams
from surefoot.server.wire import Json, Lacking, WireObject, converted, declared_names, described_as, ignore, unsupported

MAX_TOOLS = 512
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Hints for other providers' caches and tool searches.
_HARMLESS_FIELDS = ("cache_control", "defer_loading")
# Where other APIs have the schema. It would not be enforced there.
_MISPLACED_SCHEMAS = ("parameters", "input_schema", "inputSchema")
# What OpenAI or vLLM defines for any route that decodes.
LACKING_IN_DECODING = {
    "use_beam_search": Lacking((False,)),
    "vllm_xargs": Lacking(({},)),
    "watermarking": Lacking((False,)),
}
_LACKING_IN_A_CONVERSATION = {
    "chat_template": Lacking(remedy="Start the server with --chat-template"),
    "functions": Lacking(([],), "Use tools"),
}
# vLLM has dropped these, and now gives a reply without the constraint.
_GUIDED = ("json", "regex", "choice", "grammar", "decoding_backend", "whitespace_pattern")
_LACKING = {
    **LACKING_IN_DECODING,
    **_LACKING_IN_A_CONVERSATION,
    **{f"guided_{name}": Lacking(remedy=f"Use {PARAM} or response_format") for name in _GUIDED},
    "audio": Lacking(),
    "ec_transfer_params": Lacking(({},)),
    "function_call": Lacking(("none", "auto"), "Use tool_choice"),
    "kv_transfer_params": Lacking(({},)),
    "logits_processors": Lacking(([],)),
    "modalities": Lacking((["text"], [])),
    "moderation": Lacking(),
    "prompt_embeds": Lacking(([],)),
    "repetition_detection": Lacking(({},)),
    "structural_tag": Lacking(remedy=f"Put it in {PARAM}"),
    "suffix": Lacking(("",)),
    "thinking_token_budget": Lacking((-1,)),
    "verbosity": Lacking(("medium",)),
    "web_search_options": Lacking(),
}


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


class ToolSubset(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolSubsetChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


ToolChoice = Annotated[Any, described_as(Literal["none", "auto", "required"] | Tool | ToolSubsetChoice)]


class NamedSchema(WireObject):
    """The schema is enforced. Only a `strict` of false lets it have keywords that cannot be."""

    json_schema: Json = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(WireObject):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    structures: list[Json] = Field(default=[], fail_fast=True)
    triggers: list[str] = Field(default=[], fail_fast=True)
    format: Json | None = None

    def constraint(self) -> Json:
        """As the fields of StructuredOutputsParams."""
        match self.type:
            case "text":
                return {}
            case "json_object":
                return {"json_object": True}
            case "structural_tag":
                return {"structural_tag": self.model_dump(include={"structures", "triggers", "format"})}
        if self.json_schema is None:
            raise RequestError("response_format.json_schema is required for this type.", "response_format.json_schema")
        return {"json": self.json_schema.json_schema | ({RELAXED: True} if self.json_schema.strict is False else {})}


class _Layout(WireObject):
    """How JSON is written, whichever field asks for JSON."""

    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None


class StructuredOutputs(_Layout):
    """StructuredOutputsParams checks the values."""

    json_schema: Annotated[Any, described_as(str | Json)] = Field(default=None, alias="json")
    regex: str | None = None
    choice: Annotated[Any, described_as(list[str])] = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: Annotated[Any, described_as(str | Json)] = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_constraint(cls, given: object) -> object:
        """A bare schema, or one under another name, would leave the reply free without a word."""
        asked = {name for name, value in given.items() if value} if isinstance(given, dict) else set()
        if not asked & declared_names(cls) and any(not name.startswith(("_", "disable_")) for name in asked):
            raise ValueError("It should have one of json, regex, choice, grammar, json_object and structural_tag")
        return given


def constraint_of(response_format: ResponseFormat | None, structured_outputs: StructuredOutputs) -> Constraint | None:
    direct = structured_outputs.model_dump(by_alias=True, exclude_defaults=True)
    layout = {name: direct.pop(name) for name in _Layout.model_fields if name in direct}
    if not (by_format := response_format.constraint() if response_format else {}):
        return Constraint(PARAM, StructuredOutputsParams(**direct, **layout)) if direct else None
    if direct:
        raise RequestError(f"response_format and {PARAM} both constrain the reply. Give one.", "response_format")
    with blaming("response_format"):
        return Constraint("response_format", StructuredOutputsParams(**by_format, **layout))


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


_URLS = "A data: URL, or one within --allowed-media-domains or --allowed-local-media-path."


class InputAudioPart(BaseModel):
    type: Literal["input_audio"]
    input_audio: dict[Literal["data", "format"], str] = Field(description="`data` is a file in base64.")


class AudioUrlPart(BaseModel):
    type: Literal["audio_url"]
    audio_url: dict[Literal["url"], str] = Field(description=_URLS)


class ImageUrlPart(BaseModel):
    type: Literal["image_url"]
    image_url: dict[Literal["url", "detail"], str] = Field(description=_URLS)


class Message(BaseModel):
    """Fields of media, such as `images`, are refused. Others reach the chat template as they are."""

    role: str = Field(examples=["system", "user", "assistant", "tool"])
    content: str | list[TextPart | ImageUrlPart | InputAudioPart | AudioUrlPart] | None = None
    reasoning: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None


def _asks_of_media(kwargs: object) -> bool:
    """That is all that is kept. No video is taken, so its options ask for nothing."""
    return any(kwargs[name] for name in kwargs.keys() - {"video"}) if isinstance(kwargs, dict) else bool(kwargs)


class Conversation(WireObject):
    lacking: ClassVar[Mapping[str, Lacking]] = _LACKING_IN_A_CONVERSATION

    messages: Annotated[Any, described_as(list[Message])]  # The tokenizer checks them, as it does for `LLM.chat`.
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    documents: list[Json] = Field(default=[], fail_fast=True)
    reasoning_effort: ReasoningEffort | None = None
    add_special_tokens: bool = False  # The template writes them.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field(default={})
    # These can change only what is made of media.
    media_io_kwargs: Annotated[Any, AfterValidator(_asks_of_media), described_as(Json)] = None
    mm_processor_kwargs: Annotated[Any, described_as(Json)] = None

    def chat(self) -> ChatRequest:
        for name in ("media_io_kwargs", "mm_processor_kwargs"):
            if getattr(self, name) and not has_media(self.messages):
                ignore(name)
            elif name == "media_io_kwargs" and self.media_io_kwargs:
                raise unsupported(name)
        variables = dict(self.chat_template_kwargs)
        if self.documents:
            variables["documents"] = self.documents
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
        return ChatRequest(
            messages=self.messages,
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            template_kwargs=variables,
            mm_processor_kwargs=self.mm_processor_kwargs,
        )


class StreamOptions(WireObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # Padding, which cannot change an answer. None is sent.


class Sampling(WireObject):
    """Fields of SamplingParams, which checks their values."""

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True)] | None = None
    allowed_token_ids: Annotated[list[int], Field(fail_fast=True)] | None = None
    logprob_token_ids: Annotated[list[int], Field(fail_fast=True)] | None = None
    bad_words: Annotated[Any, described_as(list[str])] = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    min_tokens: int | None = None
    stop: Annotated[Any, described_as(str | list[str])] = None
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None


class Fields(Sampling):
    """What every route that generates takes."""

    lacking: ClassVar[Mapping[str, Lacking]] = _LACKING

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: NonNegativeInt | None = None
    max_completion_tokens: NonNegativeInt | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    best_of: int = 1
    echo: bool = False
    prompt_logprobs: NonNegativeInt | None = None
    priority: int = 0
    cache_salt: Annotated[str, Field(min_length=1, max_length=MAX_CACHE_SALT_LENGTH)] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        fields = super().parse(given)
        if fields.best_of not in (1, fields.n):
            raise unsupported("best_of", "Leave it out, or make it equal to n")
        if fields.stream and fields.prompt_logprobs is not None:
            if fields.prompt_logprobs:
                raise RequestError("prompt_logprobs cannot be streamed. Leave out one of the two.", "prompt_logprobs")
            ignore("prompt_logprobs")
            fields.prompt_logprobs = None
        return fields

    @property
    def asked_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def spells_tokens_as_ids(self, default: bool) -> bool:
        return self.return_tokens_as_token_ids if "return_tokens_as_token_ids" in self.model_fields_set else default

    def constraint(self) -> Constraint | None:
        return constraint_of(self.response_format, self.structured_outputs)

    def sampling(self) -> Json:
        """The fields of SamplingParams that the request gives."""
        given = {name: value for name in Sampling.model_fields if (value := getattr(self, name)) is not None}
        return given if self.asked_tokens is None else given | {"max_tokens": self.asked_tokens}


def _with_whole_ids(prompt: Any) -> Any:
    """Ids that have been through a table of floats come as 5.0."""
    if not isinstance(prompt, list) or {list, float}.isdisjoint(map(type, prompt)):
        return prompt
    return [converted(item, int) if type(item) is float else _with_whole_ids(item) for item in prompt]


class CompletionFields(Fields):
    prompt: Annotated[Any, AfterValidator(_with_whole_ids), described_as(str | list[int] | list[str | list[int]])]
    logprobs: NonNegativeInt | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _list_logprobs(self) -> Self:
        if self.logprob_token_ids and self.logprobs is None:
            self.logprobs = 0
        return self


class ChatFields(Conversation, Fields):
    lacking: ClassVar[Mapping[str, Lacking]] = _LACKING

    logprobs: bool = False
    top_logprobs: NonNegativeInt = 0
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    return_prompt_text: bool = False
