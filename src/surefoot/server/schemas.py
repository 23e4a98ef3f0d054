"""The forms of the replies, for the OpenAPI description."""

from typing import Literal

from pydantic import BaseModel

from surefoot.server.wire import Json

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class Error(BaseModel):
    error: ErrorDetail


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int] | None = None


class PromptScore(BaseModel):
    logprob: float
    rank: int
    decoded_token: str


class _AboutPrompt(BaseModel):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, PromptScore] | None] | None = None


class _Reply(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage
    metrics: Json | None = None


class WeightVersionSpan(BaseModel):
    version: str
    start: int
    end: int


class Origin(BaseModel):
    seed: int | None = None
    weight_versions: list[WeightVersionSpan] | None = None


class _Choice(Origin):
    index: int
    finish_reason: FinishReason
    stop_reason: str | int | None
    token_ids: list[int] | None = None


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice, _AboutPrompt):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Reply):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class AssistantMessage(BaseModel):
    role: str
    content: str | None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None


class Candidate(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Candidate):
    top_logprobs: list[Candidate]


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: dict[Literal["content"], list[ScoredToken]] | None


class ChatCompletion(_Reply, _AboutPrompt):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_text: str | None = None


class GenerationChoice(_Choice):
    text: str | None = None
    logprobs: dict[Literal["content"], list[Json]] | None


class Generation(_Reply, _AboutPrompt):
    object: Literal["generate"]
    request_id: str
    output_mode: Literal["tokens", "text"]
    choices: list[GenerationChoice]


class Duration(BaseModel):
    type: Literal["duration"]
    seconds: int


class Transcription(Origin):
    text: str
    finish_reason: FinishReason
    usage: Duration


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int
    input_modalities: list[Literal["text", "image", "audio"]]


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]


class Load(BaseModel):
    server_load: int


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(BaseModel):
    prompt: str


class Version(BaseModel):
    version: str


class Replica(BaseModel):
    engine: int
    state: Literal["starting", "ready", "waiting"]
    host: str | None
    pid: int | None
    restarts: int
    moved_requests: int
    last_failure: str | None
    report: Json | None


class GraphReport(BaseModel):
    device: str
    kernels: str
    async_depth: int
    overlapped_steps: int
    drafting: Json | None
    device_busy_seconds: float | None
    runners: dict[str, Json]
    audio_encoders: dict[str, Json] | None = None
    image_encoders: dict[str, Json] | None = None
    ranks: list[Json]
    replicas: list[Replica]
